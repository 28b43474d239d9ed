#include "portable/lora_rows.h"
#include "portable/lora_slices.h"
#include "tensor_core.h"

namespace llm_kernels {
namespace {

constexpr int kTileThreads = 256;
constexpr int kWarpColumns = 32, kBlockColumns = kTileThreads / device::kWarp * kWarpColumns;
constexpr int kChunk = 32;  // ranks that a 16-byte load by each lane covers

// Eight elements rounded to T, of which the first `count` exist.
template <class T, bool kAligned, class From>
DEVICE Pack<T, 8> load_eight(const From* from, int count) {
  if constexpr (kAligned && std::is_same_v<From, T>) {
    return Pack<T, 8>::load_or_zeros(from, count > 0);
  } else {
    constexpr int N = kAligned ? 8 : 1;
    float values[8];
#pragma unroll
    for (int first = 0; first < 8; first += N) {
      const auto pack = Pack<From, N>::load_or_zeros(from + first, first < count);
#pragma unroll
      for (int i = 0; i < N; ++i) values[first + i] = pack[i];
    }
    return Pack<T, 8>::round(values);
  }
}

// A block updates kBlockColumns columns in a tile of kRows rows with one adapter, in one pass: the
// sums start from the old output. Ranks and columns are dealt to the fragments in a permuted order,
// such that a lane's weights and its outputs are each 16 adjacent bytes, and move straight between
// global memory and registers. Only the low-rank rows, which all warps need, pass through shared
// memory. kChunks chunks of weights are in flight at a time.
template <class T, int kRows, int kChunks, bool kAligned>
struct TileExpand : Kernel {
  static constexpr int kThreads = kTileThreads;
  static constexpr int kResidentBlocks = kRows * kChunks >= 64 ? 2 : 3;
  static constexpr int kRowTiles = kRows / 16;

  struct alignas(16) Fragment {
    uint32_t words[4];
  };
  using Staged = Fragment[kRowTiles][2][device::kWarp];  // one chunk of the low-rank rows
  using Weights = Pack<T, 8>[kChunks][4];
  using Rows = Tiler<kRows, kThreads>;
  struct alignas(16) Shared {  // the staged chunks follow
    typename Rows::Shared rows;
  };

  ExpandArgs args;
  Pairing pairing;
  Rows tiler;
  Pieces pieces;
  Divisor piece_count;

  // Column c of fragment n is the warp's column 8 * (c / 2) + 2 * n + c % 2.
  DEVICE void load_weights(const LoraSlice& slice, int adapter, int64_t warp_column, int chunk,
                           Weights& weights) const {
    const int64_t column = warp_column + fragment_row() / 2 * 8 + fragment_row() % 2;
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) {
      const int n = i / kChunks, c = i % kChunks, rank = (chunk + c) * kChunk + fragment_part() * 8;
      weights[c][n] = load_eight<T, kAligned>(weight_row<T>(slice, adapter, column + 2 * n) + rank,
                                              column < slice.width ? slice.rank - rank : 0);
    }
  }

  template <class LowRank>
  DEVICE void stage(const LoraSlice& slice, const Tile& tile, int chunks, Staged* staged) const {
    for (int job = warp(); job < chunks * kRowTiles; job += kThreads / device::kWarp) {
      const int chunk = job / kRowTiles, m = job % kRowTiles;
      const int rank = chunk * kChunk + fragment_part() * 8;
      Pack<T, 8> rows[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = tile.row(least(m * 16 + half * 8 + fragment_row(), tile.size - 1));
        rows[half] =
            load_eight<T, kAligned>(row_of<LowRank>(slice.low_rank, row) + rank, slice.rank - rank);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        staged[chunk][m][i][lane()] = {rows[0].words[2 * i], rows[1].words[2 * i],
                                       rows[0].words[2 * i + 1], rows[1].words[2 * i + 1]};
      }
    }
  }

  DEVICE void operator()(Shared& shared) const {
    const auto [slot, number] = piece_count.divide(device::block());
    const auto piece = pieces.find(args, number);
    const LoraSlice& slice = piece.slice;
    const int64_t warp_column = int64_t{piece.index} * kBlockColumns + warp() * kWarpColumns;
    const int64_t column = warp_column + fragment_part() * 8;
    const int chunks = (slice.rank + kChunk - 1) / kChunk;
    Staged* staged = reinterpret_cast<Staged*>(&shared + 1);
    tiler.prepare(shared.rows);
    pairing.expand_awaits_inputs();

    const Tile tile = tiler.find(slot, shared.rows);
    if (tile.size == 0 || tile.adapter < 0) return pairing.expand_awaits_low_rank();
    const auto owns = [&](int i) {
      return 8 * i + fragment_row() < tile.size && column < slice.width;
    };
    const auto output = [&](int i) {
      return row_of<T>(slice.full, tile.row(least(8 * i + fragment_row(), tile.size - 1))) + column;
    };

    Weights weights;
    load_weights(slice, tile.adapter, warp_column, 0, weights);
    Pack<T, 8> old[2 * kRowTiles];
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      old[i] = Pack<T, 8>::load_or_zeros(output(i), args.accumulate && owns(i));
    }
    pairing.expand_awaits_low_rank();
    args.low_rank_type == Float::f32 ? stage<float>(slice, tile, chunks, staged)
                                     : stage<T>(slice, tile, chunks, staged);
    device::barrier();

    float sums[kRowTiles][4][4];
    const auto sum = [&](int i, int j) -> float& { return sums[i / 2][j / 2][i % 2 * 2 + j % 2]; };
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles * 8; ++i) sum(i / 8, i % 8) = old[i / 8][i % 8];

    for (int first = 0;;) {
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        if (c > 0 && first + c >= chunks) break;
#pragma unroll
        for (int i = 0; i < 2 * kRowTiles; ++i) {
          const int m = i % kRowTiles, half = i / kRowTiles;
          const Fragment left = staged[first + c][m][half][lane()];
#pragma unroll
          for (int n = 0; n < 4; ++n) {
            multiply_add<T>(sums[m][n], left.words, weights[c][n].words[2 * half],
                            weights[c][n].words[2 * half + 1]);
          }
        }
      }
      if ((first += kChunks) >= chunks) break;
      load_weights(slice, tile.adapter, warp_column, first, weights);
    }

#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      float values[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) values[j] = sum(i, j);
      if (owns(i)) Pack<T, 8>::round(values).store(output(i));
    }
  }
};

template <int kRows, int kChunks, bool kAligned = true>
void launch_tiles(const ExpandArgs& args, Pairing pairing, Context& context) {
  with_half_type(args.type, [&](auto element) {
    using Chosen = TileExpand<decltype(element), kRows, kChunks, kAligned>;
    const typename Chosen::Rows tiler(args.rows);
    const Pieces pieces(
        args, [](const LoraSlice& slice) { return ceil_div(slice.width, kBlockColumns); });
    const size_t bytes = sizeof(typename Chosen::Shared) +
                         ceil_div(top_rank(args), kChunk) * sizeof(typename Chosen::Staged);
    device::launch(Chosen{{}, args, pairing, tiler, pieces, Divisor(pieces.total())},
                   {tiler.slots() * pieces.total(), kTileThreads, bytes}, context);
  });
}

}  // namespace

void launch_best(const ExpandArgs& args, Pairing pairing, Context& context) {
  const int64_t tokens = args.rows.tokens;
  const bool wide_output = all_slices(
      args, [&](const LoraSlice& slice) { return wide_rows(args.type, slice.full, slice.width); });
  int tile = tokens <= 8 ? 0 : tokens <= 128 ? 16 : tokens <= 1024 ? 32 : 64;
  if (args.type == Float::f32 || !wide_output || !Tiler<16, 256>::serves(args.rows)) tile = 0;
  tile = TUNE(etile, tile);
  const bool low = top_rank(args) <= kChunk;
  if (tile == 0) return launch_portable(args, pairing, context);
  if (!wide_operands(args)) return launch_tiles<32, 1, false>(args, pairing, context);
  if (tile == 16)
    return low ? launch_tiles<16, 1>(args, pairing, context)
               : launch_tiles<16, 2>(args, pairing, context);
  if (tile == 32)
    return low ? launch_tiles<32, 1>(args, pairing, context)
               : launch_tiles<32, 2>(args, pairing, context);
  return low ? launch_tiles<64, 1>(args, pairing, context)
             : launch_tiles<64, 2>(args, pairing, context);
}

}  // namespace llm_kernels
