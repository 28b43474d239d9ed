#include "launch/lora.h"
#include "portable/collective.h"
#include "portable/experts/runs.h"
#include "portable/linear/gate.h"

namespace llm_kernels {
namespace {

// Any type and alignment. A block takes a run's places one by one: a warp for each rank, and then a
// thread for each column.
template <class T>
struct SimpleDeltas : DeltaKernel {
  static constexpr int kThreads = 256, kResidentBlocks = 4;
  struct Shared {
    float low_rank[2][kMaxRank];
  };

  DEVICE void add(Shared& shared, int32_t adapter, int32_t expert, const T* x, int32_t row) const {
    const auto rank_of = [&](int p) { return adapter < 0 ? 0 : deltas.pairs[p].rank; };
#pragma unroll 1
    for (int i = warp(); i < rank_of(0) + rank_of(1); i += warps()) {
      const int p = i >= rank_of(0), rank = i - p * rank_of(0);
      const AdapterStack& stack = deltas.pairs[p].a;
      const T* a = matrix_of<T>(stack, adapter, expert) + rank * stack.row_stride;
      float sum = 0;
#pragma unroll 2
      for (int c = lane(); c < deltas.columns; c += device::kWarp) {
        sum = device::fma(load_float(a + c), load_float(x + c), sum);
      }
      sum = lanes_sum<device::kWarp>(sum);
      if (lane() == 0) shared.low_rank[p][rank] = sum;
    }
    device::barrier();
    for (int c = device::thread(); c < deltas.width; c += kThreads) {
      const auto with_delta = [&](int p) {
        const AdapterStack& stack = deltas.pairs[p].b;
        const T* b = matrix_of<T>(stack, adapter, expert) + c * stack.row_stride;
        float sum = 0;
#pragma unroll 2
        for (int rank = 0; rank < rank_of(p); ++rank) {
          sum = device::fma(load_float(b + rank), shared.low_rank[p][rank], sum);
        }
        const float before = load_float(row_of<T>(deltas.sums, row) + p * deltas.width + c);
        return Pack<T, 1>::round({device::fma(sum, deltas.scale, before)});
      };
      Pack<T, 1> result = with_delta(0);
      if (deltas.is_gated()) result = gated(deltas.gate, result, with_delta(1));
      result.store(row_of<T>(deltas.out, row) + c);
    }
    device::barrier();
  }

  DEVICE void operator()(Shared& shared) const {
    await_inputs();
    const Run run = find_run(device::block());
    for (int i = 0; i < run.count; ++i) {
      add(shared, device::shuffle(run.adapter, i), run.expert, input_row<T>(run, i),
          out_row(run, i));
    }
  }
};

// The simple kernel shares nothing among a run's places, so each gets a block.
int one_place(const Routing&) { return 1; }

Matrix no_shrink(const Deltas&, const Plan&, Context&) { return {}; }

void shrink_and_expand(const Deltas& deltas, const Plan& plan, Matrix, Context& context) {
  launch_simple_deltas(deltas, plan, context);
}

}  // namespace

void launch_simple_deltas(const Deltas& deltas, const Plan& plan, Context& context) {
  with_type(deltas.type, [&](auto element) {
    using Simple = SimpleDeltas<decltype(element)>;
    device::launch(Simple{{{}, deltas, plan}}, plan.runs.capacity, Simple::kThreads, context);
  });
}

DeltaKernels portable_deltas() { return {one_place, no_shrink, shrink_and_expand}; }

}  // namespace llm_kernels
