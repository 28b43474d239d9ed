// The pieces of a stable counting sort of expert ids into padded blocks.
#pragma once

#include "launch/moe.h"
#include "portable/collective.h"
#include "portable/indexing.h"

namespace llm_kernels {

// The outputs, and what turns an id into a bucket. The bucket `count` stands for a dropped id.
struct Buckets {
  MoeAlignArgs args;
  Divisor block_size;
  int32_t ids, count;
  int32_t shift;  // bucket - id

  explicit Buckets(const MoeAlignArgs& args)
      : args(args),
        block_size(args.block_size),
        ids(args.tokens * args.k),
        count(args.experts + args.keep_unrouted),
        shift(args.keep_unrouted) {}

  template <class Id>
  DEVICE int32_t unmapped(Id id) const {
    using Unsigned = std::make_unsigned_t<Id>;
    return int32_t(min(Unsigned(id) + Unsigned(shift), Unsigned(count)));
  }

  DEVICE int32_t mapped(int32_t bucket) const {
    const int32_t local = unmapped(read(args.expert_map, min(bucket, count - 1)));
    return bucket == count ? count : local;
  }

  DEVICE int32_t padded(int32_t size) const {
    const int32_t rest = block_size.divide(size).rest;
    return rest == 0 ? size : size - rest + args.block_size;
  }

  // Has `threads` threads, of which this is number `first`, mark everything from the place `used`
  // on as unused.
  DEVICE void fill_tails(int32_t used, uint32_t first, uint32_t threads) const {
#pragma unroll 4
    for (uint32_t i = used + first; i < uint32_t(args.sorted_size); i += threads) {
      args.sorted_ids[i] = ids;
    }
#pragma unroll 1
    for (uint32_t i = block_size.divide(used).whole + first; i < uint32_t(args.block_experts_size);
         i += threads) {
      args.block_experts[i] = -1;
    }
  }

  DEVICE void write(int32_t place, int32_t position, int32_t bucket) const {
    args.sorted_ids[place] = position;
    const auto [block, slot] = block_size.divide(place);
    if (slot == 0) args.block_experts[block] = bucket - shift;
  }
};

// Sorts a warp's ids, one a lane, with no counters: comparing the buckets bit by bit tells each
// lane which lanes come before it. The outputs must be marked unused already.
template <int kBits>
DEVICE void sort_in_warp(const Buckets& buckets, int32_t bucket) {
  const bool kept = bucket < buckets.count;
  device::LaneMask same = device::ballot(kept), smaller = 0;
#pragma unroll
  for (int bit = kBits - 1; bit >= 0; --bit) {
    const bool set = bucket >> bit & 1;
    const device::LaneMask ones = device::ballot(set);
    smaller |= set ? same & ~ones : 0;
    same &= set ? ones : ~ones;
  }
  const int rank = device::count_lanes(same & lanes_below());
  const device::LaneMask openers =
      device::ballot(kept && buckets.block_size.divide(rank).rest == 0);
  const int32_t block_size = buckets.args.block_size;
  if (kept)
    buckets.write(device::count_lanes(openers & smaller) * block_size + rank, lane(), bucket);
  if (lane() == 0) *buckets.args.padded_count = device::count_lanes(openers) * block_size;
}

// The shared memory in which a block of up to kThreads threads places one id a thread: after the
// ids of its bucket that precede the block, then those in earlier warps, then in earlier lanes.
template <int kCapacity, int kThreads>
struct BlockSort {
  static constexpr int kBits = ceil_log2(kCapacity);
  static constexpr int kWords = ceil_div(kThreads / device::kWarp, 4);

  // The caller counts all ids into these, the block's own among the later ones.
  int32_t earlier[kCapacity + 1];  // after lay_out(), the place of the block's first id
  int32_t later[kCapacity + 1];    // after lay_out(), where the bucket's ids end
  int32_t padded_count;

  DEVICE void clear(const Buckets& buckets) {
#pragma unroll 1
    for (int b = device::thread(); b <= buckets.count; b += device::threads()) {
      earlier[b] = later[b] = 0;
      by_warp_[b] = {};
    }
    device::barrier();
  }

  // Returns how many earlier lanes have the same bucket.
  DEVICE int enter(const Buckets& buckets, int32_t bucket) {
    const bool kept = bucket < buckets.count;
    const device::LaneMask same = lanes_matching<kBits>(bucket) & device::ballot(kept);
    const int rank = device::count_lanes(same & lanes_below());
    if (kept && rank == 0) {
      reinterpret_cast<uint8_t*>(by_warp_[bucket].words)[warp()] = device::count_lanes(same);
    }
    return rank;
  }

  // Turns the counts into places, between barriers. A thread takes `each` adjacent buckets.
  DEVICE void lay_out(const Buckets& buckets, int each) {
    device::barrier();
    if constexpr (kCapacity <= device::kWarp) {
      if (warp() == 0) lay_out_from(buckets, 1, [](int32_t size) { return warp_scan(size); });
    } else {
      lay_out_from(buckets, each, [&](int32_t size) { return block_scan(size, scan_); });
    }
    device::barrier();
  }

  DEVICE void place(const Buckets& buckets, int32_t position, int32_t bucket, int rank) const {
    if (bucket == buckets.count) return;
    uint32_t halves = 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int bytes = clamp(warp() - 4 * i, 0, 4);
      const uint32_t word = by_warp_[bucket].words[i] & uint32_t((uint64_t{1} << 8 * bytes) - 1);
      halves += (word & 0x00FF00FF) + (word >> 8 & 0x00FF00FF);
    }
    buckets.write(earlier[bucket] + (halves * 0x10001 >> 16) + rank, position, bucket);
  }

  struct alignas(min(16, 4 * kWords)) Bytes {
    uint32_t words[kWords];
  };
  Bytes by_warp_[kCapacity + 1];  // how many ids of a bucket each warp holds, a byte a warp
  PerWarp<int32_t, 1024> scan_;

 private:
  template <class Scan>
  DEVICE void lay_out_from(const Buckets& buckets, int each, Scan scan) {
    const int first = device::thread() * each, last = min(first + each, buckets.count);
    const int own = min(first, buckets.count);
    int32_t before = earlier[own], size = before + later[own];
    int32_t room = first < last ? buckets.padded(size) : 0;
#pragma unroll 1
    for (int b = first + 1; b < last; ++b) room += buckets.padded(earlier[b] + later[b]);
    const int32_t end = scan(room);
    if (first >= last) return;
    if (last == buckets.count) padded_count = end;
#pragma unroll 1
    for (int32_t b = first, start = end - room;;) {
      earlier[b] = start + before;
      later[b] = start + size;
      if (++b == last) break;
      start += buckets.padded(size);
      before = earlier[b];
      size = before + later[b];
    }
  }
};

}  // namespace llm_kernels
