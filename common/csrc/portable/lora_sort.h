// Groups tokens by adapter in a launch of its own, for more adapters than a block can count.
#pragma once

#include "portable/lora_rows.h"

namespace llm_kernels {

constexpr int kWindow = 1024;                     // tokens that are grouped by adapter at a time
constexpr int kLeastHeightLog = 4, kHeights = 4;  // tiles have 16, 32, 64 or 128 rows

// Each window's tokens in the order of their adapters, and its tiles at each height. Both are null
// if the blocks group the tokens for themselves.
struct SortedTiles {
  struct alignas(8) Entry {
    int32_t adapter;
    int16_t place, size;  // within the window's order
  };

  int32_t* order;  // [tokens]
  Entry* tiles;    // [kHeights, tokens]: a window's tiles, then empty ones
};

// A block sorts a window, a token a thread, with a bitonic network. Its size is a power of two.
template <int kBlockThreads>
struct SortTiles : Kernel {
  static constexpr int kThreads = kBlockThreads;
  struct Shared {
    uint64_t keys[kThreads];
    PerWarp<int32_t, kThreads> scans[kHeights];
  };
  LoraRows rows;
  SortedTiles out;

  // The key of the thread whose number differs in one `bit`.
  static DEVICE uint64_t exchange(uint64_t key, int bit, Shared& shared) {
    if (bit < device::kWarp) {
      return uint64_t{device::shuffle_xor(uint32_t(key >> 32), bit)} << 32 |
             device::shuffle_xor(uint32_t(key), bit);
    }
    shared.keys[device::thread()] = key;
    device::barrier();
    const uint64_t other = shared.keys[device::thread() ^ bit];
    device::barrier();
    return other;
  }

  DEVICE void operator()(Shared& shared) const {
    const int place = device::thread();
    const int64_t first = int64_t{device::block()} * kWindow;
    const bool present = first + place < rows.tokens;  // the others sort last, so this stays true
    await_inputs();
    uint32_t bucket = UINT32_MAX;
    if (present) bucket = or_none(read(rows.indices, first + place), int32_t(rows.adapters)) + 1;

    uint64_t key = uint64_t{bucket} << 32 | uint32_t(place);
    for (int run = 2; run <= device::threads(); run *= 2) {
      for (int bit = run / 2; bit > 0; bit /= 2) {
        const uint64_t other = exchange(key, bit, shared);
        const bool keeps_less = !(place & bit) == !(place & run);
        if ((other < key) == keeps_less) key = other;
      }
    }
    shared.keys[place] = key;
    device::barrier();
    if (present) out.order[first + place] = int32_t(first + uint32_t(key));

    bucket = uint32_t(key >> 32);
    int begin = 0, last = 0;  // of the places with this bucket
    for (int step = device::threads() / 2; step > 0; step /= 2) {
      if (uint32_t(shared.keys[begin + step - 1] >> 32) < bucket) begin += step;
      if (uint32_t(shared.keys[last + step] >> 32) <= bucket) last += step;
    }

#pragma unroll
    for (int h = 0; h < kHeights; ++h) {
      const int height = 1 << (kLeastHeightLog + h);
      const bool opens = present && ((place - begin) & (height - 1)) == 0;
      const int32_t through = block_scan(int32_t(opens), shared.scans[h]);
      const int32_t count = device::warp_sum(
          shared.scans[h].gather(warps(), [](int32_t a, int32_t b) { return a + b; }));
      SortedTiles::Entry* tiles = out.tiles + h * rows.tokens + first;
      const int size = min(last + 1 - place, height);
      if (opens) tiles[through - 1] = {int32_t(bucket) - 1, int16_t(place), int16_t(size)};
      if (present && place >= count) tiles[place] = {};
    }
  }
};

// Takes rows that are not segmented. It is a template so that only its users compile the kernel.
template <class Sort = SortTiles<kWindow>>
SortedTiles sort_tiles(const LoraRows& rows, Context& context) {
  using Entry = SortedTiles::Entry;
  auto* tiles = static_cast<Entry*>(
      context.scratch(rows.tokens * (kHeights * sizeof(Entry) + sizeof(int32_t))));
  const SortedTiles sorted{reinterpret_cast<int32_t*>(tiles + kHeights * rows.tokens), tiles};
  const int threads = 1 << ceil_log2(threads_for(rows.tokens, kWindow));
  device::launch(Sort{{}, rows, sorted}, ceil_div(rows.tokens, kWindow), threads, context);
  return sorted;
}

}  // namespace llm_kernels
