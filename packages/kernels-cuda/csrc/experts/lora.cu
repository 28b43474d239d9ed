// A shrink and then an expand, run by run. Operands go from global memory straight into fragments:
// a sum's order of columns is free, so a lane loads adjacent ones. The height of the runs changes
// no bits.
#include "experts/lora.h"

#include "portable/collective.h"
#include "portable/experts/runs.h"
#include "portable/linear/gate.h"
#include "portable/linear/staging.h"
#include "ptx/mma.h"

namespace llm_kernels {
namespace {

constexpr int kShortRun = 8, kTallRun = 32;
constexpr int kRankTile = 16;

// A block takes a tile of ranks, on the wide side of the instruction. Its warps split the input's
// columns, and their sums are added in order. A tall run reads its input once for both pairs; a
// short one gives each pair a block, and takes two steps at once instead.
template <class T, int kHeight>
struct Shrink : DeltaKernel {
  static constexpr bool kShort = kHeight == kShortRun;
  static constexpr int kWarps = 8, kThreads = kWarps * device::kWarp;
  static constexpr int kResidentBlocks = kShort ? 3 : 2;
  static constexpr int kPairs = kShort ? 1 : 2, kOctets = kHeight / 8;
  static constexpr int kStep = 64, kLoads = 4 / kPairs;  // of 32 columns, for each row

  struct Shared {
    Pack<float, 4> partial[kWarps][kPairs * kOctets][device::kWarp];
  };

  DEVICE void shrink(Shared& shared, const Run& run, int32_t adapter, device::LaneMask places,
                     int first_pair, int first_rank) const {
    const T *a[kPairs][2], *x[kOctets];
    bool has_a[kPairs][2];
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      const AdapterPair& pair = deltas.pairs[first_pair + i / 2];
      const int rank = first_rank + i % 2 * 8 + fragment_row();
      has_a[i / 2][i % 2] = rank < pair.rank;
      a[i / 2][i % 2] = matrix_of<T>(pair.a, adapter, run.expert) + rank * pair.a.row_stride;
      hold(a[i / 2][i % 2]);
    }
#pragma unroll
    for (int n = 0; n < kOctets; ++n) x[n] = input_row<T>(run, 8 * n + fragment_row()), hold(x[n]);
    const device::LaneMask own = places >> fragment_row();

    float sums[kPairs][kOctets][4] = {};
#pragma unroll 1
    for (int first = warp() * kStep; first < deltas.columns; first += kLoads / 2 * kWarps * kStep) {
      Pack<T, 8> left[kLoads][kPairs][2], right[kLoads][kOctets];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int offset = i / 2 * kWarps * kStep + i % 2 * 32,
                  column = first + 8 * fragment_part();
        const bool inside = column < deltas.columns - offset;
#pragma unroll
        for (int j = 0; j < 2 * kPairs; ++j) {
          left[i][j / 2][j % 2] = Pack<T, 8>::load_or_zeros(a[j / 2][j % 2] + column + offset,
                                                            inside && has_a[j / 2][j % 2]);
        }
#pragma unroll
        for (int n = 0; n < kOctets; ++n) {
          right[i][n] =
              Pack<T, 8>::load_or_zeros(x[n] + column + offset, inside && own >> 8 * n & 1);
        }
      }
      device::keep_load_order();
#pragma unroll
      for (int i = 0; i < 2 * kLoads * kPairs; ++i) {
        const int p = i % kPairs, w = i / kPairs % 2 * 2, load = i / kPairs / 2;
        const auto &top = left[load][p][0].words, &bottom = left[load][p][1].words;
#pragma unroll
        for (int n = 0; n < kOctets; ++n) {
          multiply_add<T>(sums[p][n], {top[w], bottom[w], top[w + 1], bottom[w + 1]},
                          right[load][n].words[w], right[load][n].words[w + 1]);
        }
      }
    }

#pragma unroll
    for (int i = 0; i < kPairs * kOctets; ++i) {
      shared.partial[warp()][i][lane()] = Pack<float, 4>::round(sums[i / kOctets][i % kOctets]);
    }
    device::barrier();
    const int pair = first_pair + warp() / kOctets;
    if (warp() < kPairs * kOctets && first_rank < deltas.pairs[pair].rank) {
      float total[4] = {};
#pragma unroll
      for (int w = 0; w < kWarps; ++w) {
        const Pack<float, 4> part = shared.partial[w][warp()][lane()];
#pragma unroll
        for (int i = 0; i < 4; ++i) total[i] += part[i];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int place = warp() % kOctets * 8 + 2 * fragment_part() + i % 2;
        const int rank = pair * rank_tiles * kRankTile + first_rank + i / 2 * 8 + fragment_row();
        if (places >> place & 1) {
          store_float(row_of<T>(low_rank, run.first + place) + rank, total[i] * deltas.scale);
        }
      }
    }
    device::barrier();
  }

  DEVICE void operator()(Shared& shared) const {
    deltas.is_gated() ? await_inputs() : device::release_next();
    const auto [number, part] = parts.divide(device::block());
    const int pair = part >= rank_tiles, first_rank = (part - pair * rank_tiles) * kRankTile;
    const Run run = find_run(number);
    run.each_adapter([&](int32_t adapter, device::LaneMask places) {
      if (adapter >= 0) shrink(shared, run, adapter, places, kShort ? pair : 0, first_rank);
    });
    if (device::block() == device::blocks() - 1) device::await_previous();
  }
};

// A warp takes a step of the result for up to 16 places, on the wide side of the instruction. A
// step is four strips of 32 columns; with a gate, two and their partners. Four instructions take a
// strip's rows of `b` in such an order that a lane's sums are eight adjacent columns.
template <class T, int kHeight>
struct Expand : DeltaKernel {
  static constexpr int kWarps = 4, kThreads = kWarps * device::kWarp;
  static constexpr int kOctets = kHeight == kShortRun ? 1 : 2, kStrips = 4;
  static constexpr int kResidentBlocks = kOctets == 1 ? 5 : 4;

  constexpr int step_columns() const { return deltas.is_gated() ? 64 : 128; }
  DEVICE int pair_of(int strip) const { return deltas.is_gated() && strip >= 2; }
  DEVICE int offset_of(int strip) const { return (strip - 2 * pair_of(strip)) * 32; }

  // `places` counts from the run's place `top`.
  DEVICE void expand(const Run& run, int32_t adapter, device::LaneMask places, int top,
                     int first) const {
    const int column = first + 8 * fragment_part();
    int32_t rows[kOctets];
    bool has_row[kOctets];
    Pack<T, 8> results[kStrips][kOctets];
#pragma unroll
    for (int n = 0; n < kOctets; ++n) {
      rows[n] = out_row(run, top + 8 * n + fragment_row());
      has_row[n] = places >> (8 * n + fragment_row()) & 1;
      const T* from = row_of<T>(deltas.sums, rows[n]) + column;
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        results[strip][n] =
            Pack<T, 8>::load_or_zeros(from + pair_of(strip) * deltas.width + offset_of(strip),
                                      has_row[n] && column + offset_of(strip) < deltas.width);
      }
    }
    if (adapter >= 0) add_deltas(results, run, adapter, has_row, top, first);

#pragma unroll
    for (int i = 0; i < kStrips * kOctets; ++i) {
      const int strip = i / kOctets, n = i % kOctets;
      if (pair_of(strip) || !has_row[n] || column + 32 * strip >= deltas.width) continue;
      Pack<T, 8> result = results[strip][n];
      if (strip < 2 && deltas.is_gated()) {
        result = gated(deltas.gate, result, results[strip % 2 + 2][n]);
      }
      result.store(row_of<T>(deltas.out, rows[n]) + column + 32 * strip);
    }
  }

  // A tile of ranks, for each half of a step.
  struct Operands {
    Pack<T, 4> left[2][2], right[kStrips][4];
  };

  DEVICE void add_deltas(Pack<T, 8> (&results)[kStrips][kOctets], const Run& run, int32_t adapter,
                         const bool (&has_row)[kOctets], int top, int first) const {
    const auto load = [&](int tile) {
      Operands operands{};
      const int rank = tile * kRankTile + 4 * fragment_part();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int p = pair_of(2 * half);
        const AdapterPair& pair = deltas.pairs[p];
        const int row = first + offset_of(2 * half) + fragment_row() / 2 * 8 + fragment_row() % 2;
        const T* b = matrix_of<T>(pair.b, adapter, run.expert) + row * pair.b.row_stride + rank;
        hold(b);
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          operands.right[2 * half + j / 4][j % 4] =
              Pack<T, 4>::load_or_zeros(b + (j / 4 * 32 + j % 4 * 2) * uint32_t(pair.b.row_stride),
                                        row + j / 4 * 32 < deltas.width && rank < pair.rank);
        }
#pragma unroll
        for (int n = 0; n < kOctets; ++n) {
          const T* from = row_of<T>(low_rank, run.first + top + 8 * n + fragment_row());
          operands.left[half][n] = Pack<T, 4>::load_or_zeros(
              from + p * rank_tiles * kRankTile + rank, has_row[n] && rank < pair.rank);
        }
      }
      device::keep_load_order();
      return operands;
    };

    // The first tile's loads travel with those of `results`, on which its products are summed.
    float sums[kStrips][4][2 * kOctets];
    const auto multiply = [&](const Operands& operands, auto so_far) {
#pragma unroll
      for (int i = 0; i < kStrips * 4; ++i) {
        const int strip = i / 4, j = i % 4;
        const auto& upper = operands.left[strip / 2][0].words;
        const auto& lower = operands.left[strip / 2][1].words;
        float all[4] = {};
#pragma unroll
        for (int c = 0; c < 2 * kOctets; ++c) all[c] = so_far(strip, j, c);
        multiply_add<T>(all, {upper[0], lower[0], upper[1], lower[1]},
                        operands.right[strip][j].words[0], operands.right[strip][j].words[1]);
#pragma unroll
        for (int c = 0; c < 2 * kOctets; ++c) sums[strip][j][c] = all[c];
      }
    };
    multiply(load(0),
             [&](int strip, int j, int c) { return results[strip][c / 2][2 * j + c % 2]; });
#pragma unroll 1
    for (int tile = 1; tile < rank_tiles; ++tile) {
      multiply(load(tile), [&](int strip, int j, int c) { return sums[strip][j][c]; });
    }
#pragma unroll
    for (int i = 0; i < kStrips * kOctets; ++i) {
      const int strip = i / kOctets, n = i % kOctets;
      results[strip][n] = Pack<T, 8>::of([&](int c) { return sums[strip][c / 2][2 * n + c % 2]; });
    }
  }

  DEVICE void operator()(Shared&) const {
    const auto in_grid = parts.divide(device::block());
    const int stride = int(parts.value()) * kWarps * step_columns();
    const Run run = find_run(in_grid.whole);
    await_inputs();
    run.each_adapter([&](int32_t adapter, device::LaneMask places) {
      if (adapter < 0 && !deltas.is_gated()) return;
#pragma unroll 1
      for (int first = (in_grid.rest * kWarps + warp()) * step_columns(); first < deltas.width;
           first += stride) {
#pragma unroll 1
        for (int top = 0; top < kHeight && places >> top; top += 8 * kOctets) {
          expand(run, adapter, places >> top, top, first);
        }
      }
    });
  }
};

bool suits_fragments(const Deltas& deltas) {
  bool suits = deltas.type != Float::f32 && wide_rows(deltas.type, deltas.input, deltas.width);
  for (const AdapterPair& pair : deltas.pairs) {
    suits &= rows_start_on(16, pair.a, deltas.columns) && rows_start_on(8, pair.b, pair.rank) &&
             pair.b.row_stride < 1 << 24;
  }
  return suits;
}

int32_t rank_tiles_of(const Deltas& deltas) {
  return int32_t(ceil_div(max(deltas.pairs[0].rank, deltas.pairs[1].rank), kRankTile));
}

// Launches Step<T, height>, with parts(that kernel) blocks for each run.
template <template <class, int> class Step, class Parts>
void launch_step(const Deltas& deltas, const Plan& plan, Matrix low_rank, Parts parts,
                 Context& context) {
  const auto run = [&](auto kernel) {
    kernel.parts = Divisor(parts(kernel));
    device::launch(kernel, plan.runs.capacity * kernel.parts.value(), kernel.kThreads, context);
  };
  const DeltaKernel common{{}, deltas, plan, {}, low_rank, rank_tiles_of(deltas)};
  with_half_type(deltas.type, [&](auto element) {
    using T = decltype(element);
    plan.runs.height == kShortRun ? run(Step<T, kShortRun>{common})
                                  : run(Step<T, kTallRun>{common});
  });
}

int run_height_for(const Routing& routing) {
  // The mean places of an expert's adapter. On an H200, short runs are 10% faster with 8 of them,
  // and 19% slower with 16.
  constexpr int64_t kMostForShortRuns = 10;
  return routing.slots <= kMostForShortRuns * routing.experts * routing.adapters ? kShortRun
                                                                                 : kTallRun;
}

Matrix launch_shrink(const Deltas& deltas, const Plan& plan, Context& context) {
  if (!suits_fragments(deltas)) return {};
  const int pairs = 1 + deltas.is_gated(), tiles = rank_tiles_of(deltas);
  const Matrix low_rank = scratch_rows(plan.slot_count, pairs * tiles * kRankTile, 2, context);
  const auto parts = [&](const auto& kernel) { return tiles * (kernel.kShort ? pairs : 1); };
  launch_step<Shrink>(deltas, plan, low_rank, parts, context);
  return low_rank;
}

void launch_expand(const Deltas& deltas, const Plan& plan, Matrix low_rank, Context& context) {
  if (!low_rank.data) return launch_simple_deltas(deltas, plan, context);
  // Once the GPU is full, several steps a warp spread the cost of finding a run: on an H200, four
  // are up to 17% faster than one.
  const auto parts = [&](const auto& kernel) {
    constexpr int kMostSteps = 4, kBlocksForFullSm = 8;
    const int64_t most = ceil_div(deltas.width, kernel.kWarps * kernel.step_columns());
    const int64_t fills = plan.runs.capacity * most / (kBlocksForFullSm * sm_count(context));
    return ceil_div(most, clamp<int64_t>(fills, 1, kMostSteps));
  };
  launch_step<Expand>(deltas, plan, low_rank, parts, context);
}

}  // namespace

DeltaKernels tuned_deltas() { return {run_height_for, launch_shrink, launch_expand}; }

}  // namespace llm_kernels
