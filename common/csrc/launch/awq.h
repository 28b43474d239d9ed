#pragma once

#include "launch/types.h"

namespace llm_kernels {

// The nibble of a packed word that holds its column j of 8: 0 4 1 5 2 6 3 7.
constexpr int awq_nibble(int j) { return j / 2 + j % 2 * 4; }

// out = (q - z) * s + 0, rounded once: a zero is +0 whatever the sign of its scale, as in vLLM.
struct AwqArgs {
  Matrix out;      // [rows, 8 * words] of `type`
  Matrix qweight;  // [rows, words] of int32
  Matrix scales;   // [rows / group_size, 8 * words] of `type`
  Matrix zeros;    // [rows / group_size, words] of int32
  int64_t rows, words, group_size;
  Float type;
};

void launch(const AwqArgs& args, Context& context);

}  // namespace llm_kernels

#ifdef LLM_KERNELS_BINDING
namespace llm_kernels::binding {

inline void bind(AwqDequantizeCall& c) {
  c.run(AwqArgs{c.out.matrix(), c.qweight.matrix(), c.scales.matrix(), c.zeros.matrix(), c.rows,
                c.words, c.rows / c.groups, c.scales.float_type()});
}

}  // namespace llm_kernels::binding
#endif
