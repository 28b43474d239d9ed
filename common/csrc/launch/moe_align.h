#pragma once

#include "launch/types.h"

namespace llm_kernels {

constexpr int kMaxExperts = 4096;

// The three outputs are contiguous and are written to their ends. All sizes fit int32.
struct MoeAlignArgs {
  int32_t* sorted_ids;
  int32_t* block_experts;
  int32_t* padded_count;
  int32_t sorted_size, block_experts_size;
  IndexTable topk_ids;  // [tokens, k]
  int32_t tokens, k, experts, block_size;
  Indices expert_map;  // optional [experts]; an entry outside [0, experts) drops its tokens
  bool keep_unrouted;  // the id -1 gets leading blocks labelled -1; never with an expert_map
};

void launch(const MoeAlignArgs& args, Context& context);

}  // namespace llm_kernels

#ifdef LLM_KERNELS_BINDING
namespace llm_kernels::binding {

template <class Align>
MoeAlignArgs align_args(const Align& c, const Tensor& ids, int64_t experts, bool keep_unrouted) {
  MoeAlignArgs args{};
  args.sorted_ids = static_cast<int32_t*>(c.sorted_ids.data());
  args.block_experts = static_cast<int32_t*>(c.block_experts.data());
  args.padded_count = static_cast<int32_t*>(c.padded_count.data());
  args.sorted_size = int32_t(c.sorted_ids.numel());
  args.block_experts_size = int32_t(c.block_experts.numel());
  args.topk_ids = ids.index_table();
  args.k = int32_t(ids.size(-1));
  args.tokens = int32_t(ids.dim() == 2 ? ids.size(0) : 1);
  args.experts = int32_t(experts);
  args.block_size = int32_t(c.block_size);
  args.expert_map = c.expert_map.indices();
  args.keep_unrouted = keep_unrouted;
  return args;
}

template <class Align>
void fill_for_no_ids(const Align& c) {
  c.sorted_ids.fill(0);
  c.block_experts.fill(-1);
  c.padded_count.fill(0);
}

inline void bind(MoeAlignBlockSizeCall& c) {
  if (c.topk_ids.empty()) return fill_for_no_ids(c);
  c.run(align_args(c, c.topk_ids, c.num_experts, c.keep_unrouted));
}

}  // namespace llm_kernels::binding
#endif
