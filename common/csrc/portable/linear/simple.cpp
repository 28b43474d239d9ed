// The product of any shape and type. A warp takes one element of the result at a time, and its
// lanes share the columns, so a token's bits depend on nothing else.
#include "portable/collective.h"
#include "portable/indexing.h"
#include "portable/linear/codes.h"
#include "portable/linear/epilogue.h"

namespace llm_kernels {
namespace {

DEVICE float fp8_value(uint8_t code, Fp8 format) {
  return device::widen_f16(uint16_t(format == Fp8::e4m3fn
                                        ? widen_fp8x2<Fp8::e4m3fn>(code, false)
                                        : widen_fp8x2<Fp8::e4m3fnuz>(code, false)));
}

template <class T>
struct SimpleProduct : Kernel {
  static constexpr int kThreads = 256;
  Product product;
  int64_t width, elements;
  int tile_tokens;

  DEVICE float int4_value(uint32_t code, int expert, int row, int column) const {
    const Weight& weight = product.weight;
    const int group = column >> weight.group_shift;
    const int64_t at =
        expert * weight.scale_expert_stride + group * weight.scale_group_stride + row;
    const float scale = load_as(weight.scales_type, weight.scales, at);
    const int64_t word =
        expert * weight.zero_expert_stride + group * weight.zero_group_stride + row / 8;
    const uint32_t zeros = weight.zeros ? weight.zeros[word] : kDefaultZeros;
    return (int(code) - int(zeros >> row % 8 * 4 & 15)) * Pack<T, 1>::round({scale})[0];
  }

  // Without an fp8 row's scale.
  DEVICE float weight_at(int expert, int row, int column) const {
    const Weight& weight = product.weight;
    const uint8_t* codes = static_cast<const uint8_t*>(weight.codes) +
                           expert * weight.expert_bytes + row * weight.row_bytes;
    if (weight.format == WeightFormat::plain) {
      return load_float(reinterpret_cast<const T*>(codes) + column);
    }
    if (weight.format == WeightFormat::fp8) return fp8_value(codes[column], weight.fp8);
    const int64_t scales = expert * weight.scale_expert_stride;
    if (weight.format == WeightFormat::fp8_blocks) {
      const int64_t block = row / kFp8Block * weight.scale_row_stride +
                            column / kFp8Block * weight.scale_group_stride;
      return fp8_value(codes[column], weight.fp8) *
             static_cast<const float*>(weight.scales)[scales + block];
    }
    const int run = column / kRun, word = column % 8 / 2;
    const int nibble = column % kRun / 8 + column % 2 * 4;
    const uint32_t code = codes[run * 16 + word * 4 + nibble / 2] >> nibble % 2 * 4 & 15;
    if (weight.format == WeightFormat::int4) return int4_value(code, expert, row, column);
    const auto* exponents = static_cast<const uint8_t*>(weight.scales) + scales;
    return e2m1_values(code)[0] * e8m0_value(exponents[run * weight.scale_group_stride + row]);
  }

  DEVICE float input_at(int expert, int token, int column) const {
    const Weight& weight = product.weight;
    if (weight.is_fp8()) {
      const InputScales& scales = product.input_scales;
      const int group = weight.format == WeightFormat::fp8 ? 0 : column / kFp8Block;
      return fp8_value(row_of<uint8_t>(product.input, token)[column], weight.fp8) *
             scales.data[token * scales.token_stride + group * scales.group_stride];
    }
    if (weight.order) column = weight.order[expert * weight.order_expert_stride + column];
    if (!in_range(column, weight.columns)) return 0;
    return load_float(row_of<T>(product.input, token) + column);
  }

  DEVICE float dot(int expert, int token, int row) const {
    float sum = 0;
#pragma unroll 1
    for (int column = lane(); column < product.weight.columns; column += device::kWarp) {
      sum = device::fma(weight_at(expert, row, column), input_at(expert, token, column), sum);
    }
    return lanes_sum<device::kWarp>(sum);
  }

  DEVICE void operator()(Shared&) const {
    await_inputs();
    for (int64_t element = int64_t{device::block()} * warps() + warp(); element < elements;
         element += int64_t{device::blocks()} * warps()) {
      const int column = int(element % width), slot = int(element / width);
      const Places place = places_of(product, slot / tile_tokens, slot % tile_tokens, 1);
      if (place.count <= 0) continue;
      const int token = row_at(product.groups.input_rows, place.first);
      const float first = dot(place.expert, token, column);
      const float second =
          product.gate == Gate::none ? 0 : dot(place.expert, token, int(width) + column);
      if (lane() > 0) continue;
      write_result<T, 1>(product, place.expert, place.first, column,
                         [&](int half) { return Pack<float, 1>::round({half ? second : first}); });
    }
  }
};

}  // namespace

void launch_product_simple(const Product& product, Context& context) {
  const Groups& groups = product.groups;
  const int tile_tokens = groups.tiles ? groups.tile_tokens : 1;
  const int64_t width = width_of(product.weight, product.gate);
  const int64_t elements = (groups.tiles ? groups.max_tiles : product.tokens) * tile_tokens * width;
  with_type(product.type, [&](auto element) {
    using Chosen = SimpleProduct<decltype(element)>;
    const int64_t blocks = ceil_div(elements, Chosen::kThreads / device::traits(context).warp);
    device::launch(Chosen{{}, product, width, elements, tile_tokens},
                   clamp<int64_t>(blocks, 1, 32 * sm_count(context)), Chosen::kThreads, context);
  });
}

}  // namespace llm_kernels
