// The host side of Hopper's product.
#include <algorithm>

#include "sm90/product_kernel.h"
#include "sm90/product_rule.h"

namespace llm_kernels {

ProductParams product_params(const Product& product, const ProductPlan& plan,
                             const Context& context) {
  const Weight& weight = product.weight;
  const ProductShape shape{weight.format, plan.tokens};
  const int halves = product.gate == Gate::none ? 1 : 2, width = weight.rows / halves;
  const int64_t input_size = weight.is_fp8() ? 1 : 2;
  const int64_t row_bytes =
      weight.is_4_bit() ? round_up(weight.columns, kRun) / 2 : weight.columns * input_size;
  const TensorMap<4> weights(static_cast<const uint8_t*>(weight.codes), row_bytes,
                             {{width, weight.row_bytes, kSlabRows / halves},
                              {halves, width * weight.row_bytes, halves},
                              {weight.experts, weight.experts > 1 ? weight.expert_bytes : 0, 1}},
                             context, shape.box_bytes());
  TensorMap<2> input{};
  const bool grouped = product.groups.tiles != nullptr;
  const int piece = grouped ? min(plan.tokens / 2, 32) : plan.tile_tokens / plan.sharers;
  const int stride = product.input.stride * input_size;
  if (!product.groups.input_rows) {
    input =
        TensorMap<2>(static_cast<const uint8_t*>(product.input.data), weight.columns * input_size,
                     {{product.tokens, product.tokens > 1 ? stride : 0, piece}}, context);
  }
  const int token_tiles = ceil_div(product.tokens, plan.tile_tokens),
            boxes = box_count(product, plan);
  const bool in_bands = grouped ? plan.tokens >= 128 : token_tiles > 1;
  ProductParams params{weights,
                       input,
                       plan,
                       ProductLayout(weight, plan),
                       Divisor(plan.cluster_blocks()),
                       Divisor(row_sets(product, plan)),
                       in_bands ? KNOB(band, 8) : 1,
                       token_tiles,
                       boxes,
                       int(ceil_div(boxes, plan.splits)),
                       width,
                       kSlabRows / halves,
                       piece,
                       int(weight.columns * input_size),
                       uint32_t(stride / 16),
                       KNOB(prefetch, 0) * 1024 / (plan.slabs * kSlabRows * shape.box_bytes()),
                       product.groups.input_rows && KNOB(fence, 1),
                       product};
  if (plan.splits > 1 || !KNOB(counter, 1)) params.product.groups.counter = nullptr;
  return params;
}

void launch_planned(const Product& product, const ProductPlan& plan, Context& context) {
  if (product.weight.is_4_bit()) return launch_4_bit_product(product, plan, context);
  if (product.weight.is_fp8()) return launch_fp8_product(product, plan, context);
  launch_plain_product(product, plan, context);
}

int sm90_tile_tokens(const Weight&, double mean_tokens) {
  // Room for nearly every expert's tokens, were they drawn at random.
  const double most = mean_tokens + 2 * std::sqrt(mean_tokens);
  return 1 << clamp(ceil_log2(int64_t(most)), 4, 8);
}

bool launch_product_sm90(const Product& product, Context& context) {
  const Weight& weight = product.weight;
  // A warp's 16 rows have one scale.
  if (weight.format == WeightFormat::fp8_blocks && product.gate != Gate::none && weight.rows % 32)
    return false;
  // A gather copies whole chunks of 16 bytes, and counts them in 32 bits.
  const int chunk = weight.is_fp8() ? 16 : 8;
  if (product.groups.input_rows &&
      (weight.columns % chunk || product.input.stride / chunk > UINT32_MAX / product.tokens))
    return false;
  // Bytes along a row, and from one to the next, count in 31 bits.
  if (std::max({weight.columns, product.input.stride, weight.scale_group_stride,
                weight.zero_group_stride}) >= 1 << 29)
    return false;
  const ProductPlan plan =
      ProductRule(product, device::traits(context), context.batch_invariant).best();
  launch_planned(product, plan, context);
  return true;
}

}  // namespace llm_kernels
