#include "fragments.h"

namespace llm_kernels {
namespace {

// A block multiplies a tile of kRows rows with one adapter by kRanks rows of its weights, the
// slices' ranks counting as one axis. Its waves split the hidden dimension, so no two of them want
// the same operand, and all go straight from global memory into fragments, kChunks chunks at a
// time. The waves' sums meet in shared memory and are added in a fixed order.
template <class T, class Config>
struct MfmaShrink : Kernel {
  static constexpr int kThreads = kTileThreads;
  static constexpr int kRows = Config::kRows, kRanks = Config::kRanks, kChunks = Config::kChunks;
  static constexpr int kRowTiles = kRows / 16, kRankTiles = kRanks / 16;
  using Rows = Tiler<kRows, kThreads>;
  using Sums = float[kRowTiles][kRankTiles][4];
  struct Shared {
    typename Rows::Shared rows;
    alignas(16) float sums[kTileWaves][kRows][kRanks + 4];  // padded to spread rows over the banks
  };

  ShrinkArgs args;
  Rows tiler;
  Pieces ranks;
  Divisor rank_blocks;

  DEVICE void multiply(const Tile& tile, int first_rank, Sums& sums) const {
    const T* rows[kRowTiles + kRankTiles];  // the tokens', then the weights'
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      rows[m] = row_of<T>(args.slices[0].full, fragment_token(tile, m));
    }
#pragma unroll
    for (int n = 0; n < kRankTiles; ++n) {
      const int rank = min(first_rank + 16 * n + fragment_row(), int(ranks.total()) - 1);
      const auto piece = ranks.find(args, rank);
      rows[kRowTiles + n] = weight_row<T>(piece.slice, tile.adapter, piece.index);
    }

    const int64_t width = args.slices[0].width;
    constexpr int kStep = kChunks * kChunk;
#pragma unroll 1
    for (int64_t first = warp() * kStep; first < width; first += kTileWaves * kStep) {
      Pack<T, 8> packs[kChunks][kRowTiles + kRankTiles];
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        const int64_t column = first + c * kChunk + 8 * fragment_part();
#pragma unroll
        for (int i = 0; i < kRowTiles + kRankTiles; ++i) {
          packs[c][i] = Pack<T, 8>::load_or_zeros(rows[i] + column, column < width);
        }
      }
#pragma unroll
      for (const auto& chunk : packs) {
#pragma unroll
        for (int i = 0; i < kRowTiles * kRankTiles; ++i) {
          const int m = i / kRankTiles, n = i % kRankTiles;
          multiply_chunk(sums[m][n], chunk[kRowTiles + n], chunk[m]);
        }
      }
    }
  }

  DEVICE void operator()(Shared& shared) const {
    const auto [slot, rank_block] = rank_blocks.divide(device::block());
    const int first_rank = rank_block * kRanks;
    const Tile tile = tiler.find(tiler.prepare(slot, shared.rows), shared.rows);
    if (tile.size == 0) return;

    Sums sums = {};
    if (tile.adapter >= 0) multiply(tile, first_rank, sums);
#pragma unroll
    for (int i = 0; i < kRowTiles * kRankTiles * 4; ++i) {
      const int m = i / 4 / kRankTiles, n = i / 4 % kRankTiles;
      shared.sums[warp()][16 * m + fragment_row()][16 * n + 4 * fragment_part() + i % 4] =
          sums[m][n][i % 4];
    }
    device::barrier();

    const int own_rank = device::thread() % kRanks;
    if (first_rank + own_rank >= ranks.total()) return;
    const auto out = ranks.find(args, first_rank + own_rank);
    for (int row = device::thread() / kRanks; row < tile.size; row += kThreads / kRanks) {
      float sum = 0;
#pragma unroll
      for (const auto& wave : shared.sums) sum += wave[row][own_rank];
      char* to = low_rank_at(out.slice, args.low_rank_type, tile.row(row), out.index);
      store_low_rank<T>(to, args.low_rank_type, tile.adapter < 0 ? 0 : sum * args.scale);
    }
  }
};

struct SmallTiles {
  static constexpr int kRows = 16, kRanks = 16, kChunks = 4;
};
struct LargeTiles {
  static constexpr int kRows = 32, kRanks = 64, kChunks = 2;
};

template <class Config>
void launch_shrink_tiles(const ShrinkArgs& args, const SortedTiles& sorted, const Pieces& ranks,
                         Context& context) {
  with_half_type(args.type, [&](auto element) {
    using Chosen = MfmaShrink<decltype(element), Config>;
    const Chosen kernel{{},
                        args,
                        typename Chosen::Rows(args.rows, sorted),
                        ranks,
                        Divisor(ceil_div(ranks.total(), Config::kRanks))};
    device::launch(kernel, kernel.tiler.slots() * kernel.rank_blocks.value(), kTileThreads,
                   context);
  });
}

}  // namespace

bool suits_tiles(const ShrinkArgs& args, const Context& context) {
  return suits_mfma(args, context);
}

void launch_tiles(const ShrinkArgs& args, const SortedTiles& sorted, Pairing, Context& context) {
  const Pieces ranks(args, [](const LoraSlice& slice) { return slice.rank; });
  // Large tiles read less, once there are enough of them for every compute unit.
  const int64_t large_tiles =
      ceil_div(args.rows.tokens, LargeTiles::kRows) * ceil_div(ranks.total(), LargeTiles::kRanks);
  if (ranks.total() > 32 && large_tiles >= sm_count(context) && !context.batch_invariant) {
    launch_shrink_tiles<LargeTiles>(args, sorted, ranks, context);
  } else {
    launch_shrink_tiles<SmallTiles>(args, sorted, ranks, context);
  }
}

bool launch_tuned(const ShrinkArgs& args, Context& context) { return try_tiles(args, context); }

}  // namespace llm_kernels
