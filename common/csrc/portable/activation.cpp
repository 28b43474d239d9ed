#include "portable/activation.h"

#include "portable/indexing.h"

namespace llm_kernels {
namespace {

// A thread makes one pack. The narrow path chooses its activation at run time.
template <class T, int N, Activation kActivation>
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
    await_inputs_alone<128>(gates, ups, out);

    const auto gate = Pack<T, N>::load(gates), up = Pack<T, N>::load(ups);
    device::keep_load_order();
    gated(N == 1 ? args.activation : kActivation, gate, up).store(out);
  }
};

}  // namespace

void launch(const GatedArgs& args, Context& context) {
  const bool wide = wide_rows(args.type, args.out, args.width) && wide_rows(args.type, args.input);
  with_pack(args.type, wide, [&](auto element, auto count) {
    constexpr int N = decltype(count)::value;
    const auto run = [&](auto activation) {
      constexpr Activation kActivation = N == 1 ? Activation::silu : Activation(int(activation));
      using Chosen = Gated<decltype(element), N, kActivation>;
      const RowGrid grid(args.outer.rows, args.width / N, Chosen::kThreads);
      launch_rows(Chosen{{}, args, grid, RowFinder(args.outer)}, context);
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
