// The host side of Hopper's product.
#include <algorithm>
#include <array>
#include <map>

#include "portable/linear/formats.h"
#include "sm90/product_kernel.h"
#include "sm90/product_rule.h"

namespace llm_kernels {

ProductParams::ProductParams(const Product& given, const ProductPlan& chosen,
                             const Context& context)
    : plan(chosen), layout(given.weight, chosen), product(given), input{} {
  const Weight& weight = product.weight;
  const ProductShape shape{weight.format, plan.tokens};
  grouped = product.groups.tiles, gathers = product.groups.input_rows;
  gated = product.gate != Gate::none;
  cluster_blocks = Divisor(plan.cluster_blocks());
  band_tiles = Divisor(band_height(product, plan));
  band_items = Divisor(band_tiles.value() * row_sets(product, plan));
  tokens = product.tokens;
  boxes = box_count(product, plan), split_boxes = ceil_div(boxes, plan.splits);
  if (plan.splits > 1) product.groups.counter = nullptr;

  const int halves = gated ? 2 : 1, input_size = weight.is_fp8() ? 1 : 2;
  width = width_of(weight, product.gate), block_width = plan.rows / halves,
  slab_width = kSlabRows / halves;
  scales_sums = !context.batch_invariant && weight.group_shift >= 7;
  const InputScales& scales = product.input_scales;
  scales_in_fours = !grouped && scales.token_stride == 1 &&
                    aligned(16, sizeof(float), scales.data, scales.group_stride);
  input_bytes = weight.columns * input_size;
  weights = TensorMap<4>(static_cast<const uint8_t*>(weight.codes),
                         weight.is_4_bit() ? round_up(weight.columns, kRun) / 2 : input_bytes,
                         {{width, weight.row_bytes, slab_width},
                          {halves, width * weight.row_bytes, halves},
                          {weight.experts, weight.expert_bytes, 1}},
                         context, shape.box_bytes());

  const int64_t stride = product.input.stride * input_size;
  input_stride = stride / 16;
  piece_tokens = grouped ? min(plan.tokens / 2, 32) : plan.tile_tokens / plan.sharers;
  if (!gathers) {
    input = TensorMap<2>(static_cast<const uint8_t*>(product.input.data), input_bytes,
                         {{tokens, stride, piece_tokens}}, context);
  }

  weight_policy = band_tiles.value() == 1 ? kEvictFirst : kEvictNormal;
  // About what memory delivers to an SM while a small kernel runs.
  constexpr int kPrefetchBytes = 64 * 1024;
  const bool known = !grouped || product.groups.settled;
  prefetch_bytes = known && device::launches_early(context) ? kPrefetchBytes / plan.rows : 0;
}

void launch_planned(const Product& product, const ProductPlan& plan, Context& context) {
  if (product.weight.is_4_bit()) return launch_4_bit_product(product, plan, context);
  if (product.weight.is_fp8()) return launch_fp8_product(product, plan, context);
  launch_plain_product(product, plan, context);
}

// The rule takes several microseconds, and an engine has few sizes.
static ProductPlan plan_for(const Product& product, const Context& context) {
  constexpr size_t kMaxRemembered = 4096;
  const Weight& weight = product.weight;
  const std::array<int64_t, 11> sizes{product.tokens,           weight.rows,
                                      weight.columns,           weight.experts,
                                      int(weight.format),       weight.group_shift,
                                      int(product.gate),        product.groups.tile_tokens,
                                      product.groups.max_tiles, context.device,
                                      context.batch_invariant};
  static thread_local std::map<decltype(sizes), ProductPlan> plans;
  if (const auto found = plans.find(sizes); found != plans.end()) return found->second;
  if (plans.size() == kMaxRemembered) plans.clear();
  return plans[sizes] =
             ProductRule(product, device::traits(context), context.batch_invariant).best();
}

int sm90_tile_tokens(const Weight&, double mean_tokens) {
  // Room for nearly every expert's tokens, were they drawn at random.
  const double most = mean_tokens + 2 * std::sqrt(mean_tokens);
  return 1 << clamp(ceil_log2(int64_t(most)), 4, 8);
}

bool launch_product_sm90(const Product& product, Context& context) {
  const Weight& weight = product.weight;
  // Each half of a slab has one scale.
  if (weight.format == WeightFormat::fp8_blocks && product.gate != Gate::none && weight.rows % 64)
    return false;
  // A gather copies whole chunks of 16 bytes, and counts them in 32 bits.
  const int chunk = weight.is_fp8() ? 16 : 8;
  if (product.groups.input_rows &&
      (weight.columns % chunk || product.input.stride / chunk > UINT32_MAX / product.tokens))
    return false;
  // Bytes along a row, and from one to the next, count in 31 bits.
  if (std::max({weight.columns, product.input.stride, product.out.stride, weight.scale_group_stride,
                weight.zero_group_stride}) >= 1 << 29)
    return false;
  launch_planned(product, plan_for(product, context), context);
  return true;
}

}  // namespace llm_kernels
