// A panel is a few rows of a weight by up to kPanelDepth columns. Whatever its format, it
// multiplies fp32 inputs. Lanes run along the columns, so no weight is transposed. LoRA's product
// has its lanes across rows instead, which suits a depth as short as a rank.
#pragma once

#include "launch/linear.h"
#include "simd/simd.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {

// The zero points of 8 rows share a word. At 1,024 columns the decoded rows of a register tile
// take 16 KB of the L1 cache, and a sum across lanes follows over a hundred multiply-adds.
constexpr int64_t kPanelRows = 8, kPanelDepth = 1024;

struct Panel {
  const Weight& weight;
  Float type;  // of the data
  int64_t expert;
  int64_t first_row, first_column;  // multiples of kPanelRows and kPanelDepth

  int64_t depth() const { return min(kPanelDepth, weight.columns - first_column); }
};

// Rows of fp32, one for each token.
struct TokenRows {
  float* data;
  int64_t stride;

  float* operator[](int64_t token) const { return data + token * stride; }
  TokenRows from(int64_t token) const { return {data + token * stride, stride}; }
};

// sums[token][row] += dot(inputs[token], the panel's row). The inputs are padded with zeros to
// whole runs. All kPanelRows sums are written, even past the weight's last row.
//
// Lane i adds columns i, i + kLanes and so on in order, and the lanes are then added in a fixed
// tree. So a token's bits do not depend on the other tokens, or on how many there are.
void multiply(const Panel& panel, int64_t tokens, TokenRows inputs, TokenRows sums);

// As multiply(), in Pairs. A plain bf16 weight counts as one of fp32 with half the columns.
void multiply_pairs(const Panel& panel, int64_t tokens, TokenRows inputs, TokenRows sums);

// For few tokens, int4 is 1.5 times as fast if part of its decoding is folded into the inputs (Zen
// 5, 4096 by 4096). The sums then have another order, and an infinite input gives NaN.
constexpr int64_t kMaxFoldedTokens = 4;

// Rewrites `size` inputs, from a panel's first column on. `group_sums` is a row as long as theirs.
void fold_inputs(const Weight& weight, float* inputs, float* group_sums, int64_t size);

// As multiply(). In `inputs`, the rows of the tokens are followed by those of their group sums.
void multiply_folded(const Panel& panel, int64_t tokens, TokenRows inputs, TokenRows sums);

// Writes the values of a 4-bit panel.
void decode_to_bf16(const Panel& panel, const Matrix& to);

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
