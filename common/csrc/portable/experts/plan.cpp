#include "portable/experts/plan.h"

#include "portable/collective.h"

namespace llm_kernels {
namespace {

constexpr int kMaxPlanBuckets = 7 * 1024;  // their counters fit 64 KB
constexpr int kBucketBits = ceil_log2(kMaxPlanBuckets + 1);

// A counting sort in which blocks exchange nothing: each counts all slots for itself, those ahead
// of its own share apart from the rest. A thread then lays out one expert, and the warps place the
// block's share in order. An expert has `ways` buckets: one for no adapter, and the adapters'.
struct SortSlots : Kernel {
  static constexpr int kThreads = 1024;
  static constexpr int kBatch = 8;       // ids that a thread has in flight
  static constexpr int kPieceStep = 32;  // Hopper's product has a loop for such heights

  struct Counter {
    int32_t earlier;  // after lay_out(), the next place for the block's share
    int32_t later;
  };

  struct Shared {
    PerWarp<int32_t, kThreads> scans[3];
    Counter counters[kMaxPlanBuckets];  // the launch has room for those in use
  };

  Routing routing;
  Plan plan;
  Divisor tile_height, run_height, adapter_ways;
  int32_t ways, share;
  bool flat;  // whether the ids are adjacent int32, with no map

  DEVICE int32_t way_of(int32_t adapter) const {
    return adapter < 0 ? 0 : 1 + adapter_ways.divide(adapter).rest;
  }

  // Each kind of load has a loop of its own, so that a batch is in flight together.
  template <int N>
  DEVICE void count(Shared& shared, uint32_t first) const {
    const uint32_t last = routing.slots - 1;
#pragma unroll 1
    for (uint32_t base = device::thread(); base <= last; base += N * kThreads) {
      const auto slot = [&](int i) { return min(base + i * kThreads, last); };
      int32_t experts[N], own_ways[N] = {};
      if (ways > 1) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          own_ways[i] = way_of(routing.adapter_of(routing.token_of(slot(i))));
        }
      }
      if (flat) {
#pragma unroll
        for (int i = 0; i < N; ++i) experts[i] = static_cast<int32_t*>(routing.ids.data)[slot(i)];
      } else {
        int64_t ids[N];
#pragma unroll
        for (int i = 0; i < N; ++i) ids[i] = routing.id_of(slot(i)).read();
#pragma unroll
        for (int i = 0; i < N; ++i) experts[i] = routing.expert_for(ids[i]);
      }
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (base + i * kThreads > last || uint32_t(experts[i]) >= uint32_t(routing.experts))
          continue;
        Counter& counter = shared.counters[experts[i] * ways + own_ways[i]];
        device::add_shared(slot(i) < first ? counter.earlier : counter.later, 1);
      }
    }
  }

  static DEVICE int32_t pieces(int32_t size, const Divisor& height) {
    const auto [whole, rest] = height.divide(size);
    return whole + (rest > 0);
  }

  // Writes the `count` pieces of the thread's expert's places [first, first + size), from piece
  // `next` on. They are about equal, in steps of kPieceStep.
  static DEVICE void cut(const TileList& list, int32_t& next, int32_t first, int32_t size,
                         int32_t count) {
    int32_t each = list.height;
    if (count > 1) each = min(each, ((size - 1) / count / kPieceStep + 1) * kPieceStep);
#pragma unroll 1
    for (; size > 0; first += each, size -= each) {
      list.tiles[next++] = {device::thread(), first, min(size, each)};
    }
  }

  // The last block, whose share is the smallest, also writes the lists.
  DEVICE void lay_out(Shared& shared) const {
    const int own_ways = device::thread() < routing.experts ? ways : 0;
    Counter* counters = shared.counters + (own_ways ? device::thread() * ways : 0);
    int32_t size = 0, runs = 0;
#pragma unroll 1
    for (int way = 0; way < own_ways; ++way) {
      const int32_t in_way = counters[way].earlier + counters[way].later;
      size += in_way, runs += pieces(in_way, run_height);
    }
    int32_t place = block_scan(size, shared.scans[0]) - size, next_run = 0;

    const bool lists = device::block() == device::blocks() - 1, lists_runs = lists && ways > 1;
    const bool totals = device::thread() == routing.experts - 1;
    if (lists) {
      const int32_t tiles = pieces(size, tile_height);
      int32_t next_tile = block_scan(tiles, shared.scans[1]) - tiles;
      cut(plan.tiles, next_tile, place, size, tiles);
      if (totals) *plan.tiles.count = next_tile, plan.zeros[0] = plan.zeros[1] = 0;
    }
    if (lists_runs) next_run = block_scan(runs, shared.scans[2]) - runs;
#pragma unroll 1
    for (int way = 0; way < own_ways; ++way) {
      const Counter counter = counters[way];
      counters[way].earlier += place;
      const int32_t in_way = counter.earlier + counter.later;
      if (lists_runs) cut(plan.runs, next_run, place, in_way, pieces(in_way, run_height));
      place += in_way;
    }
    if (lists_runs && totals) *plan.runs.count = next_run;
  }

  // The warps take turns, a slot for each lane. Each finds its slots' buckets and ranks beforehand.
  DEVICE void place_share(Shared& shared, int32_t first) const {
    const int32_t size = min(share, routing.slots - first);
#pragma unroll 1
    for (int32_t done = 0; done < size; done += device::threads()) {
      const bool exists = done + device::thread() < size;
      const int32_t slot = first + (exists ? done + device::thread() : 0);
      const int32_t token = routing.token_of(slot);
      const int32_t adapter = ways > 1 ? routing.adapter_of(token) : -1;
      const int32_t expert = routing.expert_of(slot);
      const int32_t bucket = exists && expert >= 0 ? expert * ways + way_of(adapter) : -1;
      const device::LaneMask same = lanes_matching<kBucketBits>(bucket) & device::ballot(true);
      const int rank = device::count_lanes(same & lanes_below());
      int32_t place = 0;
#pragma unroll 1
      for (int turn = 0; turn * device::kWarp < min(size - done, device::threads()); ++turn) {
        device::barrier();
        if (turn == warp() && bucket >= 0 && rank == 0) {
          place = shared.counters[bucket].earlier;
          shared.counters[bucket].earlier = place + device::count_lanes(same);
        }
      }
      place = device::shuffle(place, device::first_lane(same)) + rank;
      if (exists) plan.experts[slot] = expert;
      if (bucket >= 0) plan.slots[place] = slot, plan.tokens[place] = token;
      if (bucket >= 0 && ways > 1) plan.adapters[place] = adapter;
    }
  }

  DEVICE void operator()(Shared& shared) const {
    const int32_t first = device::block() * share;
#pragma unroll 1
    for (int i = device::thread(); i < routing.experts * ways; i += device::threads()) {
      shared.counters[i] = {};
    }
    device::barrier();
    await_inputs();
    routing.slots <= kThreads ? count<1>(shared, first) : count<kBatch>(shared, first);
    device::barrier();
    lay_out(shared);
    place_share(shared, first);
  }
};

// Slots that a block places, at least. A few turns are short, and few blocks leave the other SMs
// free for the product to start on.
constexpr int kMinShare = 128;

}  // namespace

Plan launch_plan(const Routing& routing, int tile_height, int run_height, Context& context) {
  const int64_t slots = routing.slots;
  const int ways =
      int(min<int64_t>(routing.adapters + int64_t{1}, kMaxPlanBuckets / routing.experts));
  const int buckets = routing.experts * ways;
  // Only the last piece of a bucket is short, and none is empty.
  const auto most_pieces = [&](int height, int64_t sorted_into) {
    const int64_t used = min(slots, sorted_into);
    return int32_t(used + (slots - used) / height);
  };
  const int32_t tiles = most_pieces(tile_height, routing.experts);
  const int32_t runs = ways > 1 ? most_pieces(run_height, buckets) : 0;

  const int64_t lists = ways > 1 ? 4 : 3;
  auto* pieces = static_cast<ExpertTile*>(context.scratch(
      (int64_t{tiles} + runs) * sizeof(ExpertTile) + (4 + lists * slots) * sizeof(int32_t)));
  auto* counts = reinterpret_cast<int32_t*>(pieces + tiles + runs);
  const auto list = [&](int i) { return i < lists ? counts + 4 + i * slots : nullptr; };
  const Plan plan{routing.slots,
                  list(0),
                  list(1),
                  list(2),
                  list(3),
                  counts + 2,
                  {pieces, counts, tiles, tile_height},
                  {pieces + tiles, counts + 1, runs, run_height}};

  const IndexTable& ids = routing.ids;
  const int64_t k = routing.k.value();
  const bool flat =
      !routing.map.data && !ids.wide && (ids.column_stride == 1 || k == 1) && ids.row_stride == k;
  const int64_t share = round_up(ceil_div(slots, sm_count(context)), kMinShare);
  const size_t unused = (kMaxPlanBuckets - buckets) * sizeof(SortSlots::Counter);
  device::launch_sized(SortSlots{{},
                                 routing,
                                 plan,
                                 Divisor(tile_height),
                                 Divisor(run_height),
                                 Divisor(max(ways - 1, 1)),
                                 ways,
                                 int32_t(share),
                                 flat},
                       ceil_div(slots, share),
                       threads_for(max<int64_t>(slots, routing.experts), SortSlots::kThreads),
                       sizeof(SortSlots::Shared) - unused, context);
  return plan;
}

}  // namespace llm_kernels
