// The matrix product behind LoRA. Shrink and expand both compute, for the tokens of one adapter,
//   out[token][column] (+)= scale * dot(input[token], weights[column]).
// The order of each sum depends on the depth and the adapter's token count alone, never on how
// tokens and columns are cut into blocks.
#pragma once

#include "lora_batches.h"
#include "simd/simd.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {

// The register tile: its 12 sums, 2 vectors of weights and 1 input fit 16 registers, and twice the
// width fits 32. More rows, often a multiple of 4 KB apart, would overflow a set of the L1 cache.
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;
constexpr int kPanel = kTileVectors * kLanes;

// Limits of one block, which keep a Workspace within an L2 cache of 512 KB.
constexpr int64_t kMaxRows = 96 * kTileRows;
constexpr int64_t kMaxColumns = 2048;
constexpr int64_t kMaxDepth = 512;
constexpr int64_t kMaxWeights = 64 * kMaxDepth;

// Transposing an adapter's weights pays from 4 or 5 tokens on (Zen 4, hidden 4096, ranks 16, 64).
constexpr int64_t kMinPackedTokens = 4;

struct Product {
  Matrix input, out;
  const void* weights;  // [adapters, columns, depth]
  int64_t adapter_stride, row_stride;
  int64_t columns, depth;
  Float input_type, weight_type, out_type;  // input_type is weight_type or f32
  float scale;
  bool accumulate;

  // For experts: a token's `adapter` is adapter * experts + expert, and its input is row / slots.
  int64_t experts = 1, expert_stride = 0, slots = 1;
};

// One thread's memory for batches that is_packed().
struct alignas(64) Workspace {
  float weights[kMaxWeights];
  float inputs[kTileRows * kMaxDepth];
  float sums[kMaxRows * kMaxWeights / kMaxDepth];
};

inline bool is_packed(const LoraBatch& batch) { return batch.group_size >= kMinPackedTokens; }

// The widest block of a product, a multiple of kPanel.
inline int64_t max_columns(const Product& product) {
  const int64_t depth = min(max(product.depth, 1), kMaxDepth);
  return min(kMaxColumns, kMaxWeights / depth / kPanel * kPanel);
}

// Computes one block: `columns` columns from `first_column`, for a batch that has an adapter.
void multiply(const Product& product, const LoraBatch& batch, int64_t first_column, int64_t columns,
              Workspace* workspace);

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
