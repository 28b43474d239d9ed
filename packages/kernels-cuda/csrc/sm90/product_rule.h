// Chooses the plan of Hopper's product from the sizes.
#pragma once

#include <cmath>

#include "sm90/product_plan.h"

namespace llm_kernels {

class ProductRule {
 public:
  ProductRule(const Product& product, const device::Traits& gpu, bool batch_invariant)
      : product_(product), gpu_(gpu), batch_invariant_(batch_invariant) {}

  // Calls visit(plan) for each plan that can run.
  template <class Visit>
  void each_plan(Visit visit) const {
    for (int tokens = 16; tokens <= 256; tokens *= 2) {
      const int tile = tile_tokens(tokens);
      if (tile > tokens || (tokens > 16 && tile <= tokens / 2)) continue;
      if (!grouped() && tokens < 128 && product_.tokens > 4 * tokens) continue;
      const ProductShape shape{product_.weight.format, tokens};
      const int most = shape.max_boxes();
      const bool divides = tokens < 256 && !batch_invariant_;
      for (int slabs = shape.tokens_left() && tokens == 256 ? 2 : 1; slabs <= most; ++slabs) {
        for (int parts = 1; parts <= (divides && !shape.tokens_left() ? most / slabs : 1);
             ++parts) {
          for (int sharers = 1; sharers <= (grouped() || tokens < 64 ? 1 : 2); sharers *= 2) {
            for (int splits = 1; splits <= (divides ? 8 / sharers : 1); ++splits) {
              ProductPlan plan{tokens, grouped() ? tile : int(round_up(tile, 8 * sharers)),
                               slabs,  parts,
                               splits, sharers};
              if (complete(plan)) visit(plan);
            }
          }
        }
      }
    }
  }

  ProductPlan best() const {
    ProductPlan chosen{};
    float least = INFINITY;
    each_plan([&](const ProductPlan& plan) {
      if (const float cost = cycles(plan); cost < least) least = cost, chosen = plan;
    });
    return chosen;
  }

  int64_t items(const ProductPlan& plan) const {
    const int64_t tiles =
        grouped() ? product_.groups.max_tiles : ceil_div(product_.tokens, plan.tile_tokens);
    return round_up(tiles, band_height(product_, plan)) * row_sets(product_, plan);
  }

 private:
  bool grouped() const { return product_.groups.tiles != nullptr; }

  int tile_tokens(int most) const {
    if (grouped()) return product_.groups.tile_tokens;
    return ceil_div(product_.tokens, ceil_div(product_.tokens, most));
  }

  int resident_clusters(const ProductPlan& plan) const {
    const int blocks = plan.cluster_blocks();
    return max(1, (blocks > 2 ? gpu_.cores * 15 / 16 : gpu_.cores) / blocks);
  }

  bool complete(ProductPlan& plan) const {
    const ProductShape shape{product_.weight.format, plan.tokens};
    const int boxes = box_count(product_, plan), split_boxes = ceil_div(boxes, plan.splits);
    if (split_boxes * (plan.splits - 1) >= boxes || plan.parts > split_boxes) return false;
    const int64_t all = items(plan);
    if (plan.splits > 1 && all * plan.cluster_blocks() > 2 * gpu_.cores) return false;
    plan.clusters = plan.splits > 1 ? all : min<int64_t>(all, resident_clusters(plan));
    const ProductLayout layout(product_.weight, plan);
    const int room = int(gpu_.shared_bytes) - 16 - shape.header_bytes() - layout.bytes;
    const int64_t needed = ceil_div(split_boxes, plan.parts) * ceil_div(all, plan.clusters);
    plan.stages = min<int64_t>(min(room / layout.stage_bytes, kMaxStages), max<int64_t>(needed, 2));
    return plan.stages >= 2;
  }

 public:
  float cycles(const ProductPlan& plan) const {
    const ProductShape shape{product_.weight.format, plan.tokens};
    const float boxes = ceil_div(box_count(product_, plan), plan.splits);
    const float waves = ceil_div(items(plan), resident_clusters(plan));
    const float steps = 4.f * shape.inputs_per_box();
    const float tensor = plan.slabs * steps * max(plan.tokens / 2, 20);
    const float serial = steps * (shape.is_4_bit() ? 70 : 40) / plan.parts;
    const float loads = (plan.slabs * kSlabRows * shape.box_bytes() +
                         shape.inputs_per_box() * plan.tile_tokens * 128.f / plan.sharers) /
                        32;
    const float edges = 300 + 4 * plan.tokens + (plan.splits > 1) * (600 + 8 * plan.tokens) +
                        (plan.parts > 1) * 100 + (plan.sharers > 1) * 200;
    return waves * (boxes * max(tensor, max(serial, loads)) + edges);
  }

 private:
  const Product& product_;
  const device::Traits& gpu_;
  const bool batch_invariant_;
};

}  // namespace llm_kernels
