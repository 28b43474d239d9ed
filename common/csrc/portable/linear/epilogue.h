// From a product's fp32 sums to its result.
#pragma once

#include "portable/linear/formats.h"
#include "portable/linear/gate.h"
#include "portable/linear/product.h"

namespace llm_kernels {

// The places that a block or a warp works on.
struct Places {
  int expert, first, count;  // `count` may be 0 or less
};

// Part `part` of tile `tile`, where a part has up to `height` places. A linear layer's tiles have
// one part.
DEVICE Places places_of(const Product& product, int tile, int part, int height) {
  const Groups& groups = product.groups;
  if (!groups.tiles) return {0, tile * height, min(int(product.tokens) - tile * height, height)};
  if (tile >= *groups.tile_count) return {};
  const ExpertTile whole = groups.tiles[tile];
  return {whole.expert, whole.first + part * height, min(whole.count - part * height, height)};
}

DEVICE int row_at(const int32_t* rows, int place) { return rows ? rows[place] : place; }

// The sum of part(i) from `first` to `end`, in that order.
template <class Part>
DEVICE Pack<float, 4> add_quads(int first, int end, Part part) {
  float total[4] = {};
#pragma unroll 4
  for (int n = first; n < end; ++n) {
    const Pack<float, 4> quad = part(n);
#pragma unroll
    for (int i = 0; i < 4; ++i) total[i] += quad[i];
  }
  return Pack<float, 4>::round(total);
}

// Writes N columns of a place's result. sums_of(half) gives their sums as a Pack of floats, with
// half 1 for a gate's second rows. Those have every scale applied but that of an fp8 row.
template <class T, int N, class SumsOf>
DEVICE void write_result(const Product& product, int expert, int place, int column,
                         SumsOf sums_of) {
  const Weight& weight = product.weight;
  const int out_row = row_at(product.groups.out_rows, place);
  const auto values_of = [&](int half) INLINED {
    const int row = half * int(weight.rows / 2) + column;
    Pack<float, N> sums = sums_of(half);
    if (weight.format == WeightFormat::fp8) {
      const float* scales = static_cast<const float*>(weight.scales) +
                            expert * weight.scale_expert_stride + row * weight.scale_row_stride;
      sums = Pack<float, N>::of([&](int i) {
        return device::unfused_product(sums[i], scales[i * weight.scale_row_stride]);
      });
    }
    const auto bias =
        Pack<T, N>::load_or_zeros(row_of<T>(product.bias, expert) + row, product.bias.data);
    return Pack<T, N>::of([&](int i) { return sums[i] + bias[i]; });
  };
  Pack<T, N> result = values_of(0);
  if (product.gate != Gate::none) result = gated(product.gate, result, values_of(1));
  result.store(row_of<T>(product.out, out_row) + column);
}

}  // namespace llm_kernels
