#include "kernels/lora_strides.h"
#include "kernels/shrink_feeds.h"
#include "portable/lora_tuned.h"
#include "ptx/mbarrier.h"

namespace llm_kernels {
namespace {

// A block multiplies a tile of rows with one adapter by kRanks rows of its weights, the slices'
// ranks counting as one axis.
//
// To fill the GPU from few tiles, a cluster of blocks splits the hidden dimension. Row r belongs to
// block r % split, which gets the others' sums and adds them in a fixed order.
template <class T, class Feed>
struct TileShrink : Kernel {
  static constexpr int kRows = Feed::kRows, kRanks = Feed::kRanks, kTurns = Feed::kTurns;
  static constexpr int kThreads = Feed::kBands * kTurns * device::kWarp;
  static constexpr int kResidentBlocks = Feed::kResidentBlocks;
  static constexpr int kBandRows = kRows / Feed::kBands;
  static constexpr int kRowPasses = kRows / Feed::kPassRows, kRankPasses = kRanks / Feed::kPassRows;
  static constexpr int kPitch = kRanks | 8;           // spreads a fragment over the banks
  static constexpr int kRowStep = kThreads / kRanks;  // between the rows that a thread stores

  using Rows = Tiler<kRows, kThreads>;
  using Sums = WarpSums<T, kBandRows, kRanks>;
  struct Shared {
    union {
      typename Feed::template Shared<T> feed;
      alignas(16) float by_turn[kTurns][kRows][kPitch];
    };
    float by_block[kRows][kRanks];  // row (block * kRows + r) / split holds that block's row r
    Mbarrier mbarrier;
    typename Rows::Shared rows;
  };

  ShrinkArgs args;
  Pairing pairing;
  Rows tiler;
  Pieces ranks;
  Divisor rank_blocks;
  int split_log;
  int block_columns;

  static DEVICE void publish(const Sums& sums, Shared& shared) {
    const int turn = warp() / Feed::kBands, row = first_band_row<Feed>();
#pragma unroll
    for (int i = 0; i < kBandRows / 8 * (kRanks / 8); ++i) {
      const int octet = i / (kRanks / 8), n = i % (kRanks / 8);  // eight rows, and eight ranks
      const int m = octet / 2, half = octet % 2;
      const float* pair = sums.values[m][n] + 2 * half;
      float* to = &shared.by_turn[turn][row + 8 * octet][8 * n + 2 * fragment_part()];
      *reinterpret_cast<float2*>(to) = {pair[0], pair[1]};
    }
  }

  // Adds up the turns, and sends each row to its owner.
  DEVICE void send(int rows, int part, Shared& shared) const {
    constexpr int N = kRows * kRanks < 4 * kThreads ? 1 : 4, kSenders = kRanks / N;
    const int rank = unsigned(device::thread()) % kSenders * N;
#pragma unroll 2
    for (int row = unsigned(device::thread()) / kSenders; row < rows; row += N * kRowStep) {
      float by_turn[kTurns][N];
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const auto pack = Pack<float, N>::load(&shared.by_turn[turn][row][rank]);
#pragma unroll
        for (int i = 0; i < N; ++i) by_turn[turn][i] = pack[i];
      }
      const auto sums =
          Pack<float, N>::of([&](int i) { return tree_sum<kTurns, N>(*by_turn + i); });
      const int owner = row & ((1 << split_log) - 1);
      const float* to = &shared.by_block[(part * kRows + row) >> split_log][rank];
      if constexpr (N == 1) {
        shared.mbarrier.store_remote(owner, to, sums.words[0]);
      } else {
        shared.mbarrier.store_remote(owner, to, sums.words);
      }
    }
  }

  DEVICE void operator()(Shared& shared) const {
    const int split = 1 << split_log;
    int part = device::block() & (split - 1);
    const auto [slot, rank_block] = rank_blocks.divide(device::block() >> split_log);
    const int first_rank = rank_block * kRanks, last_rank = int(ranks.total()) - 1;
    const int column = part * block_columns + Feed::own_column();
    const int columns = clamp(int(args.slices[0].width) - part * block_columns, 0, block_columns);

    Sources<T, kRowPasses, kRankPasses> from;
    int64_t adapter_strides[kRankPasses];
#pragma unroll
    for (int i = 0; i < kRankPasses; ++i) {
      const auto [slice, rank] =
          ranks.find(args, min(first_rank + i * Feed::kPassRows + Feed::own_row(), last_rank));
      from.weights[i] = weight_row<T>(slice, 0, rank) + column;
      adapter_strides[i] = slice.adapter_stride;
    }
    const T* input = static_cast<const T*>(args.slices[0].full.data) + column;
    const int own_rank = device::thread() % kRanks, own_row = device::thread() / kRanks;
    const auto out = ranks.find(args, min(first_rank + own_rank, last_rank));
    char* out_column = low_rank_at(out.slice, args.low_rank_type, 0, out.index);
    const int out_stride = int(out.slice.low_rank.stride) * size_of(args.low_rank_type);
    int stores = first_rank + own_rank <= last_rank;
    const auto query = tiler.prepare(slot, shared.rows);
    if (split > 1) shared.mbarrier.init_in_cluster();
    hold(out_column, part, stores);
    pairing.first_awaits_inputs(query.address(), input, from.weights[0],
                                from.weights[kRankPasses - 1], out_column);

    const Tile tile = tiler.find(query, shared.rows);
    if (tile.size == 0) return;
    const auto store = [&](int row, float value) {
      if (!stores) return;
      store_low_rank<T>(nth_row(out_column, tile.row(row), out_stride), args.low_rank_type, value);
    };
    if (tile.adapter < 0) {
#pragma unroll 1
      for (int row = own_row; part == 0 && row < tile.size; row += kRowStep) store(row, 0);
      return;
    }

#pragma unroll
    for (int i = 0; i < kRankPasses; ++i) from.weights[i] += tile.adapter * adapter_strides[i];
#pragma unroll
    for (int i = 0; i < kRowPasses; ++i) {
      const int row = tile.row(min(i * Feed::kPassRows + Feed::own_row(), tile.size - 1));
      from.rows[i] = nth_row(input, row, args.slices[0].full.stride);
    }
    Sums sums = {};
    Feed::multiply(from, {tile.size, last_rank + 1 - first_rank, columns}, shared.feed, sums);
    publish(sums, shared);
    const int owned = (tile.size - part + split - 1) >> split_log;
    if (split > 1 && device::thread() == 0)
      shared.mbarrier.arrive_expect_tx(owned * split * kRanks * 4);
    device::barrier();

    // Epilogue: stores the owned rows, each the sum of `count` floats that lie `step` apart.
    const auto finish = [&](const auto& rows, auto count, auto step) {
#pragma unroll 4
      for (int first = 0; first < kRows; first += kRowStep) {
        const int i = first + own_row;
        if (i >= owned) break;
        const float sum = tree_sum<count(), step()>(&rows[i][own_rank]);
        store((i << split_log) + part, sum * args.scale);
      }
    };
    if (split == 1) return finish(shared.by_turn[0], Int<kTurns>{}, Int<kRows * kPitch>{});
    send(tile.size, part, shared);
    if (own_row >= owned) return;
    shared.mbarrier.wait(0);
    const auto gather = [&](auto blocks) {
      finish(shared.by_block, blocks, Int<kRows / blocks() * kRanks>{});
    };
    static_assert(kMaxCluster == 8);
    split == 2 ? gather(Int<2>{}) : split == 4 ? gather(Int<4>{}) : gather(Int<8>{});
  }
};

// Clusters of four or more leave gaps: on an H200, a load of 0.81 runs at once and 0.97 does not.
constexpr double kOneClusteredWave = 0.85;

// What the plans for one call have in common.
struct Job {
  const ShrinkArgs& args;
  const SortedTiles& sorted;
  Pairing pairing;
  Context& context;
  Pieces ranks;
};

// A launch with one feed. Its load is its blocks over those that the GPU holds.
template <class Feed>
class Plan {
 public:
  // Splits the hidden dimension as far as the load stays within one wave, and within `max_load`.
  // Under batch invariance the load does not count.
  explicit Plan(const Job& job, double max_load = INFINITY)
      : job_(job),
        rank_blocks_(ceil_div(job.ranks.total(), Feed::kRanks)),
        units_(ceil_div(job.args.slices[0].width, kUnit)) {
    const ShrinkArgs& args = job.args;
    const device::Traits& gpu = device::traits(job.context);
    const int resident = min<int>(Feed::kResidentBlocks, gpu.shared_bytes / kSharedBytes);
    if (resident == 0) return;
    load_ = double(likely_tiles(args.rows, Feed::kRows) * rank_blocks_) /
            (resident * sm_count(job.context));
    const auto has_room = [&] {
      return 2 * load() <= min(max_load, split_log_ ? kOneClusteredWave : one_wave(args.rows));
    };
    while (gpu.has_clusters() && 2 << split_log_ <= kMaxCluster &&
           (job.context.batch_invariant || has_room()) &&
           units_ >> split_log_ > Feed::kUnsplitUnits) {
      ++split_log_;
    }
  }

  // Infinite if a block needs more shared memory than the GPU has.
  double unsplit_load() const { return load_; }

  // The share of the GPU that is busy, over all waves.
  double efficiency() const {
    return std::isinf(load_) ? 0 : load() / std::ceil(load() / one_wave(job_.args.rows));
  }

  void launch() const {
    const int block_columns = int(round_up(ceil_div(units_, 1 << split_log_), 2)) * kUnit;
    with_half_type(job_.args.type, [&](auto element) {
      using Chosen = TileShrink<decltype(element), Feed>;
      const typename Chosen::Rows tiler(job_.args.rows, job_.sorted);
      device::launch(Chosen{{},
                            job_.args,
                            job_.pairing,
                            tiler,
                            job_.ranks,
                            Divisor(rank_blocks_),
                            split_log_,
                            block_columns},
                     {tiler.slots() * rank_blocks_ << split_log_, Chosen::kThreads, kSharedBytes,
                      1 << split_log_},
                     job_.context);
    });
  }

 private:
  static constexpr size_t kSharedBytes = sizeof(typename TileShrink<Bf16, Feed>::Shared);

  double load() const { return load_ * (1 << split_log_); }

  const Job& job_;
  int64_t rank_blocks_, units_;
  double load_ = INFINITY;
  int split_log_ = 0;
};

struct Rank16 {
  static constexpr int kRanks = 16, kBands = 1, kTurns = 4, kStages = 4, kResidentBlocks = 4;
};
struct Rank32 {
  static constexpr int kRanks = 32, kBands = 2, kTurns = 4, kStages = 5, kResidentBlocks = 2;
};
struct OnePerSm {
  static constexpr int kRanks = 64, kBands = 1, kTurns = 8, kStages = 4, kResidentBlocks = 1;
};
struct TwoPerSm {
  static constexpr int kRanks = 64, kBands = 1, kTurns = 4, kStages = 4, kResidentBlocks = 2;
};
struct ThreePerSm {
  static constexpr int kRanks = 64, kBands = 2, kTurns = 2, kStages = 5, kResidentBlocks = 3;
};
struct ShiftedRank16 {
  static constexpr int kRanks = 16, kBands = 1, kTurns = 4, kStages = 4, kResidentBlocks = 3;
};
struct ShiftedRank32 {
  static constexpr int kRanks = 32, kBands = 2, kTurns = 4, kStages = 4, kResidentBlocks = 2;
};
struct ShiftedRank64 {
  static constexpr int kRanks = 64, kBands = 1, kTurns = 4, kStages = 3, kResidentBlocks = 2;
};

// On an H200 the portable kernel takes 1.2 to 3.2 us up to here, and a tile 2.0 to 3.5.
constexpr int kUntiledOutputsPerSm = 8;

}  // namespace

bool suits_tiles(const ShrinkArgs& args, const Context& context) {
  const Pieces ranks(args, [](const LoraSlice& slice) { return slice.rank; });
  const bool large = args.rows.tokens * ranks.total() > kUntiledOutputsPerSm * sm_count(context);
  return (large || context.batch_invariant) && args.type != Float::f32 && short_strides(args);
}

// Small tiles have the lowest latency, as long as clusters can split them within one wave. Larger
// ones read the operands less often. The loads at which they take over are measured on an H200.
//
// The turns and the split fix the order of the sums, so batch invariance keeps to feeds of four
// turns.
void launch_tiles(const ShrinkArgs& args, const SortedTiles& sorted, Pairing pairing,
                  Context& context) {
  const Job job{
      args, sorted, pairing, context, {args, [](const LoraSlice& slice) { return slice.rank; }}};
  const int64_t ranks = job.ranks.total();
  const bool pinned = context.batch_invariant;
  if (!wide_operands(args)) {
    if (ranks <= 16) return Plan<ShiftedFeed<ShiftedRank16>>(job).launch();
    const Plan<ShiftedFeed<ShiftedRank32>> narrow(job);
    const Plan<ShiftedFeed<ShiftedRank64>> wide(job);
    const bool light = ranks <= 32 || narrow.unsplit_load() <= 0.28;
    return light || std::isinf(wide.unsplit_load()) ? narrow.launch() : wide.launch();
  }
  const Plan<DirectFeed> direct(job);
  if (!pinned && direct.unsplit_load() <= (ranks <= 16 ? 0.55 : 0.21)) return direct.launch();
  // More than two of these blocks on an SM do not repay a split.
  if (ranks <= 16) return Plan<StagedFeed<Rank16>>(job, 0.45).launch();
  const Plan<StagedFeed<Rank32>> narrow(job);
  if (pinned || ranks <= 32 || narrow.unsplit_load() <= 0.28) return narrow.launch();
  const Plan<StagedFeed<OnePerSm>> one(job);
  if (2 * one.unsplit_load() <= one_wave(args.rows)) return one.launch();
  const Plan<StagedFeed<TwoPerSm>> two(job);
  const Plan<StagedFeed<ThreePerSm>> three(job);
  two.efficiency() >= three.efficiency() ? two.launch() : three.launch();
}

bool launch_tuned(const ShrinkArgs& args, Context& context) { return try_tiles(args, context); }

}  // namespace llm_kernels
