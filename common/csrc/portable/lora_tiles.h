// Tiles of rows that share an adapter, for kernels on matrix units.
#pragma once

#include "portable/lora_sort.h"

namespace llm_kernels {

// Each adapter adds a slot to each window. With more than these, in several windows, it is cheaper
// to sort once than to have every block count, only to find its slot empty.
constexpr int kFewAdapters = 64;

// Whether prepared() rows need sort_tiles().
inline bool needs_sorting(const LoraRows& rows, const Context& context) {
  if (rows.segmented) return false;
  // A warp groups its tokens by keys of 31 bits, of which 8 number the tile.
  if (rows.tokens <= device::traits(context).warp) return rows.adapters >= 1 << 23;
  return rows.adapters > (rows.tokens > kWindow ? kFewAdapters : kMaxGroupedAdapters);
}

// About how many tiles the rows make if they are spread evenly: each run ends in half a tile.
inline int64_t likely_tiles(const LoraRows& rows, int tile_rows) {
  const int64_t groups = ceil_div(rows.tokens, kWindow) * rows.adapters;
  const int64_t runs = min(rows.tokens, rows.segmented ? rows.segments : groups);
  return max<int64_t>(max<int64_t>(runs, 1), rows.tokens / tile_rows + runs / 2);
}

// The likely blocks that run at once, over those that the device holds. It is above 1 for segments,
// since likely_tiles() overcounts those that end with a whole tile.
inline double one_wave(const LoraRows& rows) { return rows.segmented ? 1.1 : 1.0; }

// Rows with one adapter, or with none (-1). An empty tile is a slot that was not needed.
struct Tile {
  int32_t adapter, size, first;
  bool gathered;  // or else the rows run on from `first`
  const int32_t* rows;

  DEVICE int32_t row(int i) const { return gathered ? rows[i] : first + i; }
};

// Deals the rows into tiles of up to kRows, with no launch and no memory of its own: the host
// counts slots for the worst case, and each block works out what its slot holds. Segments are cut
// into tiles. Tokens are grouped by adapter within windows, which keeps the work linear. If they
// are sorted already, a block looks its slot up.
template <int kRows, int kThreads>
class Tiler {
 public:
  static constexpr int kShortWindow = 256;
  static_assert(kRows <= kThreads && kRows < 1 << (kLeastHeightLog + kHeights));

  struct Shared {
    int32_t counts[kMaxGroupedAdapters + 1];  // of the window's tokens, by adapter + 1
    int32_t matches[max(kWindow / device::kWarp, device::kWarp)];
    int32_t rows[kRows];
  };

  // What a thread can work out before it may read global memory.
  struct Query {
    int32_t slot, first_token;
    SegmentLanes::Entries entries;  // by token, `index` is that of the thread's first token

    DEVICE const int32_t* address() const {
      return reinterpret_cast<const int32_t*>(reinterpret_cast<uintptr_t>(entries.index.words) |
                                              reinterpret_cast<uintptr_t>(entries.length.words));
    }
  };

  // `tile_rows` is a power of two, from 16 on. Of sorted rows, `adapters` need only bound how many
  // are in use.
  Tiler(const LoraRows& rows, const SortedTiles& sorted, int tile_rows = kRows)
      : rows_(rows),
        height_(tile_rows),
        height_log_(ceil_log2(tile_rows)),
        window_slots_(rows.segmented
                          ? max_tiles(rows.tokens, rows.segments + 1)
                          : max_tiles(min<int64_t>(rows.tokens, kWindow), rows.adapters + 1)),
        order_(sorted.order),
        tiles_(order_ ? sorted.tiles + (height_log_ - kLeastHeightLog) * rows.tokens : nullptr) {}

  int64_t slots() const {
    if (rows_.segmented) return window_slots_.value();
    return rows_.tokens / kWindow * window_slots_.value() +
           max_tiles(rows_.tokens % kWindow, rows_.adapters + 1);
  }

  // The whole block calls this, and then find().
  DEVICE Query prepare(int32_t slot, Shared& shared) const {
    if (rows_.segmented) return {slot, 0, SegmentLanes::entries(rows_, 0)};
    if (tokens() <= device::kWarp) return {slot, 0, token_entries(lane())};
#pragma unroll
    for (int i = 0; i <= kMaxGroupedAdapters; i += kThreads) {
      if (i + device::thread() <= kMaxGroupedAdapters) shared.counts[i + device::thread()] = 0;
    }
    device::barrier();
    const auto [window, window_slot] = window_slots_.divide(slot);
    const int32_t first = window * kWindow;
    return {window_slot, first, token_entries(int64_t{first} + device::thread())};
  }

  DEVICE Tile find(const Query& query, Shared& shared) const {
    Tile tile = rows_.segmented             ? cut_segments(query)
                : order_                    ? look_up(query, shared)
                : tokens() <= device::kWarp ? group_warp(query, shared)
                : tokens() <= kShortWindow  ? group_window<kShortWindow / kThreads>(query, shared)
                                            : group_window<kWindow / kThreads>(query, shared);
    tile.gathered = !rows_.segmented;
    tile.rows = shared.rows;
    return tile;
  }

 private:
  struct Found {
    int lane;      // whose run of rows holds the slot; -1 if none does
    int32_t skip;  // rows of that run in earlier slots
  };

  int64_t max_tiles(int64_t rows, int64_t runs) const {
    return min(rows, (rows + runs * (height_ - 1)) / height_);
  }

  DEVICE SegmentLanes::Entries token_entries(int64_t token) const {
    return {entry(rows_.indices, token), entry(rows_.indices, token), false};
  }

  DEVICE int32_t tokens() const { return int32_t(rows_.tokens); }

  // Each lane holds a run of `size` rows. If `slot` lies past them all, it drops by their tiles.
  DEVICE Found locate(int32_t size, int32_t& slot) const {
    const int32_t tiles = (uint32_t(size) + height_ - 1) >> height_log_, through = warp_scan(tiles);
    const device::LaneMask later = device::ballot(slot < through);
    if (!later) {
      slot -= last_lane(through);
      return {-1, 0};
    }
    const int owner = device::first_lane(later);
    return {owner, (slot - int32_t(device::shuffle(through - tiles, owner))) * height_};
  }

  DEVICE Tile cut_segments(Query query) const {
#pragma unroll 1
    for (int32_t first = 0, first_row = 0;;) {
      const SegmentLanes segments(rows_, query.entries, first_row);
      const Found found = locate(segments.end - segments.begin, query.slot);
      if (found.lane >= 0) {
        const int32_t begin = device::shuffle(segments.begin, found.lane) + found.skip;
        const int32_t end = device::shuffle(segments.end, found.lane);
        return {int32_t(device::shuffle(segments.adapter, found.lane)), min(end - begin, height_),
                begin};
      }
      first_row = last_lane(segments.end);
      if (first_row == tokens()) return {};
      query.entries = SegmentLanes::entries(rows_, first += device::kWarp);
    }
  }

  DEVICE Tile look_up(const Query& query, Shared& shared) const {
    const SortedTiles::Entry tile = tiles_[query.first_token + query.slot];
    if (tile.size == 0) return {};
    if (device::thread() < tile.size) {
      shared.rows[device::thread()] = order_[query.first_token + tile.place + device::thread()];
    }
    device::barrier();
    return {tile.adapter, tile.size};
  }

  DEVICE int32_t bucket_of(int64_t index) const {
    return or_none(index, int32_t(rows_.adapters)) + 1;
  }

  // With a token a lane, every warp groups them for itself. The first token of an adapter opens
  // a tile, and so does each one that finds the tile full.
  DEVICE Tile group_warp(const Query& query, Shared& shared) const {
    const bool present = lane() < tokens();
    const int32_t bucket = bucket_of(present ? query.entries.index.read() : -1);
    device::LaneMask same = device::ballot(present) & lanes_matching<4>(bucket);
#pragma unroll 1
    for (int bit = 4; int32_t(rows_.adapters) >> bit; bit += 4) {
      same &= lanes_matching<4>(bucket >> bit);
    }
    const uint32_t rank = device::count_lanes(same & lanes_below());
    const bool opens = present && (rank & (height_ - 1)) == 0;
    const int opened = device::count_lanes(device::ballot(opens) & lanes_below());
    const device::LaneMask opener = device::ballot(opens && opened == query.slot);
    if (!opener) return {};
    const int32_t key = bucket << 8 | rank >> height_log_;
    const int32_t wanted = device::shuffle(key, device::first_lane(opener));
    const bool member = present && key == wanted;
    if (member && warp() == 0) shared.rows[rank & (height_ - 1)] = lane();
    const int size = device::count_lanes(device::ballot(member));
    device::barrier();
    return {(wanted >> 8) - 1, size};
  }

  // Counts the window's tokens by adapter, finds the slot's adapter, then ranks its tokens.
  template <int kRounds>
  DEVICE Tile group_window(Query query, Shared& shared) const {
    constexpr int kWarps = kThreads / device::kWarp, kMatches = kRounds * kWarps;
    const int32_t reach = tokens() - query.first_token - device::thread();
    IndexEntry next = query.entries.index;
    int64_t indices[kRounds];
    int32_t buckets[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds;
         ++i, next.words += rows_.indices.stride * kThreads << int(next.wide)) {
      indices[i] = (i * kThreads < reach ? next : entry(rows_.indices, 0)).read();
    }
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      buckets[i] = i * kThreads < reach ? bucket_of(indices[i]) : -1;
      if (buckets[i] >= 0) device::add_shared(shared.counts[buckets[i]], 1);
    }
    device::barrier();

    Found found{-1, 0};
    int32_t bucket = 0;
#pragma unroll 1
    while ((found = locate(shared.counts[bucket + lane()], query.slot)).lane < 0) {
      if ((bucket += device::kWarp) > rows_.adapters) return {};
    }
    bucket += found.lane;

    device::LaneMask matching[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      matching[i] = device::ballot(buckets[i] == bucket);
      if (lane() == 0) shared.matches[i * kWarps + warp()] = device::count_lanes(matching[i]);
    }
    const int32_t size = min(shared.counts[bucket] - found.skip, height_);
    device::barrier();
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      int32_t earlier = 0;
#pragma unroll
      for (int first = 0; first < kMatches; first += device::kWarp) {
        const int32_t count = shared.matches[first + lane()];
        earlier += first + lane() < i * kWarps + warp() ? count : 0;
      }
      const int32_t place =
          device::warp_sum(earlier) - found.skip + device::count_lanes(matching[i] & lanes_below());
      if (buckets[i] == bucket && uint32_t(place) < uint32_t(height_)) {
        shared.rows[place] = query.first_token + i * kThreads + device::thread();
      }
    }
    device::barrier();
    return {bucket - 1, size};
  }

  LoraRows rows_;
  int32_t height_, height_log_;
  Divisor window_slots_;
  const int32_t* order_;
  const SortedTiles::Entry* tiles_;
};

}  // namespace llm_kernels
