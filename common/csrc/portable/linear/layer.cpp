#include "portable/linear/layer.h"

#include "launch/activation.h"
#include "portable/early_launch.h"
#include "portable/linear/gate.h"
#include "portable/linear/staging.h"

namespace llm_kernels {
namespace {

// gpt-oss's gate, which GatedArgs lacks. A thread takes an element.
template <class T>
struct OaiGate : Kernel {
  static constexpr int kThreads = 256;
  Matrix out, input;
  int width, row_blocks;

  DEVICE void operator()(Shared&) const {
    const int row = device::block() / row_blocks;
    const int column = device::block() % row_blocks * kThreads + device::thread();
    await_inputs();
    if (column >= width) return;
    const T* from = row_of<T>(input, row) + column;
    gated(Gate::swigluoai, Pack<T, 1>::load(from), Pack<T, 1>::load(from + width))
        .store(row_of<T>(out, row) + column);
  }
};

void launch_library(const LinearArgs& args, Context& context) {
  if (args.gate == Gate::none) return torch_linear(args, context);
  const int64_t rows = args.weight.rows, width = rows / 2;
  LinearArgs halves = args;
  halves.out = {context.scratch(args.tokens * rows * size_of(args.type)), rows};
  halves.gate = Gate::none;
  torch_linear(halves, context);
  if (args.gate != Gate::swigluoai) {
    const Outer outer{args.tokens, 1, 1};
    return launch(GatedArgs{as_rows(args.out), as_rows(halves.out), outer, width, args.type,
                            Activation(args.gate)},
                  context);
  }
  with_type(args.type, [&](auto element) {
    using Chosen = OaiGate<decltype(element)>;
    const int row_blocks = int(ceil_div(width, Chosen::kThreads));
    device::launch(Chosen{{}, args.out, halves.out, int(width), row_blocks},
                   args.tokens * row_blocks, Chosen::kThreads, context);
  });
}

}  // namespace

void launch_layer(const LinearArgs& args, const TiledKernels& kernels, int most_plain_tokens,
                  Context& context) {
  const Weight& weight = args.weight;
  if (weight.format == WeightFormat::plain && weight.columns > 0 && !context.batch_invariant &&
      (args.tokens > most_plain_tokens || !kernels.suit(weight, args.gate, args.type, context))) {
    return launch_library(args, context);
  }
  launch(AnyProduct{product_of(args), args.quantised, args.tokens}, kernels, context);
}

void launch(const LinearArgs& args, Context& context) {
  launch_layer(args, portable_tiles(), kMaxPlainTokens, context);
}

}  // namespace llm_kernels
