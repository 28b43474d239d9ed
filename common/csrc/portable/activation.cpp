#include "portable/activation.h"

#include "portable/indexing.h"

namespace llm_kernels {
namespace {

// A thread makes kDepth packs of one row. The narrow path chooses its activation at run time.
template <class T, int N, Activation kActivation, int kDepth>
struct Gated : Kernel {
  static constexpr int kThreads = 256;
  GatedArgs args;
  RowGrid grid;
  RowFinder rows;

  DEVICE void operator()(Shared&) const {
    const auto [row, item] = grid.place(device::block());
    const RowFinder::Place place = rows.find(row);
    const T* gates = place.in<T>(args.input) + item * N;
    const T* ups = gates + args.width;
    T* out = place.in<T>(args.out) + item * N;
    if (!grid.holds(row, item)) return;
    const int reach = int(least<int64_t>(grid.items - item, INT32_MAX)), step = grid.span();
    await_inputs(gates, ups, out);

    Pack<T, N> gate[kDepth], up[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      gate[i] = Pack<T, N>::load_or_zeros(gates + i * step * N, i == 0 || i * step < reach);
      up[i] = Pack<T, N>::load_or_zeros(ups + i * step * N, i == 0 || i * step < reach);
    }
    device::keep_load_order();
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (i > 0 && i * step >= reach) break;
      gated(N == 1 ? args.activation : kActivation, gate[i], up[i]).store(out + i * step * N);
    }
  }
};

}  // namespace

void launch(const GatedArgs& args, Context& context) {
  const bool wide = wide_rows(args.type, args.out, args.width) && wide_rows(args.type, args.input);
  with_pack(args.type, wide, [&](auto element, auto count) {
    constexpr int N = decltype(count)::value;
    const auto run = [&](auto activation) {
      constexpr Activation kActivation = N == 1 ? Activation::silu : Activation(int(activation));
      const auto go = [&](auto depth) {
        const RowGrid grid(args.outer.rows, args.width / N, TUNE(threads, 256), depth);
        launch_rows(
            Gated<decltype(element), N, kActivation, depth>{{}, args, grid, RowFinder(args.outer)},
            context);
      };
      TUNE(depth, 1) == 1 ? go(Int<1>{}) : go(Int<2>{});
    };
    switch (args.activation) {
      case Activation::silu:
        return run(Int<int(Activation::silu)>{});
      case Activation::gelu:
        return run(Int<int(Activation::gelu)>{});
      case Activation::gelu_tanh:
        return run(Int<int(Activation::gelu_tanh)>{});
    }
  });
}

}  // namespace llm_kernels
