// Threads take tiles of the output. Each activation is x times a share from 0 to 1.
#include "launch/activation.h"

#include "dispatch.h"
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

template <class Share>
void gate_all(const GatedArgs& args, Share share) {
  parallel_tiles(args.outer.rows, args.width, kCost, [&](const Tile& tile) {
    with_type(args.type, [&](auto element) { gate_tile<decltype(element)>(args, tile, share); });
  });
}

}  // namespace

template <>
void run(const GatedArgs& args, Context&) {
  switch (args.activation) {
    case Activation::silu:
      return gate_all(args, [](F32 x) { return sigmoid(x); });
    case Activation::gelu:
      return gate_all(args, [](F32 x) { return normal_cdf(x); });
    case Activation::gelu_tanh:
      // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel in the negative tail.
      constexpr float kLinear = 1.595769122f, kCubic = kLinear * 0.044715f;  // sqrt(8 / pi)
      return gate_all(args, [](F32 x) { return sigmoid(x * (kLinear + kCubic * x * x)); });
  }
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA

LLM_KERNELS_LAUNCH(GatedArgs)
