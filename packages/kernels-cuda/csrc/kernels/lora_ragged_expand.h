// The expand for any rank, width and alignment.
#pragma once

#include "kernels/lora_granules.h"
#include "kernels/lora_staging.h"
#include "kernels/lora_strides.h"
#include "portable/lora_tuned.h"

namespace llm_kernels {

// A block updates a run of columns in a tile of rows with one adapter. A warp keeps the sums of a
// group of columns in registers, and passes over the weights once, a panel of ranks at a time. The
// weights and the old output come as granules through the warp's own shared memory. The sums leave
// through it too, so that a lane holds one column, and a store takes adjacent elements of one row.
template <class T>
struct RaggedExpand : Kernel {
  static constexpr int kWarps = 8, kThreads = kWarps * device::kWarp, kResidentBlocks = 2;
  static constexpr int kRows = 8 * kWarps, kSteps = kRows / 16, kColumns = kWarps * kGroup;
  static constexpr int kPanel = 2 * kChunk;
  static constexpr int kPanelGranules = kPanel / 8 + 1, kGroupGranules = kGroup / 8 + 1;

  using Rows = Tiler<kRows, kThreads>;
  using Sums = float[kSteps][4][4];
  struct WarpMemory {
    Pack<T, 8> old[kRows][kGroupGranules];
    union {
      Pack<T, 8> weights[kGroup][kPanelGranules];
      float sums[16][kGroup + 8];  // padded to spread a fragment over the banks
    };
  };
  struct alignas(16) Shared {  // the staged chunks follow
    WarpMemory warps[kWarps];
    float scales[kRows];
    typename Rows::Shared rows;
  };

  ExpandArgs args;
  Pairing pairing;
  Rows tiler;
  Pieces pieces;
  Divisor piece_count;
  int chunks;
  bool wide_low_rank;

  // Starts to copy `length` elements of each of `rows` rows, or as many as the granules hold.
  template <int kGranules, class RowAt>
  static DEVICE void copy_rows(Pack<T, 8> (*to)[kGranules], int rows, int length, RowAt row_at) {
#pragma unroll 3
    for (unsigned i = lane(); i < rows * kGranules; i += device::kWarp) {
      const int row = i / kGranules, granule = i % kGranules;
      copy_granule(&to[row][granule], row_at(row) + 8 * granule, length - 8 * granule);
    }
    cp_async_commit();
  }

  // A warp stages eight rows.
  template <class LowRank>
  DEVICE void stage(const LoraSlice& slice, const Tile& tile, Staged* staged, float* scales) const {
    if (warp() / 2 * 16 >= tile.size) return;
    const int row = 8 * warp() + fragment_row(), ranks = slice.rank - 8 * fragment_part();
    const LowRank* from = nth_row(static_cast<const LowRank*>(slice.low_rank.data),
                                  tile.row(min(row, tile.size - 1)), slice.low_rank.stride) +
                          8 * fragment_part();
    // Calls visit(chunk, the lane's part of it), with several chunks in flight.
    const auto each_chunk = [&](auto visit) {
      constexpr int kBatch = 4;
#pragma unroll 1
      for (int first = 0; first < chunks; first += kBatch) {
        Pack<LowRank, 8> packs[kBatch];
        const LowRank* at = from + first * kChunk;
        const int count = ranks - first * kChunk;
        if (wide_low_rank) {
#pragma unroll
          for (int b = 0; b < kBatch; ++b) {
            packs[b] = Pack<LowRank, 8>::load_or_zeros(at + b * kChunk, b * kChunk < count);
          }
        } else {
#pragma unroll
          for (int b = 0; b < kBatch; ++b) {
            packs[b] = Pack<LowRank, 8>::of([&](int i) {
              const int rank = b * kChunk + i;
              return Pack<LowRank, 1>::load_or_zeros(at + rank, rank < count)[0];
            });
          }
        }
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          if (first + b < chunks) visit(first + b, packs[b]);
        }
      }
    };
    float scale = 1;
    if constexpr (std::is_same_v<T, F16> && std::is_same_v<LowRank, float>) {
      float top = 0;
      each_chunk([&](int, const Pack<float, 8>& pack) { top = top_magnitude(pack, top); });
      scale = row_scale(top);
    }
    if (fragment_part() == 0) scales[row] = scale;
    each_chunk([&](int chunk, const Pack<LowRank, 8>& pack) {
      stage_half(staged[warp() / 2 * chunks + chunk], warp() % 2,
                 Pack<T, 8>::of([&](int i) { return pack[i] * scale; }));
    });
  }

  // Adds the products with the panel's chunk `c`. Column i of fragment n is the group's 8 * n + i.
  DEVICE void multiply(const Staged* staged, int rows, const WarpMemory& own, int c, int shift,
                       Sums& sums) const {
    Pack<T, 8> weights[4];
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      weights[n] =
          read_shifted(&own.weights[8 * n + fragment_row()][4 * c + fragment_part()], shift);
    }
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int step = i / 2, half = i % 2;
      if (16 * step >= rows) break;
      const Fragment left = staged[step * chunks][half][lane()];
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const uint32_t* right = weights[n].words + 2 * half;
        multiply_add<T>(sums[step][n], left.words, right[0], right[1]);
      }
    }
  }

  DEVICE void operator()(Shared& shared) const {
    const auto [slot, number] = piece_count.divide(device::block());
    const auto piece = pieces.find(args, number);
    const LoraSlice& slice = piece.slice;
    const int first_column = piece.index * kColumns + warp() * kGroup;
    const int columns = clamp(int(slice.width) - first_column, 0, int{kGroup});
    const T* weights = weight_row<T>(slice, 0, first_column);
    T* out = static_cast<T*>(slice.full.data) + first_column;
    Staged* staged = reinterpret_cast<Staged*>(&shared + 1);
    WarpMemory& own = shared.warps[warp()];
    const auto query = tiler.prepare(slot, shared.rows);
    pairing.second_awaits_inputs(query.address(), weights, out);

    const Tile tile = tiler.find(query, shared.rows);
    if (tile.size == 0 || tile.adapter < 0) return pairing.second_awaits_first();

    weights += tile.adapter * slice.adapter_stride;
    const auto weights_of = [&](int column) { return nth_row(weights, column, slice.row_stride); };
    const auto out_row = [&](int row) { return nth_row(out, tile.row(row), slice.full.stride); };
    // Columns past the width are not copied. What stands in for them reaches only their own sums.
    const auto copy_panel = [&](int first_rank) {
      copy_rows(own.weights, columns, slice.rank - first_rank,
                [&](int column) { return weights_of(column) + first_rank; });
    };
    copy_panel(0);
    if (args.accumulate && columns > 0) copy_rows(own.old, tile.size, columns, out_row);
    pairing.second_awaits_first();
    args.low_rank_type == Float::f32 ? stage<float>(slice, tile, staged, shared.scales)
                                     : stage<T>(slice, tile, staged, shared.scales);
    device::barrier();
    if (columns == 0) return;

    Sums sums = {};
    const int shift = shift_of(weights_of(fragment_row()));  // alike in every eighth column
#pragma unroll 1
    for (int first = 0; first < slice.rank; first += kPanel) {
      if (first > 0) copy_panel(first);
      cp_async_wait<0>();
      device::sync_warp();
#pragma unroll 1
      for (int c = 0; c < kPanel / kChunk && first + c * kChunk < slice.rank; ++c) {
        multiply(staged + first / kChunk + c, tile.size, own, c, shift, sums);
      }
      device::sync_warp();
    }

#pragma unroll
    for (int step = 0; step < kSteps; ++step) {  // the epilogue
      if (16 * step >= tile.size) break;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int half = i / 4, n = i % 4, row = 8 * half + fragment_row();
        const float back =
            std::is_same_v<T, F16> ? inverse_scale(shared.scales[16 * step + row]) : 1;
        const float* pair = sums[step][n] + 2 * half;
        *reinterpret_cast<float2*>(&own.sums[row][8 * n + 2 * fragment_part()]) = {pair[0] * back,
                                                                                   pair[1] * back};
      }
      device::sync_warp();
      store_step(own, 16 * step, tile.size, lane() < columns, out_row);
      device::sync_warp();
    }
  }

  // Reads for eight rows before it stores any, since a store would hold up the reads behind it.
  template <class RowAt>
  DEVICE void store_step(const WarpMemory& own, int first_row, int rows, bool has_column,
                         RowAt row_at) const {
#pragma unroll 1
    for (int first = first_row; first < min(first_row + 16, rows); first += 8) {
      T* to[8];
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        to[i] = row_at(first + i);
        const T* old = reinterpret_cast<const T*>(own.old[first + i]) + shift_of(to[i]) + lane();
        values[i] = own.sums[first - first_row + i][lane()];
        if (args.accumulate) values[i] += load_float(old);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (has_column && first + i < rows) store_float(to[i] + lane(), values[i]);
      }
    }
  }
};

inline void launch_ragged(const ExpandArgs& args, const SortedTiles& sorted, Pairing pairing,
                          Context& context) {
  with_half_type(args.type, [&](auto element) {
    using Chosen = RaggedExpand<decltype(element)>;
    const Pieces pieces(
        args, [](const LoraSlice& slice) { return ceil_div(slice.width, Chosen::kColumns); });
    const int chunks = int(ceil_div(top_rank(args), kChunk));
    const auto shared_bytes = [&](int rows) {
      return sizeof(typename Chosen::Shared) + rows / 16 * chunks * sizeof(Staged);
    };
    // Two blocks fit an H100's SM with up to this much.
    const size_t room = min<size_t>(device::traits(context).shared_bytes, 112 * 1024);
    const double wave = one_wave(args.rows) * Chosen::kResidentBlocks * sm_count(context);
    int rows = 16;
    while (rows < Chosen::kRows && shared_bytes(2 * rows) <= room &&
           likely_tiles(args.rows, rows) * pieces.total() > wave) {
      rows *= 2;
    }
    const bool wide_low_rank = all_slices(args, [&](const LoraSlice& slice) {
      return slice.rank % 8 == 0 && wide_rows(args.low_rank_type, slice.low_rank);
    });
    const typename Chosen::Rows tiler(args.rows, sorted, rows);
    device::launch(
        Chosen{{}, args, pairing, tiler, pieces, Divisor(pieces.total()), chunks, wide_low_rank},
        {tiler.slots() * pieces.total(), Chosen::kThreads, shared_bytes(rows)}, context);
  });
}

}  // namespace llm_kernels
