#include "portable/lora/tiles.h"

namespace llm_kernels {
namespace {

// A block multiplies a tile of kRows rows with one adapter by kRanks rows of its weights, the
// slices' ranks counting as one axis. Its warps split the hidden dimension, so no two of them want
// the same operand, and all go straight from global memory into registers. The warps' sums meet in
// shared memory and are added in a fixed order.
template <class T, class Config>
struct MatrixShrink : LoraTileKernel {
  using Held = HeldTile<T>;
  using Loaded = LoadedTile<T>;
  static constexpr int kRows = Config::kRows, kRanks = Config::kRanks;
  static constexpr int kRowTiles = kRows / kTileRows, kRankTiles = kRanks / kTileRows;
  // Tiles of columns that a warp loads at once: 32 registers in all.
  static constexpr int kBatch = max(1, 8 / Held::kPieces / (kRowTiles + kRankTiles));
  using Rows = Tiler<kRows, kThreads>;
  using Sums = TileSums[kRowTiles][kRankTiles];
  struct Shared {
    typename Rows::Shared rows;
    float sums[kWarps][kTileRows][kTileRows + 1];  // padded to spread rows over the banks
  };

  ShrinkArgs args;
  Rows tiler;
  Pieces ranks;
  Divisor rank_blocks;

  DEVICE void multiply(const Tile& tile, int first_rank, Sums& sums) const {
    int32_t tokens[kRowTiles][Loaded::kPieces];
#pragma unroll
    for (int n = 0; n < kRowTiles * Loaded::kPieces; ++n) {
      const int m = n / Loaded::kPieces, i = n % Loaded::kPieces;
      tokens[m][i] = token_at(tile, m * kTileRows + Loaded::place(i).row);
    }
    const T* weights[kRankTiles][Held::kLaneRows];
#pragma unroll
    for (int n = 0; n < kRankTiles * Held::kLaneRows; ++n) {
      const int r = n / Held::kLaneRows, i = n % Held::kLaneRows;
      const int rank = first_rank + r * kTileRows + Held::place(i).row;
      const auto piece = ranks.find(args, min(rank, int(ranks.total()) - 1));
      weights[r][i] = weight_row<T>(piece.slice, tile.adapter, piece.index);
    }

    const Matrix input = args.slices[0].full;
    const int64_t width = args.slices[0].width;
    constexpr int kStep = kBatch * kTileDepth;
#pragma unroll 1
    for (int64_t first = uniform_warp() * kStep; first < width; first += kWarps * kStep) {
      Held held[kBatch][kRankTiles];
      Loaded loaded[kBatch][kRowTiles];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
#pragma unroll
        for (int n = 0; n < kRankTiles * Held::kPieces; ++n) {
          const int r = n / Held::kPieces, i = n % Held::kPieces;
          const int64_t column = first + b * kTileDepth + Held::place(i).depth;
          held[b][r].pieces[i] =
              Held::Piece::load_or_zeros(weights[r][i % Held::kLaneRows] + column, column < width);
        }
#pragma unroll
        for (int n = 0; n < kRowTiles * Loaded::kPieces; ++n) {
          const int m = n / Loaded::kPieces, i = n % Loaded::kPieces;
          const int64_t column = first + b * kTileDepth + Loaded::place(i).depth;
          loaded[b][m].pieces[i] =
              Loaded::Piece::load_or_zeros(row_of<T>(input, tokens[m][i]) + column, column < width);
        }
      }
#pragma unroll
      for (int n = 0; n < kBatch * kRowTiles * kRankTiles; ++n) {
        const int b = n / kRankTiles / kRowTiles, m = n / kRankTiles % kRowTiles,
                  r = n % kRankTiles;
        sums[m][r].add_product(held[b][r], loaded[b][m]);
      }
    }
  }

  // Adds up the warps' sums of one tile, of which a thread takes one.
  DEVICE void write(Shared& shared, const TileSums& sums, const Tile& tile, int first_row,
                    int first_rank) const {
    static_assert(kThreads == kTileRows * kTileRows);
#pragma unroll
    for (int i = 0; i < TileSums::kCount; ++i) {
      shared.sums[warp()][TileSums::place(i).loaded_row][TileSums::place(i).held_row] =
          sums.values[i];
    }
    device::barrier();
    const int row = device::thread() / kTileRows, rank = device::thread() % kTileRows;
    if (first_row + row < tile.size && first_rank + rank < ranks.total()) {
      float sum = 0;
#pragma unroll
      for (const auto& of_warp : shared.sums) sum += of_warp[row][rank];
      const auto out = ranks.find(args, first_rank + rank);
      char* to = low_rank_at(out.slice, args.low_rank_type, tile.row(first_row + row), out.index);
      store_low_rank<T>(to, args.low_rank_type, tile.adapter < 0 ? 0 : sum * args.scale);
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
    for (int n = 0; n < kRowTiles * kRankTiles; ++n) {
      const int m = n / kRankTiles, r = n % kRankTiles;
      if (n > 0) device::barrier();
      write(shared, sums[m][r], tile, m * kTileRows, first_rank + r * kTileRows);
    }
  }
};

struct SmallTiles {
  static constexpr int kRows = 16, kRanks = 16;
};
struct LargeTiles {
  static constexpr int kRows = 32, kRanks = 32;
};

template <class Config>
void launch_shrink_tiles(const ShrinkArgs& args, const SortedTiles& sorted, const Pieces& ranks,
                         Context& context) {
  with_half_type(args.type, [&](auto element) {
    using Chosen = MatrixShrink<decltype(element), Config>;
    const Chosen kernel{{},
                        args,
                        typename Chosen::Rows(args.rows, sorted),
                        ranks,
                        Divisor(ceil_div(ranks.total(), Config::kRanks))};
    device::launch(kernel, kernel.tiler.slots() * kernel.rank_blocks.value(), Chosen::kThreads,
                   context);
  });
}

}  // namespace

bool suits_tiles(const ShrinkArgs& args, const Context& context) {
  return suits_matrix_unit(args, context);
}

void launch_tiles(const ShrinkArgs& args, const SortedTiles& sorted, Pairing, Context& context) {
  const Pieces ranks(args, [](const LoraSlice& slice) { return slice.rank; });
  // Large tiles read less, once there are enough of them for every SM.
  const int64_t large_tiles =
      ceil_div(args.rows.tokens, LargeTiles::kRows) * ceil_div(ranks.total(), LargeTiles::kRanks);
  if (ranks.total() > SmallTiles::kRanks && large_tiles >= sm_count(context) &&
      !context.batch_invariant) {
    launch_shrink_tiles<LargeTiles>(args, sorted, ranks, context);
  } else {
    launch_shrink_tiles<SmallTiles>(args, sorted, ranks, context);
  }
}

bool launch_tuned(const ShrinkArgs& args, Context& context) { return try_tiles(args, context); }

}  // namespace llm_kernels
