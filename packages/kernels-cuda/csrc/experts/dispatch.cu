// Which tuned kernels take a layer of experts.
#include "experts/lora.h"
#include "experts/streamed.h"
#include "linear/kernels.h"
#include "portable/experts/grouped.h"

namespace llm_kernels {

bool launch_tuned(const ExpertsArgs& args, Context& context) {
  if (args.k == 0 || !try_streamed(args, Routing(args), context)) {
    launch_grouped(args, tuned_tiles(), tuned_deltas(), context);
  }
  return true;
}

}  // namespace llm_kernels
