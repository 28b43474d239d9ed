// Threads take tiles of the output. Each activation is x times a share from 0 to 1.
#include "kernels/activation.h"

#include "dispatch.h"
#include "kernels/fp8.h"
#include "launch/activation.h"
#include "simd/functions.h"
#include "threads.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {
namespace {

// An exponential and a division cost about as much as streaming this many elements.
constexpr int64_t kCost = 4;

// The activation has a pass of its own: in one long loop, too few iterations would overlap.
template <class T, class Share>
void gate_tile(const GatedArgs& args, const Tile& tile, Share share) {
  T activated[kTileColumns];
  for (int64_t row = tile.first_row; row < tile.end_row; ++row) {
    const T* gate = row_of<T>(args.input, args.outer, row) + tile.first_column;
    const T* up = gate + args.width;
    T* out = row_of<T>(args.out, args.outer, row) + tile.first_column;
    for_lanes(tile.columns, [&](int64_t i, auto count) {
      const F32 x = load(gate + i, count);
      store(activated + i, x * share(x));
    });
    for_lanes(tile.columns, [&](int64_t i, auto count) {
      store(out + i, load(activated + i) * load(up + i, count), count);
    });
  }
}

void gate(const GatedArgs& args, const Tile& tile) {
  const auto with = [&](auto share) {
    with_type(args.type, [&](auto element) { gate_tile<decltype(element)>(args, tile, share); });
  };
  switch (args.activation) {
    case Activation::silu:
      return with([](F32 x) { return sigmoid(x); });
    case Activation::gelu:
      return with([](F32 x) { return normal_cdf(x); });
    case Activation::gelu_tanh:
      // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel in the negative tail.
      constexpr float kLinear = 1.595769122f, kCubic = kLinear * 0.044715f;  // sqrt(8 / pi)
      return with([](F32 x) { return sigmoid(x * (kLinear + kCubic * x * x)); });
  }
}

// gpt-oss's form. Each clamp keeps a NaN.
void clamped_gate(const GatedArgs& args, const Tile& tile) {
  with_type(args.type, [&](auto element) {
    using T = decltype(element);
    const F32 limit = splat(kOaiLimit);
    for (int64_t row = tile.first_row; row < tile.end_row; ++row) {
      const T* gate = row_of<T>(args.input, args.outer, row) + tile.first_column;
      T* out = row_of<T>(args.out, args.outer, row) + tile.first_column;
      for_lanes(tile.columns, [&](int64_t i, auto count) {
        const F32 g = min(limit, load(gate + i, count));
        const F32 u = max(-limit, min(limit, load(gate + args.width + i, count)));
        store(out + i, g * sigmoid(kOaiAlpha * g) * (u + 1.0f), count);
      });
    }
  });
}

}  // namespace

void apply_gate(Gate kind, const Matrix& out, const Matrix& input, int64_t rows, int64_t width,
                Float type) {
  const Activation activation = kind == Gate::gelu        ? Activation::gelu
                                : kind == Gate::gelu_tanh ? Activation::gelu_tanh
                                                          : Activation::silu;
  const GatedArgs args = {{out.data, out.stride, 0, 0},
                          {input.data, input.stride, 0, 0},
                          {rows, 1, 1},
                          width,
                          type,
                          activation};
  const auto body = kind == Gate::swigluoai ? clamped_gate : gate;
  parallel_tiles(rows, width, kCost, [&](const Tile& tile) { body(args, tile); });
}

template <>
void run(const GatedArgs& args, Context&) {
  parallel_tiles(args.outer.rows, args.width, kCost, [&](const Tile& tile) { gate(args, tile); });
}

// A task is about a tile's width of whole groups in one row. With a stride of 0, every row passes
// through the thread's scratch.
template <>
void run(const SiluFp8Args& args, Context& context) {
  const int64_t size = args.group_size, groups = args.columns / size;
  const int64_t each = min(max(kTileColumns / size, 1), groups), across = ceil_div(groups, each);
  const auto task = [&](int64_t i, void* scratch) {
    const int64_t row = i / across, first = i % across * each, count = min(each, groups - first);
    const Rows input = {args.input.data, args.input.stride, 0, 0};
    const GatedArgs gated = {{scratch, 0, 0, 0}, input,     {args.rows, 1, 1},
                             args.columns,       args.type, Activation::silu};
    const int64_t end = (first + count) * size;
    for (int64_t column = first * size; column < end; column += kTileColumns) {
      gate(gated, {row, row + 1, column, min(kTileColumns, end - column)});
    }
    Fp8PerGroupArgs quant = args;
    quant.input = {scratch, 0};
    quantise_groups(quant, {row, row + 1, first, count});
  };
  parallel_with_scratch(args.rows * across, (kCost + 1) * args.columns / across,
                        args.columns * sizeof(float), context, task);
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA

LLM_KERNELS_LAUNCH(GatedArgs)
LLM_KERNELS_LAUNCH(SiluFp8Args)
