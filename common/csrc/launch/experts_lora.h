// LoRA on the experts: each adapter has a pair of matrices for every product of every expert.
#pragma once

#include "launch/types.h"

namespace llm_kernels {

// [adapters, experts, rows, columns] of the data's type, with adjacent columns. If the experts
// share a matrix, their stride is 0.
struct AdapterStack {
  const void* data;
  int64_t adapter_stride, expert_stride, row_stride;
};

// Its delta is scale * b * (a * x), where x is the product's input before any quantisation. The
// low-rank row and the delta may each be rounded to the data's type.
struct AdapterPair {
  AdapterStack a, b;  // [rank, the product's inputs] and [its outputs, rank]
  int32_t rank;       // up to kMaxRank; 0 if the adapters leave this product alone
};

// A delta is added to its product's rounded result, ahead of the gate or the router's weight. One
// fused adapter comes as `gate` and `up` with the same `a`, and the two halves of its `b`. The two
// have a rank of 0 together or not at all.
struct ExpertsLora {
  AdapterPair gate, up, down;  // by the experts of the weights, so after the map
  Indices indices;             // [tokens]; an index outside [0, adapters) means no adapter
  int64_t adapters;            // fits int32; 0 without LoRA
  float scale;
};

}  // namespace llm_kernels
