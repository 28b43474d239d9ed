#pragma once

#include "launch/fp8.h"

namespace llm_kernels {

enum class Activation : int32_t { silu, gelu, gelu_tanh };

// out = activation(input[:width]) * input[width:], in each row. As in torch and vLLM, the
// activation is rounded to `type` ahead of the product.
struct GatedArgs {
  Rows out, input;
  Outer outer;
  int64_t width;
  Float type;
  Activation activation;
};

// Gated SiLU, with its result rounded to its type and quantised per group instead of stored.
// `input` has 2 * columns columns.
struct SiluFp8Args : Fp8PerGroupArgs {};

void launch(const GatedArgs& args, Context& context);
void launch(const SiluFp8Args& args, Context& context);  // only where a backend fuses

}  // namespace llm_kernels
