#include "fragments.h"
#include "portable/lora_range.h"

namespace llm_kernels {
namespace {

// A wave updates 32 columns in a tile of kRows rows with one adapter, in one pass: the sums start
// from the old output. Two fragments of weights take the columns in turns of four, which makes a
// lane's eight results in a row one 16-byte access.
template <class T>
struct MfmaExpand : Kernel {
  static constexpr int kThreads = kTileThreads;
  static constexpr int kRows = 32, kRowTiles = kRows / 16, kColumns = 32 * kTileWaves;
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
    for (int rank = 8 * fragment_part(); rank < slice.rank; rank += kChunk) {
      top = top_magnitude(Pack<float, 8>::load(row_of<float>(slice.low_rank, token) + rank), top);
    }
    top = device::fmax(top, shuffle_xor(top, 16));
    return range_scale(device::fmax(top, shuffle_xor(top, 32)));
  }

  DEVICE void operator()(Shared& shared) const {
    const auto [slot, number] = piece_count.divide(device::block());
    const auto piece = pieces.find(args, number);
    const LoraSlice& slice = piece.slice;
    const Tile tile = tiler.find(tiler.prepare(slot, shared), shared);
    const int64_t first_column = int64_t{piece.index} * kColumns + 32 * warp();
    if (tile.size == 0 || tile.adapter < 0 || first_column >= slice.width) return;

    const int64_t out_column = first_column + 8 * fragment_part();
    const int64_t weight_column = first_column + 8 * (fragment_row() / 4) + fragment_row() % 4;
    const auto owns = [&](int m) {
      return 16 * m + fragment_row() < tile.size && out_column < slice.width;
    };

    int32_t tokens[kRowTiles];
    float sums[kRowTiles][2][4], scales[kRowTiles];
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      tokens[m] = fragment_token(tile, m);
      const auto old = Pack<T, 8>::load_or_zeros(row_of<T>(slice.full, tokens[m]) + out_column,
                                                 args.accumulate && owns(m));
      scales[m] = row_scale(slice, tokens[m]);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[m][i / 4][i % 4] = old[i] * scales[m];
    }

    for (int first = 0; first < slice.rank; first += kChunk) {
      const int rank = first + 8 * fragment_part();
      Pack<T, 8> weights[2];
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        weights[n] = Pack<T, 8>::load_or_zeros(
            weight_row<T>(slice, tile.adapter, weight_column + 4 * n) + rank,
            rank < slice.rank && weight_column < slice.width);
      }
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        if (16 * m >= tile.size) break;
        const Pack<T, 8> low_rank = load_low_rank(slice, tokens[m], rank, scales[m]);
#pragma unroll
        for (int n = 0; n < 2; ++n) multiply_chunk(sums[m][n], weights[n], low_rank);
      }
    }

#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = sums[m][i / 4][i % 4] * inverse_scale(scales[m]);
      if (owns(m)) Pack<T, 8>::round(values).store(row_of<T>(slice.full, tokens[m]) + out_column);
    }
  }
};

}  // namespace

bool suits_tiles(const ExpandArgs& args, const Context& context) {
  return suits_mfma(args, context) && all_slices(args, [&](const LoraSlice& slice) {
           return wide_rows(args.type, slice.full, slice.width);
         });
}

void launch_tiles(const ExpandArgs& args, const SortedTiles& sorted, Pairing, Context& context) {
  with_half_type(args.type, [&](auto element) {
    using Chosen = MfmaExpand<decltype(element)>;
    const typename Chosen::Rows tiler(args.rows, sorted);
    const Pieces pieces(
        args, [](const LoraSlice& slice) { return ceil_div(slice.width, Chosen::kColumns); });
    device::launch(Chosen{{}, args, tiler, pieces, Divisor(pieces.total())},
                   tiler.slots() * pieces.total(), kTileThreads, context);
  });
}

bool launch_tuned(const ExpandArgs& args, Context& context) { return try_tiles(args, context); }
bool launch_tuned(const AddLoraArgs& args, Context& context) { return try_tiles(args, context); }

}  // namespace llm_kernels
