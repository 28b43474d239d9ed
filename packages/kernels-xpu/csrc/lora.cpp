// The portable LoRA kernels serve every call.
#include "portable/lora_slices.h"

namespace llm_kernels {

void launch_best(const ShrinkArgs& args, Pairing pairing, Context& context) {
  launch_portable(args, pairing, context);
}

void launch_best(const ExpandArgs& args, Pairing pairing, Context& context) {
  launch_portable(args, pairing, context);
}

}  // namespace llm_kernels
