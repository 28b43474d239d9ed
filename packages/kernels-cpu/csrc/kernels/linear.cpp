// A gate is a pass of its own, which costs far less than the product's thousands of operations for
// each output.
#include "dispatch.h"
#include "kernels/activation.h"
#include "kernels/layer.h"
#include "kernels/layer_input.h"
#include "kernels/layer_torch.h"
#include "scalar.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {
namespace {

// Tokens from which torch's bf16 product is faster, given instructions for it. Without them, and in
// fp16 and fp32, it is slower from 2 tokens on (Zen 5, 2048 by 4096).
constexpr int64_t kMinTorchTokens = 5;

bool torch_is_faster(const LinearArgs& args) {
  return args.weight.format == WeightFormat::plain && args.type == Float::bf16 &&
         args.tokens >= (multiplies_pairs(args) ? kMinTokensToBeatPairs : kMinTorchTokens) &&
         has_bf16_products();
}

void multiply(const LinearArgs& args, Context& context) {
  if (!context.batch_invariant && torch_is_faster(args)) return torch_linear(args, context);
  int32_t expert = 0;
  multiply_layer(args, 0, route({&expert, 0, false}, args.tokens, 1, 1, context), context);
}

}  // namespace

template <>
void run(const LinearArgs& args, Context& context) {
  if (args.gate == Gate::none) return multiply(args, context);
  LinearArgs ungated = args;
  ungated.out = scratch_matrix(args.tokens, args.weight.rows, size_of(args.type), context);
  ungated.gate = Gate::none;
  multiply(ungated, context);
  apply_gate(args.gate, args.out, ungated.out, args.tokens, args.weight.rows / 2, args.type);
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA

LLM_KERNELS_LAUNCH(LinearArgs)
