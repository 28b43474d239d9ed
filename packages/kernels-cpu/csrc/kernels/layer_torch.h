// Where a processor has instructions for bf16 products, torch's are two to three times as fast as
// fp32 arithmetic. Many tokens then go to torch, with the weights decoded to bf16.
#pragma once

#include "kernels/layer.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {

// A layer that multiplies_pairs() has those instructions too, and is level with torch from 24 to 96
// tokens (Zen 4, weights of 2 to 16 million).
constexpr int64_t kMinTokensToBeatPairs = 32;

// The answer is the same for all batches of an expert.
bool suits_torch(const LinearArgs& layer, const LoraBatch& batch, const Context& context);

// As multiply_layer(), for the batches that suit torch.
void multiply_with_torch(const LinearArgs& layer, int64_t bias_stride, const Routes& routes,
                         Context& context);

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
