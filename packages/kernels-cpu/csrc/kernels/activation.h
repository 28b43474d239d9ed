// The gated activations, for the layers that end in one.
#pragma once

#include "launch/linear.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {

// `input` has 2 * width columns, and `kind` is not Gate::none.
void apply_gate(Gate kind, const Matrix& out, const Matrix& input, int64_t rows, int64_t width,
                Float type);

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
