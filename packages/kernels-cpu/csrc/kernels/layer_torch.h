// Where a processor has instructions for bf16 products, torch's are over three times as fast as
// fp32 arithmetic in AVX2. Many tokens then go to torch, with the weights decoded to bf16.
#pragma once

#include "kernels/layer.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {

// The answer is the same for all batches of an expert.
bool suits_torch(const LinearArgs& layer, const LoraBatch& batch, const Context& context);

// As multiply_layer(), for the batches that suit torch.
void multiply_with_torch(const LinearArgs& layer, int64_t bias_stride, const Routes& routes,
                         Context& context);

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
