// Which adapter a row uses, and tiles of rows that share one.
#pragma once

#include "launch/lora.h"
#include "portable/collective.h"
#include "portable/indexing.h"

namespace llm_kernels {

// Kernels scan up to this many segments for themselves. by_token() serves more.
constexpr int kMaxScannedSegments = 128;

// The same rows with one index per token, written to scratch memory by one launch.
LoraRows by_token(const LoraRows& rows, Context& context);

// The segment that each lane holds, of a warp's worth from `first` on. One more segment than the
// caller gave, with no adapter, takes all remaining rows.
struct SegmentLanes {
  int32_t begin, end, adapter;

  DEVICE SegmentLanes(const LoraRows& rows, int64_t first, int32_t first_row) {
    const int32_t tokens = int32_t(rows.tokens), room = tokens - first_row;
    int64_t length = tokens, index = -1;
    if (const int64_t segment = first + lane(); segment < rows.segments) {
      length = read(rows.seq_lens, segment);
      index = read(rows.indices, segment);
    }
    adapter = or_none(index, int32_t(rows.adapters));
    end = first_row + warp_scan(int32_t(clamp<int64_t>(length, 0, room)), room);
    const int32_t previous = device::shuffle_up(end, 1);
    begin = lane() == 0 ? first_row : previous;
  }
};

// The adapter of a row, or -1. A whole warp asks for the same row.
DEVICE int32_t adapter_of(const LoraRows& rows, int32_t row) {
  if (!rows.segmented) return or_none(read(rows.indices, row), int32_t(rows.adapters));
  for (int32_t first = 0, first_row = 0;; first += device::kWarp) {
    const SegmentLanes segments(rows, first, first_row);
    if (const device::LaneMask later = device::ballot(row < segments.end)) {
      return device::shuffle(segments.adapter, device::first_lane(later));
    }
    first_row = last_lane(segments.end);
  }
}

// Rows with one adapter, or with none (-1). An empty tile is a slot that was not needed.
struct Tile {
  int32_t adapter, size, first;
  const int32_t* gathered;  // the rows, unless they run on from `first`

  DEVICE int32_t row(int i) const { return gathered ? gathered[i] : first + i; }
};

// Deals the rows into tiles of up to kRows, with no launch and no memory of its own: the host
// counts slots for the worst case, and each block works out what its slot holds. Segments are cut
// into tiles. Tokens are grouped by adapter within windows, which keeps the work linear.
template <int kRows, int kThreads>
class Tiler {
 public:
  static constexpr int kMaxAdapters = 255;
  static constexpr int kRounds = 4, kWindow = kRounds * kThreads;

  struct Shared {
    int32_t counts[kMaxAdapters + 1];  // of the window's tokens, by adapter + 1
    int32_t matches[kWindow / device::kWarp];
    int32_t rows[kRows];
  };

  static bool serves(const LoraRows& rows) {
    return rows.segmented || rows.adapters <= kMaxAdapters;
  }

  explicit Tiler(const LoraRows& rows)
      : rows_(rows),
        window_slots_(rows.segmented
                          ? most_tiles(rows.tokens, rows.segments + 1)
                          : most_tiles(least<int64_t>(rows.tokens, kWindow), rows.adapters + 1)) {}

  int64_t slots() const {
    if (rows_.segmented) return window_slots_.value();
    return rows_.tokens / kWindow * window_slots_.value() +
           most_tiles(rows_.tokens % kWindow, rows_.adapters + 1);
  }

  // The whole block calls this, and then find(). It reads no global memory.
  DEVICE void prepare(Shared& shared) const {
    if (rows_.segmented || rows_.tokens <= device::kWarp) return;
#pragma unroll
    for (int i = 0; i <= kMaxAdapters; i += kThreads) {
      if (i + device::thread() <= kMaxAdapters) shared.counts[i + device::thread()] = 0;
    }
    device::barrier();
  }

  DEVICE Tile find(int32_t slot, Shared& shared) const {
    if (rows_.segmented) return cut_segments(slot);
    if (rows_.tokens <= device::kWarp) return group_warp(slot, shared);
    const auto [window, window_slot] = window_slots_.divide(slot);
    return group_window(window * kWindow, window_slot, shared);
  }

 private:
  struct Found {
    int lane;      // whose run of rows holds the slot; -1 if none does
    int32_t skip;  // rows of that run in earlier slots
  };

  static int64_t most_tiles(int64_t rows, int64_t runs) {
    return least(rows, (rows + runs * (kRows - 1)) / kRows);
  }

  // Each lane holds a run of `size` rows. If `slot` lies past them all, it drops by their tiles.
  static DEVICE Found locate(int32_t size, int32_t& slot) {
    const int32_t tiles = (uint32_t(size) + kRows - 1) / kRows, through = warp_scan(tiles);
    const device::LaneMask later = device::ballot(slot < through);
    if (!later) {
      slot -= last_lane(through);
      return {-1, 0};
    }
    const int owner = device::first_lane(later);
    return {owner, (slot - int32_t(device::shuffle(through - tiles, owner))) * kRows};
  }

  DEVICE Tile cut_segments(int32_t slot) const {
    for (int32_t first = 0, first_row = 0; first_row < rows_.tokens; first += device::kWarp) {
      const SegmentLanes segments(rows_, first, first_row);
      const Found found = locate(segments.end - segments.begin, slot);
      if (found.lane >= 0) {
        const int32_t begin = device::shuffle(segments.begin, found.lane) + found.skip;
        const int32_t end = device::shuffle(segments.end, found.lane);
        return {int32_t(device::shuffle(segments.adapter, found.lane)), least(end - begin, kRows),
                begin, nullptr};
      }
      first_row = last_lane(segments.end);
    }
    return {};
  }

  // Adapter + 1 of a token; -1 past the last token.
  DEVICE int32_t bucket_of(int64_t token) const {
    const int64_t index = read(rows_.indices, least(token, rows_.tokens - 1));
    return token < rows_.tokens ? or_none(index, int32_t(rows_.adapters)) + 1 : -1;
  }

  // With a token a lane, every warp groups them for itself. Each kRows-th token of an adapter opens
  // a tile.
  DEVICE Tile group_warp(int32_t slot, Shared& shared) const {
    const int32_t bucket = bucket_of(lane());
    const device::LaneMask same = lanes_matching(bucket, 8) & device::ballot(bucket >= 0);
    const int rank = device::count_lanes(same & lanes_below());
    const bool opens = bucket >= 0 && rank % kRows == 0;
    const int opened = device::count_lanes(device::ballot(opens) & lanes_below());
    const device::LaneMask opener = device::ballot(opens && opened == slot);
    if (!opener) return {};
    const int32_t key = bucket << 8 | rank / kRows;
    const int32_t wanted = device::shuffle(key, device::first_lane(opener));
    const bool member = bucket >= 0 && key == wanted;
    const int size = device::count_lanes(device::ballot(member));
    if (member && warp() == 0) shared.rows[rank % kRows] = lane();
    device::barrier();
    return {(wanted >> 8) - 1, size, 0, shared.rows};
  }

  // Counts the window's tokens by adapter, finds the slot's adapter, then ranks its tokens.
  DEVICE Tile group_window(int32_t first_token, int32_t slot, Shared& shared) const {
    constexpr int kWarps = kThreads / device::kWarp;
    int32_t buckets[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      buckets[i] = bucket_of(int64_t{first_token} + i * kThreads + device::thread());
    }
#pragma unroll
    for (const int32_t bucket : buckets) {
      if (bucket >= 0) device::add_shared(shared.counts[bucket], 1);
    }
    device::barrier();

    Found found{-1, 0};
    int32_t first_bucket = 0;
    for (;; first_bucket += device::kWarp) {
      if (first_bucket > rows_.adapters) return {};
      found = locate(shared.counts[first_bucket + lane()], slot);
      if (found.lane >= 0) break;
    }
    const int32_t bucket = first_bucket + found.lane;

    device::LaneMask matching[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      matching[i] = device::ballot(buckets[i] == bucket);
      if (lane() == 0) shared.matches[i * kWarps + warp()] = device::count_lanes(matching[i]);
    }
    device::barrier();
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      int32_t earlier = 0;
#pragma unroll
      for (int first = 0; first < kRounds * kWarps; first += device::kWarp) {
        if (first + lane() < i * kWarps + warp()) earlier += shared.matches[first + lane()];
      }
      const int32_t place =
          device::warp_sum(earlier) - found.skip + device::count_lanes(matching[i] & lanes_below());
      if (buckets[i] == bucket && in_range(place, kRows)) {
        shared.rows[place] = first_token + i * kThreads + device::thread();
      }
    }
    device::barrier();
    return {bucket - 1, least(shared.counts[bucket] - found.skip, kRows), 0, shared.rows};
  }

  LoraRows rows_;
  Divisor window_slots_;
};

}  // namespace llm_kernels
