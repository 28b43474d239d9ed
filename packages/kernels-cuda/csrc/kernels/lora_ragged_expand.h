// The expand for any rank, width and alignment.
#pragma once

#include "kernels/lora_granules.h"
#include "kernels/lora_staging.h"
#include "kernels/lora_strides.h"
#include "portable/lora_tuned.h"

namespace llm_kernels {

// A block updates a run of columns in a tile of rows with one adapter. A warp keeps the weights of
// kOctets times eight columns in registers, and the block walks down the tile 16 rows a step. The
// sums pass through shared memory, where each row moves by its shift, so that a thread reads and
// writes whole granules of the output. Where rows have shifts, a block's first granule holds
// columns before its run, so it multiplies `lead` columns that the previous block has too.
template <class T, class Config>
struct RaggedExpand : Kernel {
  static constexpr int kOctets = Config::kOctets, kChunks = Config::kChunks;
  static constexpr int kResidentBlocks = Config::kResidentBlocks;
  static constexpr int kWarps = 8, kThreads = kWarps * device::kWarp, kRows = 128;
  static constexpr int kGranules = kWarps * kOctets, kColumns = 8 * kGranules;
  static constexpr int kPassRows = kThreads / kGranules, kPasses = 16 / kPassRows;
  static constexpr int kAhead = 4;  // steps of the old output in flight

  using Rows = Tiler<kRows, kThreads>;
  using Weights = Pack<T, 8>[kOctets][kChunks];
  struct alignas(16) Shared {  // the staged chunks follow
    Pack<T, 8> old[kAhead][kPasses][kThreads];
    union {
      Pack<T, 8> tails[kWarps][kOctets][8];  // the granule in which a column's weights end
      float sums[16][kColumns + 12];  // with room to shift, and to spread a fragment over the banks
    };
    float scales[kRows];
    typename Rows::Shared rows;
  };

  ExpandArgs args;
  Pairing pairing;
  Rows tiler;
  Pieces pieces;
  Divisor piece_count;
  int chunks, lead;
  bool wide_weights;

  // Loads the granules that hold the weights of `column` and of every eighth after it, which share
  // their shift. A tail, which ends within a granule, comes through shared memory.
  DEVICE void load_weights(const LoraSlice& slice, const T* row, int column, Weights& weights,
                           Shared& shared) const {
    const int shift = shift_of(row), tail = (slice.rank + shift) / 8;
#pragma unroll
    for (int n = 0; n < kOctets; ++n) {
      const bool exists = unsigned(column + 8 * n) < unsigned(slice.width);
      const T* from = nth_row(row, 8 * n, slice.row_stride);
      const int whole = exists ? tail - fragment_part() : 0;
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        weights[n][c] = Pack<T, 8>::load_or_zeros(from - shift + 8 * fragment_part() + c * kChunk,
                                                  4 * c < whole);
      }
      if (!wide_weights && exists && fragment_part() == tail % 4) {
        copy_granule(&shared.tails[warp()][n][fragment_row()], from + 8 * tail,
                     slice.rank - 8 * tail);
      }
    }
    cp_async_commit();
  }

  // Turns the granules into eight ranks a lane. The next granule is with the row's next lane.
  static DEVICE void shift_weights(int rank, int shift, Weights& weights, const Shared& shared) {
    const int tail = (rank + shift) / 8 - fragment_part();
    const int next_lane = 4 * fragment_row() + (fragment_part() + 1) % 4;
    const auto take_tail = [&](int n, int c) {
      if (4 * c == tail) weights[n][c] = shared.tails[warp()][n][fragment_row()];
    };
#pragma unroll
    for (int n = 0; n < kOctets; ++n) take_tail(n, 0);
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (c * kChunk >= rank) break;
#pragma unroll
      for (int n = 0; n < kOctets; ++n) {
        const int later = min(c + 1, kChunks - 1);
        if (later > c) take_tail(n, later);
        Pack<T, 8> pair[2] = {weights[n][c]};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint32_t wrapped = later > c ? weights[n][later].words[i] : 0;
          pair[1].words[i] =
              device::shuffle(fragment_part() == 0 ? wrapped : pair[0].words[i], next_lane);
        }
        weights[n][c] = read_shifted(pair, shift);
      }
    }
  }

  // A warp stages whole rows, a rank of each chunk a lane, which suits any alignment.
  DEVICE void stage(const LoraSlice& slice, const Tile& tile, Staged* staged, float* scales) const {
    constexpr int kBatch = Config::kBatch;
    const bool f32 = args.low_rank_type == Float::f32;
    // Where stage_half() would put the lane's rank, for the warp's row of the upper half.
    T* own = reinterpret_cast<T*>(&staged[0][lane() / 4 % 2][4 * warp() + lane() / 8]) +
             lane() / 2 % 2 * 4 + lane() % 2;
    static_assert(kWarps == 8 && kBatch % 2 == 0);
#pragma unroll 1
    for (int first = warp(); first < tile.size; first += kBatch * kWarps) {
      uint32_t loaded[kBatch][kChunks];
      const auto load = [&](auto element) {
        using LowRank = decltype(element);
        const LowRank* input = static_cast<const LowRank*>(slice.low_rank.data) + lane();
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          const int row = first + b * kWarps, ranks = row < tile.size ? slice.rank - lane() : 0;
          const LowRank* from =
              nth_row(input, tile.row(min(row, tile.size - 1)), slice.low_rank.stride);
#pragma unroll
          for (int c = 0; c < kChunks; ++c) {
            loaded[b][c] =
                Pack<LowRank, 1>::load_or_zeros(from + c * kChunk, c * kChunk < ranks).words[0];
          }
        }
      };
      f32 ? load(float{}) : load(T{});
      device::keep_load_order();
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int row = first + b * kWarps;
        if (row >= tile.size) break;
        float scale = 1;
        if constexpr (std::is_same_v<T, F16>) {
          float top = 0;
#pragma unroll
          for (uint32_t bits : loaded[b])
            top = device::fmax(top, device::fabs(device::float_of(bits)));
          if (f32) scale = range_scale(device::float_of(device::warp_max(device::bits_of(top))));
          if (lane() == 0) scales[row] = scale;
        }
        T* to = own + row / 16 * chunks * 16 * kChunk + b % 2 * 2;
#pragma unroll
        for (int c = 0; c < kChunks; ++c) {
          auto value = Pack<T, 1>::round({device::float_of(loaded[b][c]) * scale});
          if (!f32) value.words[0] = uint16_t(loaded[b][c]);
          if (c < chunks) value.store(to + c * 16 * kChunk);
        }
      }
    }
  }

  static DEVICE void multiply(const Staged* staged, int rank, const Weights& weights,
                              float (&sums)[kOctets][4]) {
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      const int c = i / 2, half = i % 2;
      if (c * kChunk >= rank) break;
      const Fragment left = staged[c][half][lane()];
#pragma unroll
      for (int n = 0; n < kOctets; ++n) {
        const uint32_t* right = weights[n][c].words + 2 * half;
        multiply_add<T>(sums[n], left.words, right[0], right[1]);
      }
    }
  }

  // Stores `old` plus eight sums as the granule of `row` that starts at `column`.
  static DEVICE void store(T* row, int column, int width, const Pack<T, 8>& old,
                           const float* sums) {
    const int flip = lane() & 4;  // has eight lanes read different banks
    const auto first = Pack<float, 4>::load(sums + flip);
    const auto second = Pack<float, 4>::load(sums + (flip ^ 4));
    const auto result = Pack<T, 8>::of(
        [&](int i) { return old[i] + ((i & 4) == flip ? first[i % 4] : second[i % 4]); });
    if (column >= 0 && column + 8 <= width) return result.store(row + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Pack<T, 1> element{{uint16_t(result.words[i / 2] >> i % 2 * 16)}};
      if (unsigned(column + i) < unsigned(width)) element.store(row + (column + i));
    }
  }

  DEVICE void operator()(Shared& shared) const {
    const auto [slot, number] = piece_count.divide(device::block());
    const auto piece = pieces.find(args, number);
    const LoraSlice& slice = piece.slice;
    const int width = int(slice.width), run = kColumns - lead, first_column = piece.index * run;
    // Column i of a fragment is the octet's i / 2 + i % 2 * 4, so adjacent lanes get adjacent sums.
    const int weight_column =
        first_column - lead + warp() * 8 * kOctets + fragment_row() / 2 + fragment_row() % 2 * 4;
    const int own_row = unsigned(device::thread()) / kGranules;
    const int own_place = unsigned(device::thread()) % kGranules * 8;
    const int own_column = first_column + own_place;
    const T* weights_at = weight_row<T>(slice, 0, weight_column);
    T* out = static_cast<T*>(slice.full.data);
    Staged* staged = reinterpret_cast<Staged*>(&shared + 1);
    const auto query = tiler.prepare(slot, shared.rows);
    pairing.second_awaits_inputs(query.address(), weights_at, out);

    const Tile tile = tiler.find(query, shared.rows);
    if (tile.size == 0 || tile.adapter < 0) return pairing.second_awaits_first();

    const auto out_row = [&](int row) { return nth_row(out, tile.row(row), slice.full.stride); };
    // Calls visit(a row of the step, where it starts, the thread's room for its old granule).
    const auto each_granule = [&](int step, auto visit) {
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        const int row = i * kPassRows + own_row;
        if (16 * step + row >= tile.size || own_place >= run) continue;
        T* start = out_row(16 * step + row);
        if (own_column - shift_of(start) < width)
          visit(row, start, shared.old[unsigned(step) % kAhead][i][device::thread()]);
      }
    };
    const auto request = [&](int step) {
      if (args.accumulate) {
        each_granule(step, [&](int, const T* start, Pack<T, 8>& old) {
          copy_granule(&old, start + own_column, width - own_column);
        });
      }
      cp_async_commit();
    };

    Weights weights;
    weights_at += tile.adapter * slice.adapter_stride;
    load_weights(slice, weights_at, weight_column, weights, shared);
#pragma unroll 1
    for (int step = 0; step < kAhead; ++step) request(step);
    pairing.second_awaits_first();
    stage(slice, tile, staged, shared.scales);
    if (!wide_weights) {
      cp_async_wait<kAhead>();
      shift_weights(slice.rank, shift_of(weights_at), weights, shared);
    }

    // What stands in for rows past the tile, or columns past the width, reaches only their own
    // sums.
#pragma unroll 1
    for (int step = 0; 16 * step < tile.size; ++step) {
      device::barrier();
      float sums[kOctets][4] = {};
      multiply(staged + step * chunks, slice.rank, weights, sums);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = 8 * half + fragment_row(), in_tile = min(16 * step + row, tile.size - 1);
        const float back = std::is_same_v<T, F16> ? inverse_scale(shared.scales[in_tile]) : 1;
        float* to =
            &shared.sums[row][shift_of(out_row(in_tile)) + warp() * 8 * kOctets + fragment_part()];
#pragma unroll
        for (int i = 0; i < 2 * kOctets; ++i) to[4 * i] = sums[i / 2][2 * half + i % 2] * back;
      }
      cp_async_wait<kAhead - 1>();
      device::barrier();
      each_granule(step, [&](int row, T* start, const Pack<T, 8>& room) {  // the epilogue
        Pack<T, 8> old{};
        if (args.accumulate) old = room;
        store(start, own_column - shift_of(start), width, old, &shared.sums[row][lead + own_place]);
      });
      request(step + kAhead);
    }
  }
};

// A chunk more than a power of two holds that many ranks with their shift. kBatch is the low-rank
// rows that a warp loads at once.
struct Ragged64 {
  static constexpr int kOctets = 4, kChunks = 2, kBatch = 8, kResidentBlocks = 3;
};
struct Ragged160 {
  static constexpr int kOctets = 4, kChunks = 5, kBatch = 4, kResidentBlocks = 2;
};
struct Ragged288 {
  static constexpr int kOctets = 4, kChunks = 9, kBatch = 4, kResidentBlocks = 1;
};
struct Ragged544 {
  static constexpr int kOctets = 2, kChunks = 17, kBatch = 4, kResidentBlocks = 1;
};

inline void launch_ragged(const ExpandArgs& args, const SortedTiles& sorted, bool wide_output,
                          Pairing pairing, Context& context) {
  const bool wide_weights = all_slices(args, [&](const LoraSlice& slice) {
    return aligned(16, size_of(args.type), slice.weights, slice.adapter_stride, slice.row_stride,
                   slice.rank);
  });
  const int chunks = int(ceil_div(top_rank(args), kChunk)), lead = wide_output ? 0 : 8;
  const auto run = [&](auto config) {
    with_half_type(args.type, [&](auto element) {
      using Chosen = RaggedExpand<decltype(element), decltype(config)>;
      const Pieces pieces(args, [&](const LoraSlice& slice) {
        return ceil_div(slice.width + max(lead - 1, 0), Chosen::kColumns - lead);
      });
      const auto shared_bytes = [&](int rows) {
        return sizeof(typename Chosen::Shared) + rows / 16 * chunks * sizeof(Staged);
      };
      const double wave = one_wave(args.rows) * Chosen::kResidentBlocks * sm_count(context);
      int rows = 16;
      while (rows < Chosen::kRows &&
             shared_bytes(2 * rows) <= size_t(device::traits(context).shared_bytes) &&
             likely_tiles(args.rows, rows) * pieces.total() > wave) {
        rows *= 2;
      }
      const typename Chosen::Rows tiler(args.rows, sorted, rows);
      device::launch(Chosen{{},
                            args,
                            pairing,
                            tiler,
                            pieces,
                            Divisor(pieces.total()),
                            chunks,
                            lead,
                            wide_weights},
                     {tiler.slots() * pieces.total(), Chosen::kThreads, shared_bytes(rows)},
                     context);
    });
  };
  const int held = int(ceil_div(top_rank(args) + (wide_weights ? 0 : 7), kChunk));
  if (held <= Ragged64::kChunks) return run(Ragged64{});
  if (held <= Ragged160::kChunks) return run(Ragged160{});
  if (held <= Ragged288::kChunks) return run(Ragged288{});
  static_assert(kMaxRank + 7 <= Ragged544::kChunks * kChunk);
  run(Ragged544{});
}

}  // namespace llm_kernels
