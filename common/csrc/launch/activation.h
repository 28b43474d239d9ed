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
void launch(const SiluFp8Args& args, Context& context);

}  // namespace llm_kernels

#ifdef LLM_KERNELS_BINDING
namespace llm_kernels::binding {

template <class Gated>
void run_gated(Gated& c, Activation activation) {
  const MergedRows merged{&c.input, &c.out};
  c.run(GatedArgs{merged.rows_of(c.out), merged.rows_of(c.input), merged.outer(), c.width,
                  c.input.float_type(), activation});
}

inline void bind(SiluAndMulCall& c) { run_gated(c, Activation::silu); }
inline void bind(GeluAndMulCall& c) {
  run_gated(c, c.tanh ? Activation::gelu_tanh : Activation::gelu);
}
inline void bind(SiluAndMulFp8QuantCall& c) { c.run(SiluFp8Args{group_args(c)}); }

}  // namespace llm_kernels::binding
#endif
