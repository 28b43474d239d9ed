#include "fragments.h"

namespace llm_kernels {
namespace {

// A block multiplies a tile of kRows rows with one adapter by kRanks rows of its weights, the
// slices' ranks counting as one axis. Its waves split the hidden dimension, so no two of them want
// the same operand, and all go straight from global memory into fragments, kChunks chunks at a
// time. The waves' sums meet in shared memory and are added in a fixed order.
template <class T, int kRows, int kRanks, int kChunks>
struct MfmaShrink : Kernel {
  static constexpr int kThreads = kTileThreads;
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
      const int rank = least(first_rank + 16 * n + fragment_row(), int(ranks.total()) - 1);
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

template <int kRows, int kRanks, int kChunks>
void launch_shrink_tiles(const ShrinkArgs& args, const Pieces& ranks, Context& context) {
  const auto run = [&](auto element) {
    using Chosen = MfmaShrink<decltype(element), kRows, kRanks, kChunks>;
    const Chosen kernel{{},
                        args,
                        typename Chosen::Rows(args.rows),
                        ranks,
                        Divisor(ceil_div(ranks.total(), kRanks))};
    device::launch(kernel, kernel.tiler.slots() * kernel.rank_blocks.value(), kTileThreads,
                   context);
  };
  args.type == Float::f16 ? run(F16{}) : run(Bf16{});
}

}  // namespace

void launch_best(const ShrinkArgs& args, Pairing pairing, Context& context) {
  if (!suits_tiles(args, context)) return launch_portable(args, pairing, context);
  const Pieces ranks(args, [](const LoraSlice& slice) { return slice.rank; });
  // Large tiles read less, once there are enough of them for every compute unit.
  const int64_t large_tiles = ceil_div(args.rows.tokens, 32) * ceil_div(ranks.total(), 64);
  if (ranks.total() > 32 && large_tiles >= device::traits(context).cores) {
    launch_shrink_tiles<32, 64, 2>(args, ranks, context);
  } else {
    launch_shrink_tiles<16, 16, 4>(args, ranks, context);
  }
}

}  // namespace llm_kernels
