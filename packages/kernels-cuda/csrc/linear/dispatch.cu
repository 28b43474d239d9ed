// Which kernel takes a product.
#include "launch/activation.h"
#include "linear/formats.h"
#include "linear/gate.h"
#include "linear/kernels.h"
#include "linear/staging.h"
#include "portable/early_launch.h"

namespace llm_kernels {
namespace {

// Plain weights go to cuBLAS above this many tokens. On an H200 it is about as fast at 64, and up
// to a quarter faster at 128, but a gate then takes another launch.
constexpr int kMaxPlainTokensSm90 = 64, kMaxGatedTokensSm90 = 128;
// Elsewhere we keep only what the weights' bytes bound. No such card was measured.
constexpr int kMaxPlainTokens = 16;

bool has_sm90(const Context& context) {
  return launch_product_sm90 && device::traits(context).sm90a;
}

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

bool suits_cublas(const LinearArgs& args, const Context& context) {
  const Weight& weight = args.weight;
  if (weight.format != WeightFormat::plain || weight.columns == 0 || context.batch_invariant) {
    return false;
  }
  const int most = !has_sm90(context)        ? kMaxPlainTokens
                   : args.gate == Gate::none ? kMaxPlainTokensSm90
                                             : kMaxGatedTokensSm90;
  return args.tokens > most || !suits_tiles(weight, args.gate, args.type);
}

void launch_cublas(const LinearArgs& args, Context& context) {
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

bool suits_tiles(const Weight& weight, Gate gate, Float type) {
  const auto scales_on = [&](int bytes, int element) {
    return aligned(bytes, element, weight.scales, weight.scale_expert_stride,
                   weight.scale_group_stride);
  };
  if (type == Float::f32 || weight.columns == 0 || width_of(weight, gate) % 8 != 0 ||
      !aligned(16, 1, weight.codes, weight.expert_bytes, weight.row_bytes)) {
    return false;
  }
  if (weight.is_fp8()) return weight.fp8 == Fp8::e4m3fn;
  if (weight.format == WeightFormat::int4) {
    return weight.scales_type != Float::f32 && scales_on(16, 2);
  }
  return weight.format == WeightFormat::plain || scales_on(8, 1);
}

int tile_tokens_for(const Weight& weight, double mean_tokens, const Context& context) {
  return (has_sm90(context) ? sm90_tile_tokens : mma_tile_tokens)(weight, mean_tokens);
}

void launch(const Product& product, Context& context) {
  if (try_streamed(product, product.weight.is_fp8(), context)) return;
  if (has_sm90(context) && launch_product_sm90(product, context)) return;
  launch_product_mma(product, context);
}

void launch(const LinearArgs& args, Context& context) {
  Product product{args.out, args.input, args.input_scales, args.tokens, args.weight};
  product.bias = {const_cast<void*>(args.bias), 0};
  product.gate = args.gate;
  product.type = args.type;
  if (try_streamed(product, args.quantised, context)) return;
  if (suits_cublas(args, context)) return launch_cublas(args, context);
  launch(AnyProduct{product, args.quantised, args.tokens}, context);
}

}  // namespace llm_kernels
