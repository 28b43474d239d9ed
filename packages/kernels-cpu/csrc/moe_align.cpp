// A counting sort on one thread, which keeps each expert's tokens in ascending order.
#include <algorithm>

#include "launch/moe.h"
#include "scalar.h"

namespace llm_kernels {
namespace {

using cpu::in_range;
using cpu::index_at;

// Calls visit(bucket, flat index) for each id that is kept. Expert e has bucket e + 1, and unrouted
// tokens have bucket 0.
template <class Visit>
void for_each_kept(const MoeAlignArgs args, Visit visit) {
  for (int32_t token = 0; token < args.tokens; ++token) {
    for (int32_t slot = 0; slot < args.k; ++slot) {
      int64_t id = index_at(args.topk_ids, token, slot);
      if (args.expert_map.data && in_range(id, args.experts)) id = index_at(args.expert_map, id);
      if (in_range(id, args.experts) || (id == -1 && args.keep_unrouted)) {
        visit(id + 1, token * args.k + slot);
      }
    }
  }
}

}  // namespace

void launch(const MoeAlignArgs& args, Context&) {
  int32_t cursor[kMaxExperts + 1];  // first a bucket's size, then its next free place
  std::fill_n(cursor, args.experts + 1, 0);
  for_each_kept(args, [&](int64_t bucket, int32_t) { ++cursor[bucket]; });

  int32_t used = 0;
  for (int32_t bucket = 0; bucket <= args.experts; ++bucket) {
    const auto blocks = static_cast<int32_t>(cpu::ceil_div(cursor[bucket], args.block_size));
    cursor[bucket] = used * args.block_size;
    std::fill_n(args.block_experts + used, blocks, bucket - 1);
    used += blocks;
  }
  std::fill(args.block_experts + used, args.block_experts + args.block_experts_size, -1);
  *args.padded_count = used * args.block_size;

  std::fill_n(args.sorted_ids, args.sorted_size, args.tokens * args.k);
  for_each_kept(args, [&](int64_t bucket, int32_t i) { args.sorted_ids[cursor[bucket]++] = i; });
}

// The CPU has no launch to save, so the two kernels run in turn.
void launch(const MoeRouteArgs& args, Context& context) {
  launch(args.topk, context);
  launch(args.align, context);
}

}  // namespace llm_kernels
