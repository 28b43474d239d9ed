// Top-k and alignment in one launch, for few tokens.
#pragma once

#include "portable/bucket_sort.h"
#include "portable/router.h"

namespace llm_kernels {

constexpr int kRouteThreads = 256;  // and the most ids that one launch sorts

// How the chosen ids reach the block that sorts them, where that block is the only one.
struct InOneBlock {
  int32_t ids[kRouteThreads];

  static int most_blocks(const Context&) { return 1; }

  template <class Kernel>
  static void launch(const Kernel& kernel, int, Context& context) {
    device::launch(kernel, 1, kRouteThreads, context);
  }

  DEVICE void open(int) {}
  DEVICE void send(int position, int32_t id) { ids[position] = id; }
  DEVICE void await() { device::barrier(); }
};

// The first warps of each block route its tokens, and meanwhile the first block's other warps mark
// the outputs unused. That block then sorts all ids.
template <class Routing, class Gather>
struct Route : Kernel {
  static constexpr int kThreads = kRouteThreads;
  static constexpr int kLanes = Routing::kLanes, kRows = Routing::kThreads / kLanes;
  using Sort = BlockSort<Routing::kExperts, kThreads>;
  struct Shared {
    typename Routing::Row rows[kRows];
    typename Group<kLanes>::Shared group;
    Sort sort;
    Gather gather;
  };
  TopkArgs args;
  Divisor group_size;
  Buckets buckets;

  DEVICE void operator()(Shared& shared) const {
    const int row = unsigned(device::thread()) / kLanes, token = device::block() * kRows + row;
    const int each = (buckets.count + kThreads - 1) / kThreads;
    Routing router(args, group_size, token, shared.group);
    shared.sort.clear(buckets);
    shared.gather.open(buckets.ids);
    router.await();

    if (row < kRows) {
      router.choose(shared.rows[row]);
#pragma unroll 1
      for (int slot = Group<kLanes>::member(); slot < router.slots(); slot += kLanes) {
        shared.gather.send(token * args.k + slot, shared.rows[row].selection.chosen[slot]);
      }
      router.write(shared.rows[row]);
    } else if (device::block() == 0) {
      buckets.fill_tails(0, device::thread() - Routing::kThreads, kThreads - Routing::kThreads);
    }
    if (device::block() > 0) return;

    shared.gather.await();
    int32_t bucket =
        device::thread() < buckets.ids ? shared.gather.ids[device::thread()] : buckets.count;
    if (buckets.args.expert_map.data) bucket = buckets.mapped(bucket);
    if (buckets.ids <= device::kWarp) {
      if (warp() == 0) sort_in_warp<Sort::kBits>(buckets, bucket);
      return;
    }
    device::add_shared(shared.sort.later[bucket], 1);
    const int rank = shared.sort.enter(buckets, bucket);
    shared.sort.lay_out(buckets, each);
    shared.sort.place(buckets, device::thread(), bucket, rank);
    if (device::thread() == 0) *buckets.args.padded_count = shared.sort.padded_count;
  }
};

// Declines unless the outputs are short and the tokens fit `max_blocks`.
template <class Gather>
bool try_route(const MoeRouteArgs& args, int max_blocks, Context& context) {
  // The idle warps mark this many places in the time that routing takes on an H200.
  constexpr int kMaxPlaces = 8192;
  const int32_t places = max(args.align.sorted_size, args.align.block_experts_size);
  if (args.align.tokens * args.align.k > kRouteThreads || places > kMaxPlaces) return false;
  bool fits = false;
  with_router(args.topk, [&](auto* router) {
    using Routing = std::remove_pointer_t<decltype(router)>;
    if constexpr (Routing::kExperts <= 384) {  // with more, shared memory would pass 64 KB
      const int64_t blocks = ceil_div(args.topk.tokens, Routing::rows_per_block(context));
      fits = blocks <= max_blocks;
      if (!fits) return;
      Gather::launch(
          Route<Routing, Gather>{{}, args.topk, group_size_of(args.topk), Buckets(args.align)},
          int(blocks), context);
    }
  });
  return fits;
}

template <class Gather>
void launch_route(const MoeRouteArgs& args, Context& context) {
  if (try_route<Gather>(args, Gather::most_blocks(context), context)) return;
  launch(args.topk, context);
  launch(args.align, context);
}

}  // namespace llm_kernels
