// Chooses the plan of Hopper's product from the sizes alone, by an estimate of each plan's cycles.
#pragma once

#include <cmath>

#include "ptx/mbarrier.h"
#include "sm90/product_plan.h"

namespace llm_kernels {

class ProductRule {
 public:
  ProductRule(const Product& product, const device::Traits& gpu, bool batch_invariant)
      : product_(product), gpu_(gpu), batch_invariant_(batch_invariant) {}

  ProductPlan best() const {
    ProductPlan chosen{};
    float least = INFINITY;
    each_plan([&](const ProductPlan& plan) {
      if (const float cost = cycles(plan); cost < least) least = cost, chosen = plan;
    });
    return chosen;
  }

  // Calls visit(plan) for each plan that can run. Parts and splits change the order of the sums.
  template <class Visit>
  void each_plan(Visit visit) const {
    for (int tokens = 16; tokens <= 256; tokens *= 2) {
      const int tile = grouped() ? product_.groups.tile_tokens
                                 : ceil_div(product_.tokens, ceil_div(product_.tokens, tokens));
      if (tile > tokens || (tokens > 16 && tile <= tokens / 2)) continue;
      if (!grouped() && tokens < 128 && product_.tokens > 4 * tokens) continue;
      const ProductShape shape{product_.weight.format, tokens};
      const bool divides = tokens < 256 && !batch_invariant_;
      const int fewest_slabs = shape.tokens_left() && tokens == 256 ? 2 : 1;
      for (int slabs = fewest_slabs; slabs <= shape.max_boxes(); ++slabs) {
        const bool has_parts = divides && !shape.tokens_left() && !has_short_experts();
        const int most_parts = has_parts ? shape.max_boxes() / slabs : 1;
        for (int parts = 1; parts <= most_parts; ++parts) {
          for (int sharers = 1; sharers <= (grouped() || tokens < 64 ? 1 : 2); ++sharers) {
            for (int splits = 1; splits <= (divides ? kMaxCluster / sharers : 1); ++splits) {
              ProductPlan plan{
                  tokens, int(round_up(tile, 8 * sharers)), slabs, slabs * kSlabRows, parts, splits,
                  sharers};
              if (complete(plan)) visit(plan);
              if (!shape.tokens_left() || tokens > 128 || slabs != 2 || product_.gate != Gate::none)
                continue;
              plan.rows = kSlabAndAHalf;
              if (complete(plan)) visit(plan);
            }
          }
        }
      }
    }
  }

  // The numbers are fitted to the times of 14,000 plans for 500 sizes on an H100. There and on an
  // H200, the plan of least estimate is 1.4% slower than the best on average.
  float cycles(const ProductPlan& plan) const {
    const Weight& weight = product_.weight;
    const ProductShape shape{weight.format, plan.tokens};
    const float places = product_.tokens, all_experts = weight.experts;
    const float experts = grouped() ? all_experts * (1 - std::exp(-places / all_experts)) : 1;
    const float tiles = grouped() ? max(experts, places / plan.tile_tokens)
                                  : ceil_div(product_.tokens, plan.tile_tokens);
    const float count = places / tiles;
    const float grain = shape.tokens_left() ? 128 : plan.tokens >= 128 ? 32 : plan.tokens;
    const float width = max(std::ceil(count / grain) * grain, min(plan.tokens, 64) * 1.f);

    // For one box of each slab: the tensor cores, one consumer's own instructions, the way into the
    // SM, and the latency that the ring covers.
    const float steps = 4 * shape.inputs_per_box(), boxes = split_boxes(plan);
    const float tensor =
        plan.rows * steps / kSlabRows * max(width / 2, shape.is_4_bit() ? 40.f : 23.f);
    const bool reads_scales = weight.format == WeightFormat::fp8_blocks && !shape.tokens_left();
    const float own = (shape.is_4_bit() ? 39 : 62) + width * (reads_scales ? 0.75f : 0.13f);
    const float serial = own * steps / plan.parts;
    const float loads = (plan.slabs * kSlabRows * shape.box_bytes() + steps * 32 * count) / 75;
    const float share = tiles * row_sets(product_, plan) / resident_clusters(plan);
    const float waves = grouped() ? max(1.f, share + 0.5f) : std::ceil(share);
    const bool refills = plan.stages * plan.parts < boxes * waves;
    const float ring = refills ? 1760 / ((plan.stages - 0.9f) * plan.parts) : 0;
    const float box = slower(slower(tensor, serial), slower(loads, ring));

    const float edges = 675 + 6.7f * width + (plan.parts > 1) * 80;
    const float on_sm = waves * (round_up(boxes, plan.parts) * box + edges);
    const float bytes =
        experts * weight.rows * weight.columns * shape.box_bytes() / shape.box_columns();
    const float memory =
        bytes / 1560 *
        (1 + 3.f / (plan.parts * shape.box_bytes()) + (tiles > 1.2f * experts) * 0.1f);
    return slower(on_sm, memory) + (plan.splits > 1) * (390 + 11.2f * width * plan.slabs) +
           (plan.sharers > 1) * 240 + (plan.cluster_blocks() > 2) * 230;
  }

 private:
  // Of two things that mostly overlap.
  static float slower(float a, float b) { return std::sqrt(std::hypot(a * a, b * b)); }

  bool grouped() const { return product_.groups.tiles != nullptr; }

  // Parts would exchange their sums every few boxes, which the estimate misses: on an H200 it
  // cost bf16 experts up to 3%.
  bool has_short_experts() const { return grouped() && product_.weight.columns < 1024; }

  int split_boxes(const ProductPlan& plan) const {
    return ceil_div(box_count(product_, plan), plan.splits);
  }

  int64_t items(const ProductPlan& plan) const {
    const int64_t tiles =
        grouped() ? product_.groups.max_tiles : ceil_div(product_.tokens, plan.tile_tokens);
    return round_up(tiles, band_height(product_, plan)) * row_sets(product_, plan);
  }

  // A cluster lies within a GPC. Those have up to 18 SMs, and all but a few at least 16.
  int resident_clusters(const ProductPlan& plan) const {
    const int blocks = plan.cluster_blocks();
    return blocks > 2 ? gpu_.cores / 18 * (16 / blocks) : gpu_.cores / blocks;
  }

  // Sets the clusters and stages, if the plan can run. Splits need all their clusters at once.
  bool complete(ProductPlan& plan) const {
    const int boxes = split_boxes(plan), resident = resident_clusters(plan);
    if (boxes * (plan.splits - 1) >= box_count(product_, plan) || plan.parts > boxes) return false;
    const int64_t all = items(plan);
    if (plan.splits > 1 && all > resident) return false;
    plan.clusters = min<int64_t>(all, resident);
    plan.stages = 0;
    const ProductLayout layout(product_.weight, plan);
    const int header = ProductShape{product_.weight.format, plan.tokens}.header_bytes();
    const int fitting = (int(gpu_.shared_bytes) - 1 - header - layout.bytes) / layout.stage_bytes;
    const int64_t needed = ceil_div(boxes, plan.parts) * ceil_div(all, plan.clusters);
    plan.stages = min<int64_t>(min(fitting, kMaxStages), max<int64_t>(needed, 2));
    return plan.stages >= 2;
  }

  const Product& product_;
  const device::Traits& gpu_;
  const bool batch_invariant_;
};

}  // namespace llm_kernels
