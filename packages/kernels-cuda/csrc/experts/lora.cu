#include "experts/lora.h"

#include "portable/collective.h"
#include "ptx/load.h"
#include "ptx/mma.h"

namespace llm_kernels {
namespace {

// A block's run, of which each lane of every warp holds one place.
struct Run {
  int32_t expert;              // -1 if the block has nothing to do
  bool exists;                 // whether the lane has a place
  int32_t adapter;             // -1 for none
  int32_t input_row, out_row;  // a lane with no place repeats the last
};

struct DeltaKernel : Kernel {
  Deltas deltas;
  Routing routing;
  Plan plan;

  DEVICE Run find_run(int32_t number) const {
    if (number >= *plan.runs.count) return {-1};
    const auto [expert, first, count] = plan.runs.tiles[number];
    const int32_t place = first + min(lane(), count - 1), slot = plan.slots[place];
    const int32_t token = routing.token_of(slot);
    return {expert, lane() < count, routing.adapter_of(token), deltas.for_down ? place : token,
            deltas.for_down ? slot : place};
  }
};

// A block takes a run through both steps, so the low-rank rows never leave it. Operands go from
// global memory straight into fragments: a sum's order of columns is free, so a lane loads adjacent
// ones. With few runs, `parts` blocks share the columns of a run's result, and each repeats the
// shrinks that it needs. That changes no bits.
template <class T>
struct TiledDeltas : DeltaKernel {
  static constexpr int kWarps = 8, kThreads = kWarps * device::kWarp, kResidentBlocks = 2;
  static constexpr int kStep = 64;  // columns that a warp takes at once, in either step
  static constexpr int kAhead = 4;  // steps by which a prefetch leads its load
  static constexpr int kRankTile = 16, kMaxRank = 128;
  static constexpr int kOctets = kRunHeight / 8;
  static constexpr int kStride = kWarps * kStep;

  struct Shared {
    Pack<float, 4> partial[kWarps][2][kOctets][device::kWarp];
    // The padding spreads a fragment's rows over the banks.
    alignas(16) T low_rank[2][kRunHeight][kMaxRank + 16];
  };

  Divisor parts;
  int32_t part_steps;  // of the result's columns, each pair's rounded up to whole steps

  bool prefetches;  // whether a block asks for all its weights at once

  // The rows of one adapter within a run.
  struct Rows {
    int32_t expert, adapter;
    device::LaneMask mask;
    DEVICE bool any_in(int first, int count) const {
      return mask << (32 - first - count) >> (32 - count);
    }
  };

  // Ranks [rank, rank + 16) of the pairs that are wanted. The warps split the input's columns, with
  // the ranks on the wide side of the instruction, and their sums are added in order.
  DEVICE void shrink(Shared& shared, const Run& run, const Rows& rows, const bool (&wanted)[2],
                     int rank) const {
    const T *a[2][2], *x[kOctets];
    bool has_a[2][2];
#pragma unroll
    for (int p = 0; p < 2; ++p) {
      const AdapterPair& pair = deltas.pairs[p];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = rank + 8 * half + fragment_row();
        has_a[p][half] = wanted[p] && row < pair.rank;
        a[p][half] = matrix_of<T>(pair.a, rows.adapter, rows.expert) + row * pair.a.row_stride;
      }
    }
#pragma unroll
    for (int n = 0; n < kOctets; ++n) {
      x[n] = row_of<T>(deltas.input, device::shuffle(run.input_row, 8 * n + fragment_row()));
    }
    // The four lanes of a fragment's row prefetch one of its four rows of `a` each.
    const int own = fragment_part();
    const T* ahead = own == 0 ? a[0][0] : own == 1 ? a[0][1] : own == 2 ? a[1][0] : a[1][1];
    const bool has_ahead = own == 0   ? has_a[0][0]
                           : own == 1 ? has_a[0][1]
                           : own == 2 ? has_a[1][0]
                                      : has_a[1][1];
    const auto prefetch = [&](int column) {
      if (has_ahead && column < deltas.columns) prefetch_l2(ahead + column);
    };
#pragma unroll
    for (int i = 1; i < kAhead; ++i) prefetch(warp() * kStep + i * kStride);

    float sums[2][kOctets][4] = {};
#pragma unroll 1
    for (int first = warp() * kStep; first < deltas.columns; first += kStride) {
      Pack<T, 8> left[2][2][2], right[2][kOctets];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int column = first + 32 * i + 8 * fragment_part();
        const bool inside = column < deltas.columns;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          left[i][j / 2][j % 2] =
              Pack<T, 8>::load_or_zeros(a[j / 2][j % 2] + column, inside && has_a[j / 2][j % 2]);
        }
#pragma unroll
        for (int n = 0; n < kOctets; ++n) {
          right[i][n] = Pack<T, 8>::load_or_zeros(x[n] + column, inside && rows.any_in(8 * n, 8));
        }
      }
      prefetch(first + kAhead * kStride);
      device::keep_load_order();
#pragma unroll
      for (int p = 0; p < 2; ++p) {
        if (!wanted[p]) continue;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const auto &top = left[j / 2][p][0].words, &bottom = left[j / 2][p][1].words;
          const int w = j % 2 * 2;
#pragma unroll
          for (int n = 0; n < kOctets; ++n) {
            multiply_add<T>(sums[p][n], {top[w], bottom[w], top[w + 1], bottom[w + 1]},
                            right[j / 2][n].words[w], right[j / 2][n].words[w + 1]);
          }
        }
      }
    }

#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      shared.partial[warp()][i / kOctets][i % kOctets][lane()] =
          Pack<float, 4>::round(sums[i / kOctets][i % kOctets]);
    }
    device::barrier();
    static_assert(2 * kOctets == kWarps);
    const int p = warp() / kOctets, n = warp() % kOctets;
    float total[4] = {};
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      const Pack<float, 4> part = shared.partial[w][p][n][lane()];
#pragma unroll
      for (int i = 0; i < 4; ++i) total[i] += part[i];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      store_float(&shared.low_rank[p][8 * n + 2 * fragment_part() + i % 2]
                                  [rank + 8 * (i / 2) + fragment_row()],
                  total[i]);
    }
    device::barrier();
  }

  // A step of the result, which lies in one pair.
  struct Step {
    int pair, column;
  };

  DEVICE int steps_in_pair() const { return (deltas.width + kStep - 1) / kStep; }

  DEVICE Step step_at(int step) const {
    const bool second = step >= steps_in_pair();
    return {second, (step - (second ? steps_in_pair() : 0)) * kStep};
  }

  DEVICE void prefetch_step(const Run& run, const Rows& rows, int step, int end) const {
    if (step >= end) return;
    const auto [p, first] = step_at(step);
    const AdapterStack& b = deltas.pairs[p].b;
    const int row = min(first + 2 * lane(), deltas.width - 1);
    prefetch_l2(matrix_of<T>(b, rows.adapter, rows.expert) + row * b.row_stride);
    if (deltas.for_down && run.exists) prefetch_l2(row_of<T>(deltas.out, run.out_row) + first);
  }

  // The warps split the result's columns, with the places on the wide side. Four instructions take
  // 32 rows of `b` in such an order that a lane's sums are eight adjacent columns.
  DEVICE void expand(const Shared& shared, const Run& run, const Rows& rows, int begin,
                     int end) const {
    T* out[kOctets];
    bool has_out[kOctets];
#pragma unroll
    for (int n = 0; n < kOctets; ++n) {
      const int row = 8 * n + fragment_row();
      out[n] = row_of<T>(deltas.out, device::shuffle(run.out_row, row));
      has_out[n] = rows.mask >> row & 1;
    }
#pragma unroll 1
    for (int step = begin + warp(); step < end; step += kWarps) {
      const auto [p, first] = step_at(step);
      const AdapterPair& pair = deltas.pairs[p];
      const int own_row = first + fragment_row() / 2 * 8 + fragment_row() % 2;
      const T* b = matrix_of<T>(pair.b, rows.adapter, rows.expert) + own_row * pair.b.row_stride;
      if (rows.adapter >= 0) prefetch_step(run, rows, step + kAhead * kWarps, end);

      float sums[kOctets / 2][8][4] = {};
#pragma unroll 1
      for (int tile = 0; tile < (rows.adapter < 0 ? 0 : pair.rank); tile += kRankTile) {
        const int rank = tile + 4 * fragment_part();
        Pack<T, 4> right[8];
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          const int row = j / 4 * 32 + j % 4 * 2;
          right[j] = Pack<T, 4>::load_or_zeros(b + row * pair.b.row_stride + rank,
                                               own_row + row < deltas.width && rank < pair.rank);
        }
#pragma unroll
        for (int m = 0; m < kOctets / 2; ++m) {
          const auto top = Pack<T, 4>::load(&shared.low_rank[p][16 * m + fragment_row()][rank]);
          const auto bottom =
              Pack<T, 4>::load(&shared.low_rank[p][16 * m + 8 + fragment_row()][rank]);
#pragma unroll
          for (int j = 0; j < 8; ++j) {
            multiply_add<T>(sums[m][j],
                            {top.words[0], bottom.words[0], top.words[1], bottom.words[1]},
                            right[j].words[0], right[j].words[1]);
          }
        }
      }

#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int column = first + 32 * i + 8 * fragment_part(), at = p * deltas.width + column;
        Pack<T, 8> before[kOctets];
#pragma unroll
        for (int n = 0; n < kOctets; ++n) {
          before[n] = Pack<T, 8>::load_or_zeros(
              out[n] + at, deltas.for_down && has_out[n] && column < deltas.width);
        }
#pragma unroll
        for (int n = 0; n < kOctets; ++n) {
          if (!has_out[n] || column >= deltas.width) continue;
          Pack<T, 8>::of([&](int c) {
            return device::fma(sums[n / 2][4 * i + c / 2][n % 2 * 2 + c % 2], deltas.scale,
                               before[n][c]);
          }).store(out[n] + at);
        }
      }
    }
  }

  DEVICE void prefetch_adapter(const Run& run, const bool (&wanted)[2], int begin, int end) const {
    const Rows rows{run.expert, int32_t(device::shuffle(run.adapter, 0))};
    if (rows.adapter < 0) return;
#pragma unroll 1
    for (int p = !wanted[0]; p <= wanted[1]; ++p) {
      const AdapterPair& pair = deltas.pairs[p];
      const T* a = matrix_of<T>(pair.a, rows.adapter, rows.expert);
#pragma unroll 1
      for (int rank = warp(); rank < pair.rank; rank += kWarps) {
#pragma unroll 1
        for (int column = lane() * kStep; column < deltas.columns;
             column += device::kWarp * kStep) {
          prefetch_l2(a + rank * pair.a.row_stride + column);
        }
      }
    }
#pragma unroll 1
    for (int step = begin + warp(); step < end; step += kWarps) prefetch_step({}, rows, step, end);
  }

  DEVICE void operator()(Shared& shared) const {
    const auto [number, part] = parts.divide(device::block());
    const int begin = part * part_steps;
    const int end = min(begin + part_steps, deltas.pair_count * steps_in_pair());
    const bool wanted[2] = {begin<steps_in_pair(), end> steps_in_pair()};
    const int ranks =
        max(wanted[0] ? deltas.pairs[0].rank : 0, wanted[1] ? deltas.pairs[1].rank : 0);

    // Ahead of down, the op's inputs and the plan have long been complete.
    deltas.for_down ? device::release_next() : await_inputs();
    const Run run = find_run(number);
    if (prefetches && run.expert >= 0) prefetch_adapter(run, wanted, begin, end);
    device::await_previous();
    if (run.expert < 0) return;

    for (device::LaneMask left = device::ballot(run.exists); left;) {
      const int32_t adapter = device::shuffle(run.adapter, device::first_lane(left));
      const Rows rows{run.expert, adapter, left & device::ballot(run.adapter == adapter)};
      left &= ~rows.mask;
      if (adapter >= 0) {
#pragma unroll 1
        for (int i = 0; i < kAhead; ++i) prefetch_step(run, rows, begin + warp() + i * kWarps, end);
#pragma unroll 1
        for (int rank = 0; rank < ranks; rank += kRankTile) shrink(shared, run, rows, wanted, rank);
      }
      if (adapter >= 0 || !deltas.for_down) expand(shared, run, rows, begin, end);
    }
  }
};

// Any type, rank and alignment. A block takes a run's places one by one: a warp for each rank, and
// then a thread for each column.
template <class T>
struct SimpleDeltas : DeltaKernel {
  static constexpr int kThreads = 256;
  struct Shared {
    float low_rank[512];
  };

  DEVICE void add(Shared& shared, const AdapterPair& pair, int32_t adapter, int32_t expert,
                  const T* x, T* out) const {
    const int ranks = adapter < 0 ? 0 : pair.rank;
    for (int rank = warp(); rank < ranks; rank += warps()) {
      const T* a = matrix_of<T>(pair.a, adapter, expert) + rank * pair.a.row_stride;
      float sum = 0;
#pragma unroll 2
      for (int c = lane(); c < deltas.columns; c += device::kWarp) {
        sum = device::fma(load_float(a + c), load_float(x + c), sum);
      }
      sum = lanes_sum<device::kWarp>(sum);
      if (lane() == 0) shared.low_rank[rank] = sum;
    }
    device::barrier();
    for (int c = device::thread(); c < deltas.width; c += kThreads) {
      const T* b = matrix_of<T>(pair.b, adapter, expert) + c * pair.b.row_stride;
      float sum = 0;
#pragma unroll 2
      for (int rank = 0; rank < ranks; ++rank) {
        sum = device::fma(load_float(b + rank), shared.low_rank[rank], sum);
      }
      store_float(out + c,
                  device::fma(sum, deltas.scale, deltas.for_down ? load_float(out + c) : 0));
    }
    device::barrier();
  }

  DEVICE void operator()(Shared& shared) const {
    await_inputs();
    const Run run = find_run(device::block());
    if (run.expert < 0) return;
    const int count = device::count_lanes(device::ballot(run.exists));
    for (int i = 0; i < count; ++i) {
      const int32_t adapter = device::shuffle(run.adapter, i);
      const T* x = row_of<T>(deltas.input, device::shuffle(run.input_row, i));
      T* out = row_of<T>(deltas.out, device::shuffle(run.out_row, i));
#pragma unroll 1
      for (int p = 0; p < deltas.pair_count; ++p) {
        add(shared, deltas.pairs[p], adapter, run.expert, x, out + p * deltas.width);
      }
    }
  }
};

bool suits_tiles(const Deltas& deltas) {
  bool suits = deltas.type != Float::f32 && wide_rows(deltas.type, deltas.input) &&
               wide_rows(deltas.type, deltas.out, deltas.width);
  for (int p = 0; p < deltas.pair_count; ++p) {
    const AdapterPair& pair = deltas.pairs[p];
    suits &= pair.rank <= TiledDeltas<F16>::kMaxRank && rows_start_on(16, pair.a, deltas.columns) &&
             rows_start_on(8, pair.b, pair.rank);
  }
  return suits;
}

}  // namespace

void launch(const Deltas& deltas, const Routing& routing, const Plan& plan, Context& context) {
  const DeltaKernel common{{}, deltas, routing, plan};
  const int64_t runs = plan.runs.capacity;
  if (!suits_tiles(deltas)) {
    return with_type(deltas.type, [&](auto element) {
      using Simple = SimpleDeltas<decltype(element)>;
      device::launch(Simple{common}, runs, Simple::kThreads, context);
    });
  }
  with_half_type(deltas.type, [&](auto element) {
    using Tiled = TiledDeltas<decltype(element)>;
    // A pair is shared only while a part's expand stays at least as large as the shrink it repeats.
    const int64_t room = Tiled::kResidentBlocks * sm_count(context) / runs;
    const int64_t in_pair = clamp<int64_t>(
        room / deltas.pair_count, 1, max<int64_t>(deltas.width / max(deltas.columns, 512), 1));
    const int64_t steps = deltas.pair_count * ceil_div(deltas.width, Tiled::kStep);
    const int64_t part_steps = room < 2 ? steps : ceil_div(steps, in_pair * deltas.pair_count);
    const int64_t parts = ceil_div(steps, part_steps);
    device::launch(Tiled{common, Divisor(parts), int32_t(part_steps), room > 0}, runs * parts,
                   Tiled::kThreads, context);
  });
}

}  // namespace llm_kernels
