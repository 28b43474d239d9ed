#include "portable/activation.h"

#include "portable/lean.h"

namespace llm_kernels {
namespace {

// A thread makes one pack.
template <class T, bool kAligned, Activation kActivation>
struct Gated : Kernel {
  static constexpr int kThreads = 256, N = kWide<T>;
  GatedArgs args;
  RowGrid grid;
  RowFinder rows;
  Apart<T, N> apart;

  DEVICE void operator()(Shared&) const {
    const auto [row, item] = grid.place(device::block());
    const RowFinder::Place place = rows.find(row);
    const int64_t column = kAligned ? item * N : item;
    const T* gates = place.in<T>(args.input) + column;
    const T* ups = gates + args.width;
    T* out = place.in<T>(args.out) + column;
    if (!grid.holds(row, item)) return;
    await_inputs(gates, ups, out);

    const auto gate = kAligned ? Pack<T, N>::load(gates) : apart.load(gates, true);
    const auto up = kAligned ? Pack<T, N>::load(ups) : apart.load(ups, true);
    device::keep_load_order();
    const auto product = gated(kActivation, gate, up);
    kAligned ? product.store(out) : apart.store(out, product);
  }
};

// For aligned rows at one stride.
template <class T, Activation kActivation>
struct LeanGated : Kernel {
  static constexpr int kThreads = kLeanThreads, N = kLeanElements;
  T* out;
  const T* input;
  uint32_t out_stride, input_stride;
  LeanGrid grid;

  DEVICE void operator()(Shared&) const {
    const auto [row, item, exists] = grid.place(kThreads);
    const T* gates = lean_row(input, row, input_stride) + item * N;
    T* own_out = lean_row(out, row, out_stride) + item * N;
    await_inputs(gates, own_out);
    const auto gate = Pack<T, N>::load(gates), up = Pack<T, N>::load(gates + grid.row_items * N);
    if (exists) gated(kActivation, gate, up).store(own_out);
  }
};

template <class Visit>
void with_activation(Activation activation, Visit visit) {
  switch (activation) {
    case Activation::silu:
      return visit(std::integral_constant<Activation, Activation::silu>{});
    case Activation::gelu:
      return visit(std::integral_constant<Activation, Activation::gelu>{});
    case Activation::gelu_tanh:
      return visit(std::integral_constant<Activation, Activation::gelu_tanh>{});
  }
}

template <class T, bool kAligned, Activation kActivation>
void launch_gated(const GatedArgs& args, Context& context) {
  if (kAligned && args.outer.middle == 1 && is_small(args.outer.rows * args.width, context) &&
      suits_lean(args.out.outer_stride, args.input.outer_stride)) {
    return launch_lean(LeanGated<T, kActivation>{{},
                                                 static_cast<T*>(args.out.data),
                                                 static_cast<T*>(args.input.data),
                                                 uint32_t(args.out.outer_stride),
                                                 uint32_t(args.input.outer_stride),
                                                 {args.outer.rows, args.width / kLeanElements}},
                       context);
  }
  using Chosen = Gated<T, kAligned, kActivation>;
  const Apart<T, Chosen::N> apart(args.width);
  const RowGrid grid(args.outer.rows, apart.items, Chosen::kThreads);
  launch_rows(Chosen{{}, args, grid, RowFinder(args.outer), apart}, context);
}

}  // namespace

void launch(const GatedArgs& args, Context& context) {
  const bool wide = wide_rows(args.type, args.out, args.width) && wide_rows(args.type, args.input);
  with_pack(args.type, wide, [&](auto element, auto count) {
    with_activation(args.activation, [&](auto activation) {
      launch_gated<decltype(element), (decltype(count)::value > 1), decltype(activation)::value>(
          args, context);
    });
  });
}

}  // namespace llm_kernels
