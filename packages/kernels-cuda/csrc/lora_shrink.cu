#include "cluster.h"
#include "portable/lora_tiles.h"
#include "tensor_core.h"

namespace llm_kernels {
namespace {

constexpr int kUnit = 32;  // columns that a 16-byte load by each lane covers

// Blocks over the blocks that the GPU holds. Above 1, since likely_tiles() overcounts even
// segments.
constexpr double kOneWave = 1.1;

// The same for clusters of four or more, which leave gaps: on an H200, 0.81 runs at once and 0.97
// does not.
constexpr double kOneClusteredWave = 0.85;

// On an H200 the portable kernel takes 1.2 to 3.2 us up to here, and a tile 2.0 to 3.5.
constexpr int kUntiledOutputsPerCore = 8;

// A block multiplies a tile of kRows rows with one adapter by kRanks rows of its weights, the
// slices' ranks counting as one axis. The rows form kBands bands, in each of which kWarps warps
// take turns along the hidden dimension, kDepth units at a time. Both operands go straight from
// global memory into fragments, which permutes a unit's columns alike in both; so the loop has no
// barrier.
//
// To fill the GPU from few tiles, a cluster of blocks splits the hidden dimension further. Row r
// belongs to block r % split, which gets the others' sums and adds them in a fixed order.
template <class T, int kRows, int kRanks, int kDepth, int kWarps, int kResident, int kBands>
struct TileShrink : Kernel {
  static constexpr int kThreads = kBands * kWarps * device::kWarp;
  static constexpr int kResidentBlocks = kResident;
  static constexpr int kBandRows = kRows / kBands, kRowTiles = kBandRows / 16,
                       kRankTiles = kRanks / 8;
  static constexpr int kPitch = kRanks | 8;           // spreads a fragment over the banks
  static constexpr int kRowStep = kThreads / kRanks;  // between the rows that a thread adds up

  using Rows = Tiler<kRows, kThreads>;
  using Sums = float[kRowTiles][kRankTiles][4];
  struct Shared {
    alignas(8) float by_warp[kWarps][kRows][kPitch];
    float by_block[kRows][kRanks];  // row (block * kRows + r) / split holds that block's row r
    Mailbox mailbox;
    typename Rows::Shared rows;
  };

  struct Sources {
    const T *rows[2 * kRowTiles], *weights[kRankTiles];
  };

  ShrinkArgs args;
  Pairing pairing;
  Rows tiler;
  Pieces ranks;
  Divisor rank_blocks;
  int split_log;
  int block_units;

  template <int kUnits, class Load>
  static DEVICE void multiply(const Sources& from, int units, Sums& sums, Load load) {
    Pack<T, 8> x[kUnits][2 * kRowTiles], w[kUnits][kRankTiles];
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      const int column = (u < units ? u : 0) * kUnit;
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) x[u][i] = load(from.rows[i] + column, false);
#pragma unroll
      for (int n = 0; n < kRankTiles; ++n) w[u][n] = load(from.weights[n] + column, kBands > 1);
    }
    device::keep_load_order();
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      if (u >= units) break;
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) {
        const int m = i % kRowTiles, word = i / kRowTiles * 2;
        const uint32_t *top = x[u][2 * m].words + word, *bottom = x[u][2 * m + 1].words + word;
#pragma unroll
        for (int n = 0; n < kRankTiles; ++n) {
          multiply_add<T>(sums[m][n], {top[0], bottom[0], top[1], bottom[1]}, w[u][n].words[word],
                          w[u][n].words[word + 1]);
        }
      }
    }
  }

  static DEVICE void advance(Sources& from, int units) {
#pragma unroll
    for (const T*& row : from.rows) row += units * kUnit;
#pragma unroll
    for (const T*& row : from.weights) row += units * kUnit;
  }

  // `from` starts at the unit `unit`. The first warp also takes a last, partial unit.
  DEVICE void multiply_all(Sources from, int unit, int end, bool first_warp, Sums& sums) const {
    const auto load = [](const T* at, bool again) {
      return again ? Pack<T, 8>::load(at) : load_once(at);
    };
#pragma unroll 1
    for (; unit + kDepth <= end; unit += kWarps * kDepth, advance(from, kWarps * kDepth)) {
      multiply<kDepth>(from, kDepth, sums, load);
    }
    if (kDepth > 1 && unit < end) multiply<most(kDepth - 1, 1)>(from, end - unit, sums, load);
    const int width = int(args.slices[0].width);
    if (width % kUnit == 0 || !first_warp) return;
    advance(from, width / kUnit - unit);
    const bool present = fragment_part() * 8 < width % kUnit;
    multiply<1>(from, 1, sums,
                [&](const T* at, bool) { return Pack<T, 8>::load_or_zeros(at, present); });
  }

  DEVICE void operator()(Shared& shared) const {
    const int split = 1 << split_log, part = device::block() & (split - 1);
    const auto [slot, rank_block] = rank_blocks.divide(device::block() >> split_log);
    const int first_rank = rank_block * kRanks, last_rank = int(ranks.total()) - 1;
    const int turn = warp() / kBands, first_row = warp() % kBands * kBandRows + fragment_row();
    const int unit = part * block_units + turn * kDepth;
    const int end = least((part + 1) * block_units, int(args.slices[0].width) / kUnit);
    const int column = unit * kUnit + fragment_part() * 8;

    // Rows past the tile or the last rank repeat that one, and their sums are dropped.
    Sources from;
    int64_t adapter_strides[kRankTiles];
#pragma unroll
    for (int n = 0; n < kRankTiles; ++n) {
      const auto [slice, rank] =
          ranks.find(args, least(first_rank + 8 * n + fragment_row(), last_rank));
      from.weights[n] = weight_row<T>(slice, 0, rank) + column;
      adapter_strides[n] = slice.adapter_stride;
    }
    const T* input = static_cast<const T*>(args.slices[0].full.data) + column;
    const int own_rank = device::thread() % kRanks, own_row = device::thread() / kRanks;
    const auto out = ranks.find(args, least(first_rank + own_rank, last_rank));
    char* out_column = low_rank_at(out.slice, args.low_rank_type, 0, out.index);
    const int out_stride = int(out.slice.low_rank.stride) * size_of(args.low_rank_type);
    const auto query = tiler.prepare(slot, shared.rows);
    if (split > 1) shared.mailbox.open();
    pairing.first_awaits_inputs(query.address(), input, from.weights[0],
                                from.weights[kRankTiles - 1], out_column);

    const Tile tile = tiler.find(query, shared.rows);
    if (tile.size == 0) return;
    const auto store = [&](int row, float value) {
      if (first_rank + own_rank > last_rank) return;
      store_low_rank<T>(nth_row(out_column, tile.row(row), out_stride), args.low_rank_type, value);
    };
    if (tile.adapter < 0) {
#pragma unroll 1
      for (int row = own_row; part == 0 && row < tile.size; row += kRowStep) store(row, 0);
      return;
    }

#pragma unroll
    for (int n = 0; n < kRankTiles; ++n) from.weights[n] += tile.adapter * adapter_strides[n];
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      const int row = tile.row(least(first_row + 8 * i, tile.size - 1));
      from.rows[i] = nth_row(input, row, args.slices[0].full.stride);
    }
    Sums sums = {};
    multiply_all(from, unit, end, part == 0 && turn == 0, sums);

#pragma unroll
    for (int i = 0; i < 2 * kRowTiles * kRankTiles; ++i) {
      const int eight = i / kRankTiles, n = i % kRankTiles;
      const float* pair = sums[eight / 2][n] + eight % 2 * 2;
      *reinterpret_cast<float2*>(
          &shared.by_warp[turn][first_row + 8 * eight][8 * n + 2 * fragment_part()]) = {pair[0],
                                                                                        pair[1]};
    }
    const int owned = (tile.size - part + split - 1) >> split_log;
    if (split > 1 && device::thread() == 0) shared.mailbox.expect(owned * split * kRanks * 4);
    device::barrier();

#pragma unroll 2
    for (int row = own_row; row < tile.size; row += kRowStep) {
      const float sum = tree_sum<kWarps, kRows * kPitch>(&shared.by_warp[0][row][own_rank]);
      if (split == 1) {
        store(row, sum * args.scale);
      } else {
        shared.mailbox.send(row & (split - 1),
                            &shared.by_block[(part * kRows + row) >> split_log][own_rank],
                            device::bits_of(sum));
      }
    }
    if (split == 1 || own_row >= owned) return;
    shared.mailbox.await();
#pragma unroll 1
    for (int i = own_row; i < owned; i += kRowStep) {
      float parts[kMaxCluster];
#pragma unroll
      for (int block = 0; block < kMaxCluster; ++block) {
        parts[block] =
            block < split ? shared.by_block[(block * kRows >> split_log) + i][own_rank] : 0;
      }
      store((i << split_log) + part, tree_sum<kMaxCluster>(parts) * args.scale);
    }
  }
};

// Launches these tiles unless they would make more than `waves` times the blocks that the GPU
// holds.
template <int kRows, int kRanks, int kDepth, int kWarps, int kResident, int kBands = 1>
bool try_tiles(const ShrinkArgs& args, double waves, Pairing pairing, Context& context) {
  const device::Traits& gpu = device::traits(context);
  const Pieces ranks(args, [](const LoraSlice& slice) { return slice.rank; });
  const Divisor rank_blocks(ceil_div(ranks.total(), kRanks));
  const double load =
      double(likely_tiles(args.rows, kRows) * rank_blocks.value()) / (kResident * gpu.cores);
  if (load > waves) return false;

  const int64_t units = args.slices[0].width / kUnit;
  int split_log = 0;
  while (gpu.has_clusters() && 2 << split_log <= kMaxCluster &&
         load * (2 << split_log) <= (split_log ? kOneClusteredWave : kOneWave) &&
         2 * units >> split_log > kDepth * kWarps) {
    ++split_log;
  }
  const int block_units = int(round_up(ceil_div(units, 1 << split_log), 2));
  with_half_type(args.type, [&](auto element) {
    using Chosen = TileShrink<decltype(element), kRows, kRanks, kDepth, kWarps, kResident, kBands>;
    const typename Chosen::Rows tiler(args.rows);
    device::launch(Chosen{{}, args, pairing, tiler, ranks, rank_blocks, split_log, block_units},
                   {tiler.slots() * rank_blocks.value() << split_log, Chosen::kThreads,
                    sizeof(typename Chosen::Shared), 1 << split_log},
                   context);
  });
  return true;
}

}  // namespace

// The smallest tile that fits one wave has the least latency. Past that, L2 traffic sets the time,
// and a larger tile reads the weights less often.
void launch_best(const ShrinkArgs& args, Pairing pairing, Context& context) {
  const int64_t ranks = Pieces(args, [](const LoraSlice& slice) { return slice.rank; }).total();
  const bool few =
      args.rows.tokens * ranks <= kUntiledOutputsPerCore * device::traits(context).cores;
  if (few || args.type == Float::f32 || !wide_operands(args) || !short_strides(args) ||
      !can_tile(args.rows)) {
    return launch_portable(args, pairing, context);
  }
  if (try_tiles<16, 16, 4, 8, 2>(args, kOneWave, pairing, context)) return;
  if (ranks <= 32) {
    try_tiles<32, 16, 2, 8, 2>(args, INFINITY, pairing, context);
  } else if (!try_tiles<32, 64, 2, 8, 1>(args, kOneWave, pairing, context)) {
    try_tiles<64, 64, 2, 2, 2, 2>(args, INFINITY, pairing, context);
  }
}

}  // namespace llm_kernels
