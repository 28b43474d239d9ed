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

// Elements between the two passes: few, so that gate, up and out stream from memory side by side.
constexpr int64_t kChunk = 256;

// The activation has a pass of its own: in one long loop, too few iterations would overlap.
template <class T, class Activate>
void gate_tile(const GatedArgs& args, const Tile& tile, Activate activate) {
  alignas(F32) float activated[kChunk];
  for (int64_t row = tile.first_row; row < tile.end_row; ++row) {
    const T* gate = row_of<T>(args.input, args.outer, row) + tile.first_column;
    T* out = row_of<T>(args.out, args.outer, row) + tile.first_column;
    for (int64_t left = tile.columns; left > 0; left -= kChunk, gate += kChunk, out += kChunk) {
      const T* up = gate + args.width;
      for_lanes(min(left, kChunk), [&](int64_t i, auto count) {
        __builtin_prefetch(gate + i + 2 * kChunk);
        __builtin_prefetch(up + i + kChunk);
        __builtin_prefetch(out + i + kChunk);
        store(activated + i, rounded_to(T{}, activate(load(gate + i, count))));
      });
      for_lanes(min(left, kChunk), [&](int64_t i, auto count) {
        store(out + i, load(activated + i) * load(up + i, count), count);
      });
    }
  }
}

void gate(const GatedArgs& args, const Tile& tile) {
  const auto with = [&](auto activate) {
    with_type(args.type, [&](auto element) { gate_tile<decltype(element)>(args, tile, activate); });
  };
  switch (args.activation) {
    case Activation::silu:
      return with([](F32 x) { return times_sigmoid(x, x); });
    case Activation::gelu:
      return with([](F32 x) { return x * normal_cdf(x); });
    case Activation::gelu_tanh:
      // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel in the negative tail.
      constexpr float kLinear = 1.595769122f, kCubic = kLinear * 0.044715f;  // sqrt(8 / pi)
      return with([](F32 x) { return times_sigmoid(x, x * (kLinear + kCubic * x * x)); });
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
