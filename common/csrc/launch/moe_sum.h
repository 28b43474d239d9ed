#pragma once

#include "launch/types.h"

namespace llm_kernels {

struct MoeSumArgs {
  Matrix out;         // [tokens, hidden]
  const void* input;  // [tokens, k, hidden]
  int64_t token_stride, slot_stride, column_stride;
  int64_t tokens, k, hidden;  // k may be 0
  Float type;
  float scale;
  IndexTable topk_ids;  // optional [tokens, k]; a slot with a negative id is not read
  Indices expert_map;   // optional [experts]; nor is one past the map, or mapped below 0
  int64_t experts;
};

// Each slot is multiplied by its weight, in fp32. The weight of a slot that is not read has no
// effect.
struct WeightedSumArgs : MoeSumArgs {
  const void* weights;  // [tokens, k] of `weights_type`
  int64_t weights_token_stride, weights_slot_stride;
  Float weights_type;
};

void launch(const MoeSumArgs& args, Context& context);
void launch(const WeightedSumArgs& args, Context& context);

}  // namespace llm_kernels

#ifdef LLM_KERNELS_BINDING
namespace llm_kernels::binding {

template <class Sum>
MoeSumArgs sum_args(const Sum& c) {
  // An empty map skips every slot, but its null data would read as no map.
  const int64_t k = c.expert_map && c.expert_map.empty() ? 0 : c.k;
  return {c.out.matrix(),
          c.input.data(),
          c.input.stride(0),
          c.input.stride(1),
          c.input.stride(2),
          c.tokens,
          k,
          c.hidden,
          c.input.float_type(),
          float(c.scale),
          c.topk_ids.index_table(),
          c.expert_map.indices(),
          c.experts};
}

inline void bind(MoeSumCall& c) { c.run(sum_args(c)); }

inline void bind(MoeWeightedSumCall& c) {
  const Tensor& weights = c.topk_weights;
  c.run(WeightedSumArgs{sum_args(c), weights.data(), weights.stride(0), weights.stride(1),
                        weights.float_type()});
}

}  // namespace llm_kernels::binding
#endif
