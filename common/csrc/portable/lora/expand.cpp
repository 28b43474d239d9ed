#include "portable/lora/tiles.h"
#include "portable/lora_range.h"

namespace llm_kernels {
namespace {

constexpr int kExpandColumns = 2 * kTileRows;  // of a warp

// A warp updates its columns in a tile of kRows rows with one adapter, in one pass: the sums start
// from the old output. Two tiles of weights take the columns in turns, so that a lane's results in
// a row are adjacent, and make 16-byte accesses.
template <class T>
struct MatrixExpand : LoraTileKernel {
  using Held = HeldTile<T>;
  using Loaded = LoadedTile<T>;
  static constexpr int kRows = 32, kRowTiles = kRows / kTileRows;
  static constexpr int kAdjacent = TileSums::kRowCount,
                       kPacks = 2 * kAdjacent / 8;  // of a lane in a row
  using Rows = Tiler<kRows, kThreads>;
  using Shared = typename Rows::Shared;

  ExpandArgs args;
  Rows tiler;
  Pieces pieces;
  Divisor piece_count;

  DEVICE Pack<T, 8> load_low_rank(const LoraSlice& slice, int32_t token, int rank,
                                  float scale) const {
    const bool present = rank < slice.rank;
    if (args.low_rank_type != Float::f32) {
      return Pack<T, 8>::load_or_zeros(row_of<T>(slice.low_rank, token) + rank, present);
    }
    const auto f =
        Pack<float, 8>::load_or_zeros(row_of<float>(slice.low_rank, token) + rank, present);
    return Pack<T, 8>::of([&](int i) { return f[i] * scale; });
  }

  DEVICE float row_scale(const LoraSlice& slice, int32_t token) const {
    if (!std::is_same_v<T, F16> || args.low_rank_type != Float::f32) return 1;
    float top = 0;
    for (int rank = 0; rank < slice.rank; rank += 8) {
      top = top_magnitude(Pack<float, 8>::load(row_of<float>(slice.low_rank, token) + rank), top);
    }
    return range_scale(top);
  }

  // The sum of a lane's `row`-th row that is `column` past its first.
  static DEVICE float& sum_at(TileSums (&sums)[2], int row, int column) {
    return sums[column / kAdjacent].values[TileSums::index(row, column % kAdjacent)];
  }

  DEVICE void operator()(Shared& shared) const {
    const auto in_grid = piece_count.divide(device::block());
    const auto piece = pieces.find(args, in_grid.rest);
    const LoraSlice& slice = piece.slice;
    const Tile tile = tiler.find(tiler.prepare(in_grid.whole, shared), shared);
    const int64_t first_column = (int64_t{piece.index} * kWarps + uniform_warp()) * kExpandColumns;
    if (tile.size == 0 || tile.adapter < 0 || first_column >= slice.width) return;

    // A lane has the same rows of the low-rank operand and of the sums.
    constexpr int kOwnRows = kRowTiles * Held::kLaneRows;
    const auto place_of = [](int n) {
      return n / Held::kLaneRows * kTileRows + Held::place(n % Held::kLaneRows).row;
    };
    const int64_t out_column = first_column + 2 * TileSums::place(0).loaded_row;
    const auto owns = [&](int n, int pack) {
      return place_of(n) < tile.size && out_column + 8 * pack < slice.width;
    };

    int32_t tokens[kOwnRows];
    float scales[kOwnRows];
    TileSums sums[kRowTiles][2];
#pragma unroll
    for (int n = 0; n < kOwnRows; ++n) {
      tokens[n] = token_at(tile, place_of(n));
      scales[n] = row_scale(slice, tokens[n]);
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        const T* from = row_of<T>(slice.full, tokens[n]) + out_column + 8 * pack;
        const auto old = Pack<T, 8>::load_or_zeros(from, args.accumulate && owns(n, pack));
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          sum_at(sums[n / Held::kLaneRows], n % Held::kLaneRows, 8 * pack + i) = old[i] * scales[n];
        }
      }
    }

#pragma unroll 1
    for (int first = 0; first < slice.rank; first += kTileDepth) {
      Loaded weights[2];
#pragma unroll
      for (int n = 0; n < 2 * Loaded::kPieces; ++n) {
        const int half = n / Loaded::kPieces, i = n % Loaded::kPieces;
        const int row = Loaded::place(i).row, rank = first + Loaded::place(i).depth;
        const int64_t column =
            first_column + (row / kAdjacent * 2 + half) * kAdjacent + row % kAdjacent;
        weights[half].pieces[i] =
            Loaded::Piece::load_or_zeros(weight_row<T>(slice, tile.adapter, column) + rank,
                                         rank < slice.rank && column < slice.width);
      }
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        if (m * kTileRows >= tile.size) continue;
        Held low_rank;
#pragma unroll
        for (int i = 0; i < Held::kPieces; ++i) {
          const int n = m * Held::kLaneRows + i % Held::kLaneRows;
          low_rank.pieces[i] =
              load_low_rank(slice, tokens[n], first + Held::place(i).depth, scales[n]);
        }
        sums[m][0].add_product(low_rank, weights[0]), sums[m][1].add_product(low_rank, weights[1]);
      }
    }

#pragma unroll
    for (int both = 0; both < kOwnRows * kPacks; ++both) {
      const int n = both / kPacks, pack = both % kPacks;
      const auto result = Pack<T, 8>::of([&](int i) INLINED {
        return sum_at(sums[n / Held::kLaneRows], n % Held::kLaneRows, 8 * pack + i) *
               inverse_scale(scales[n]);
      });
      if (owns(n, pack)) result.store(row_of<T>(slice.full, tokens[n]) + out_column + 8 * pack);
    }
  }
};

}  // namespace

bool suits_tiles(const ExpandArgs& args, const Context& context) {
  return suits_matrix_unit(args, context) && all_slices(args, [&](const LoraSlice& slice) {
           return wide_rows(args.type, slice.full, slice.width);
         });
}

void launch_tiles(const ExpandArgs& args, const SortedTiles& sorted, Pairing, Context& context) {
  with_half_type(args.type, [&](auto element) {
    using Chosen = MatrixExpand<decltype(element)>;
    const typename Chosen::Rows tiler(args.rows, sorted);
    const int columns = Chosen::kThreads / device::traits(context).warp * kExpandColumns;
    const Pieces pieces(args,
                        [&](const LoraSlice& slice) { return ceil_div(slice.width, columns); });
    device::launch(Chosen{{}, args, tiler, pieces, Divisor(pieces.total())},
                   tiler.slots() * pieces.total(), Chosen::kThreads, context);
  });
}

bool launch_tuned(const ExpandArgs& args, Context& context) { return try_tiles(args, context); }
bool launch_tuned(const AddLoraArgs& args, Context& context) { return try_tiles(args, context); }

}  // namespace llm_kernels
