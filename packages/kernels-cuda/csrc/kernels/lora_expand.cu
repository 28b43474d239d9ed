#include "kernels/lora_ragged_expand.h"
#include "kernels/lora_staging.h"
#include "kernels/lora_strides.h"
#include "portable/lora_tuned.h"
#include "ptx/load.h"
#include "ptx/mma.h"

namespace llm_kernels {
namespace {

// A taller tile reads the weights less often, but spreads less evenly over the SMs. On an H200,
// 128 rows are 3 to 25% slower than 64 where weights are light and the rows lie in segments.
constexpr int kMaxTileRows = 128, kMaxLightTileRows = 64;

// Up to here, a tile is a step or two, and more warps on it start sooner.
constexpr int kFewTokens = 512;

// On an H200 the portable kernel is 0.4 to 0.8 us ahead up to here, and over 1 us behind at twice
// this.
constexpr int kUntiledProductsPerSm = 16384;

// Two of the tallest tiles. With more, accesses of whole cache lines gain on an H200.
constexpr int kOneWaveOutputsPerSm = 2 * kMaxTileRows * 256;

// Eight elements, or zeros unless `count` is positive.
template <class T>
DEVICE Pack<T, 8> load_eight(const T* from, int count) {
  return Pack<T, 8>::load_or_zeros(from, count > 0);
}

template <class T, class From>
DEVICE Pack<T, 8> rounded(const Pack<From, 8>& pack) {
  if constexpr (std::is_same_v<From, T>) {
    return pack;
  } else {
    return Pack<T, 8>::of([&](int i) { return pack[i]; });
  }
}

// A block updates a run of columns in a tile of rows with one adapter, in one pass: the sums start
// from the old output. A warp keeps the weights of kGroups groups of columns in registers and walks
// down the tile 16 rows a step, loading kAhead steps ahead. Ranks and columns are dealt to the
// fragments in a permuted order, such that a lane's weights and its outputs are each 16 adjacent
// bytes, and move straight between global memory and registers. Only the low-rank rows, which all
// warps need, pass through shared memory. Registers hold kChunks chunks of the weights. Copying the
// whole tile into shared memory first is 1 to 10% slower.
template <class T, class Config>
struct TileExpand : Kernel {
  static constexpr int kWarps = Config::kWarps, kGroups = Config::kGroups;
  static constexpr int kChunks = Config::kChunks, kAhead = Config::kAhead;
  static constexpr bool kLines = kGroups == 2;
  // Chunks of 16 low-rank rows that a warp loads at once.
  static constexpr int kBatch = kGroups * kChunks > 1 ? 2 : 1;
  static constexpr int kThreads = kWarps * device::kWarp;
  static constexpr int kRegisters = kGroups * (8 * kAhead + 16 * kChunks + 16) + 32;
  static constexpr int kResidentBlocks = 65536 / kThreads / kRegisters;
  static constexpr int kColumns = kWarps * kGroups * kGroup;

  using Weights = Pack<T, 8>[kGroups][kChunks][4];
  using Step = Pack<T, 8>[2][kGroups];
  using Rows = Tiler<kMaxTileRows, kThreads>;
  struct alignas(16) Shared {  // the staged chunks follow
    typename Rows::Shared rows;
    float scales[kMaxTileRows];
  };

  ExpandArgs args;
  Pairing pairing;
  Rows tiler;
  Pieces pieces;
  Divisor piece_count;

  // Column c of fragment n is the group's column 8 * (c / 2) + 2 * n + c % 2. `columns` and `ranks`
  // count from the lane's first.
  static DEVICE void load_weights(const T* from, int stride, int columns, int ranks, Weights& to) {
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      const int g = i / 4, n = i % 4;
      const T* row = nth_row(from, g * kGroup + 2 * n, stride);
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        to[g][c][n] = load_eight(row + c * kChunk, g * kGroup < columns ? ranks - c * kChunk : 0);
      }
    }
  }

  template <class LowRank>
  DEVICE void stage(const LoraSlice& slice, const Tile& tile, Staged* staged) const {
    const int jobs = unsigned(tile.size + 15) / 16 * kChunks;
#pragma unroll 1
    for (int first_job = warp(); first_job < jobs; first_job += kBatch * kWarps) {
      Pack<LowRank, 8> loaded[kBatch][2];
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        const int b = i / 2, half = i % 2, job = first_job + b * kWarps;
        const int step = unsigned(job) / kChunks;
        const int rank = (job - step * kChunks) * kChunk + fragment_part() * 8;
        const int row = tile.row(min(step * 16 + half * 8 + fragment_row(), tile.size - 1));
        const LowRank* first = static_cast<const LowRank*>(slice.low_rank.data) + rank;
        loaded[b][half] = load_eight(nth_row(first, row, slice.low_rank.stride),
                                     b == 0 || job < jobs ? slice.rank - rank : 0);
      }
      if constexpr (kBatch > 1) device::keep_load_order();
      // Rounding only those that exist has the next loads wait for the weights, which costs 4%.
      Pack<T, 8> rows[kBatch][2];
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) rows[i / 2][i % 2] = rounded<T>(loaded[i / 2][i % 2]);
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int job = first_job + b * kWarps;
        if (b > 0 && job >= jobs) break;
        const auto& [top, low] = rows[b];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          staged[job][i][lane()] = {top.words[2 * i], low.words[2 * i], top.words[2 * i + 1],
                                    low.words[2 * i + 1]};
        }
      }
    }
  }

  // The same from fp32 to fp16. A warp takes all chunks of eight rows, to find their scales.
  DEVICE void stage_scaled(const LoraSlice& slice, const Tile& tile, Staged* staged,
                           float* scales) const {
    constexpr int kOctets = 2 * kBatch / kChunks;  // that a warp loads at once
    const int octets = unsigned(tile.size + 15) / 16 * 2, ranks = slice.rank - fragment_part() * 8;
    const float* first = static_cast<const float*>(slice.low_rank.data) + fragment_part() * 8;
#pragma unroll 1
    for (int first_octet = warp(); first_octet < octets; first_octet += kOctets * kWarps) {
      Pack<float, 8> loaded[kOctets][kChunks];
#pragma unroll
      for (int i = 0; i < kOctets * kChunks; ++i) {
        const int b = i / kChunks, c = i % kChunks, octet = first_octet + b * kWarps;
        const int row = tile.row(min(8 * octet + fragment_row(), tile.size - 1));
        loaded[b][c] = load_eight(nth_row(first, row, slice.low_rank.stride) + c * kChunk,
                                  b == 0 || octet < octets ? ranks - c * kChunk : 0);
      }
      device::keep_load_order();
#pragma unroll
      for (int b = 0; b < kOctets; ++b) {
        const unsigned octet = first_octet + b * kWarps;
        if (b > 0 && octet >= octets) break;
        float top = 0;
#pragma unroll
        for (const auto& pack : loaded[b]) top = top_magnitude(pack, top);
        const float scale = row_scale(top);
        if (fragment_part() == 0) scales[8 * octet + fragment_row()] = scale;
#pragma unroll
        for (int c = 0; c < kChunks; ++c) {
          stage_half(staged[octet / 2 * kChunks + c], octet % 2,
                     Pack<T, 8>::of([&](int i) { return loaded[b][c][i] * scale; }));
        }
      }
    }
  }

  static DEVICE void multiply(const Staged* staged, const Weights& weights,
                              float (&sums)[kGroups][4][4]) {
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      const int c = i / 2, half = i % 2;
      const Fragment left = staged[c][half][lane()];
#pragma unroll
      for (int j = 0; j < 4 * kGroups; ++j) {
        const int group = j / 4, n = j % 4;
        const uint32_t* right = weights[group][c][n].words + 2 * half;
        multiply_add<T>(sums[group][n], left.words, right[0], right[1]);
      }
    }
  }

  // With kLines, an access takes both groups of a row, which make a cache line: the lanes of
  // fragment rows 2i and 2i + 1 take one group each, of first the one row and then the other. This
  // trades between that order and the fragments', either way.
  static DEVICE void trade(Step& packs) {
    if constexpr (kLines) {
      const bool odd = fragment_row() % 2;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int half = i / 4, word = i % 4;
        uint32_t &first = packs[half][0].words[word], &second = packs[half][1].words[word];
        const uint32_t received = device::shuffle_xor(odd ? first : second, 4);
        first = odd ? received : first;
        second = odd ? second : received;
      }
    }
  }

  DEVICE void operator()(Shared& shared) const {
    const auto [slot, number] = piece_count.divide(device::block());
    const auto piece = pieces.find(args, number);
    const LoraSlice& slice = piece.slice;
    const int first_column = piece.index * kColumns + warp() * kGroups * kGroup;
    const int weight_column = first_column + fragment_row() / 2 * 8 + fragment_row() % 2;
    const int own_column = first_column + lane() % (kLines ? 8 : 4) * 8;
    const int own_row = kLines ? fragment_row() / 2 * 2 : fragment_row();
    const int width = int(slice.width), stride = int(slice.row_stride);
    const int ranks = slice.rank - fragment_part() * 8;
    const T* weights_at = weight_row<T>(slice, 0, weight_column) + fragment_part() * 8;
    T* out = static_cast<T*>(slice.full.data) + own_column;
    Staged* staged = reinterpret_cast<Staged*>(&shared + 1);
    const auto query = tiler.prepare(slot, shared.rows);
    pairing.second_awaits_inputs(query.address(), weights_at, out);

    const Tile tile = tiler.find(query, shared.rows);
    if (tile.size == 0 || tile.adapter < 0) return pairing.second_awaits_first();

    // Calls visit(pack, its address, whether it exists) for the lane's part of 16 rows.
    const auto each = [&](Step& packs, int first_row, auto visit) {
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        const int half = i / kGroups, g = i % kGroups, column = kLines ? 0 : g * kGroup;
        const int row = first_row + own_row + 8 * half + (kLines ? g : 0);
        visit(packs[half][g], nth_row(out, tile.row(row), slice.full.stride) + column,
              row < tile.size && own_column + column < width);
      }
    };
    const auto load = [&](Step& packs, int first_row) {
      if (first_row >= tile.size) return;
      each(packs, first_row, [&](Pack<T, 8>& pack, const T* from, bool exists) {
        pack = {};
        // Heavy weights gain from having L1 to themselves.
        if (exists && args.accumulate)
          pack = kChunks > 1 ? load_once(from) : Pack<T, 8>::load(from);
      });
    };

    Weights weights;
    Step old[kAhead] = {};
    weights_at += tile.adapter * slice.adapter_stride;
    load_weights(weights_at, stride, width - weight_column, ranks, weights);
#pragma unroll
    for (int i = 0; i < kAhead; ++i) load(old[i], 16 * i);
    pairing.second_awaits_first();
    const bool scaled = std::is_same_v<T, F16> && args.low_rank_type == Float::f32;
    if constexpr (std::is_same_v<T, F16>) {
      scaled ? stage_scaled(slice, tile, staged, shared.scales) : stage<T>(slice, tile, staged);
    } else {
      args.low_rank_type == Float::f32 ? stage<float>(slice, tile, staged)
                                       : stage<T>(slice, tile, staged);
    }
    device::barrier();

#pragma unroll 1
    for (int row = 0; first_column < width;) {
#pragma unroll
      for (Step& packs : old) {
        float sums[kGroups][4][4];
        // Of the lane's 8 columns in the step's upper or lower 8 rows. A fragment holds two.
        const auto sum = [&](int half, int group, int column) -> float& {
          return sums[group][column / 2][2 * half + column % 2];
        };
        trade(packs);
#pragma unroll
        for (int i = 0; i < 16 * kGroups; ++i) {
          const int group = i / 16, half = i / 8 % 2, column = i % 8;
          sum(half, group, column) = packs[half][group][column];
        }
        load(packs, row + 16 * kAhead);

        const auto rescale = [&](bool back) {
#pragma unroll
          for (int i = 0; i < 16 * kGroups; ++i) {
            const int group = i / 16, half = i / 8 % 2, column = i % 8;
            const float scale = shared.scales[row + 8 * half + fragment_row()];
            sum(half, group, column) *= back ? inverse_scale(scale) : scale;
          }
        };
        if (scaled) rescale(false);
        multiply(staged, weights, sums);
        if (scaled) rescale(true);

        Step results;  // the epilogue
#pragma unroll
        for (int i = 0; i < 2 * kGroups; ++i) {
          const int group = i / 2, half = i % 2;
          results[half][group] =
              Pack<T, 8>::of([&](int column) { return sum(half, group, column); });
        }
        trade(results);
        each(results, row, [](const Pack<T, 8>& pack, T* to, bool exists) {
          if (exists) pack.store(to);
        });
        if ((row += 16) >= tile.size) return;
        staged += kChunks;
      }
    }
  }
};

struct Rank32 {
  static constexpr int kWarps = 8, kGroups = 1, kChunks = 1, kAhead = 2;
};
struct Rank32Streaming {
  static constexpr int kWarps = 4, kGroups = 2, kChunks = 1, kAhead = 2;
};
struct Rank64 {
  static constexpr int kWarps = 8, kGroups = 1, kChunks = 2, kAhead = 4;
};
struct Rank64Streaming {
  static constexpr int kWarps = 4, kGroups = 2, kChunks = 2, kAhead = 2;
};
struct Rank128 {
  static constexpr int kWarps = 8, kGroups = 1, kChunks = 4, kAhead = 2;
};

template <class Config>
void launch_config(const ExpandArgs& args, const SortedTiles& sorted, Pairing pairing,
                   Context& context) {
  constexpr int kChunks = Config::kChunks;
  with_half_type(args.type, [&](auto element) {
    using Chosen = TileExpand<decltype(element), Config>;
    const Pieces pieces(
        args, [](const LoraSlice& slice) { return ceil_div(slice.width, Chosen::kColumns); });
    const bool light = args.rows.segmented && (kChunks == 1 || Chosen::kLines);
    const double wave = one_wave(args.rows) * Chosen::kResidentBlocks * sm_count(context);
    // The heaviest weights repay two steps even where that leaves SMs idle.
    int rows = kChunks == 4 && 2 * args.rows.tokens > kFewTokens ? 32 : 16;
    while (rows < (light ? kMaxLightTileRows : kMaxTileRows) &&
           likely_tiles(args.rows, rows) * pieces.total() > wave) {
      rows *= 2;
    }
    const typename Chosen::Rows tiler(args.rows, sorted, rows);
    device::launch(Chosen{{}, args, pairing, tiler, pieces, Divisor(pieces.total())},
                   {tiler.slots() * pieces.total(), Chosen::kThreads,
                    sizeof(typename Chosen::Shared) + rows / 16 * kChunks * sizeof(Staged)},
                   context);
  });
}

}  // namespace

bool suits_tiles(const ExpandArgs& args, const Context& context) {
  int64_t weights = 0;
  for (int i = 0; i < args.slice_count; ++i) weights += args.slices[i].width * args.slices[i].rank;
  const bool large = double(weights) * args.rows.tokens > kUntiledProductsPerSm * sm_count(context);
  // Of the tile kernels, those that the number of tokens chooses between add in the same order.
  return (large || context.batch_invariant) && args.type != Float::f32 && short_strides(args);
}

void launch_tiles(const ExpandArgs& args, const SortedTiles& sorted, Pairing pairing,
                  Context& context) {
  const bool wide_output = all_slices(
      args, [&](const LoraSlice& slice) { return wide_rows(args.type, slice.full, slice.width); });
  const int rank = top_rank(args);
  if (rank > 128 || !wide_output || !wide_operands(args))
    return launch_ragged(args, sorted, wide_output, pairing, context);
  if (rank > 64) return launch_config<Rank128>(args, sorted, pairing, context);
  if (rank > 32) {
    const Pieces columns(args, [](const LoraSlice& slice) { return slice.width; });
    const bool streams = double(columns.total()) * args.rows.tokens >
                         double(kOneWaveOutputsPerSm) * sm_count(context);
    if (streams) return launch_config<Rank64Streaming>(args, sorted, pairing, context);
    return launch_config<Rank64>(args, sorted, pairing, context);
  }
  if (args.rows.tokens <= kFewTokens) return launch_config<Rank32>(args, sorted, pairing, context);
  launch_config<Rank32Streaming>(args, sorted, pairing, context);
}

bool launch_tuned(const ExpandArgs& args, Context& context) { return try_tiles(args, context); }
bool launch_tuned(const AddLoraArgs& args, Context& context) { return try_tiles(args, context); }

}  // namespace llm_kernels
