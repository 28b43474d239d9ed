// The input of a layer, as its weight's columns multiply it.
#pragma once

#include "launch/linear.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {

// Gives `layer`, whose weight is fp8, an input of fp8 codes.
void quantise_input(LinearArgs& layer, Context& context);

// Writes the fp32 inputs of `size` columns of an expert, and then zeros up to a whole run. `first`
// is a multiple of kFp8Block.
void widen_input(float* to, const LinearArgs& layer, int64_t expert, int64_t token, int64_t first,
                 int64_t size);

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
