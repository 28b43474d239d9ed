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

// Whether the layer's product is taken in Pairs, so that its inputs stay in bf16.
bool multiplies_pairs(const LinearArgs& layer);

// As widen_input(), for such a layer. `first` and `size` count pairs.
void copy_pairs(float* to, const LinearArgs& layer, int64_t token, int64_t first, int64_t size);

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
