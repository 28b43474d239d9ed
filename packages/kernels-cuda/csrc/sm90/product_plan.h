// How Hopper's product divides its work, and its shared memory.
//
// The weights are wgmma's left operand, so that few tokens waste little. A consumer warpgroup
// multiplies a slab, 64 rows of the weight, by a tile of tokens. With a gate a slab is 32 rows of
// each half. A box is one copy's worth of a slab's columns, and a stage has a box for each
// consumer.
#pragma once

#include "linear/product.h"
#include "portable/block.h"
#include "sm90/tile.h"

namespace llm_kernels {

constexpr int kSlabRows = 64;
constexpr int kUnitTokens = 16;  // that the epilogue takes at once
constexpr int kUnitBytes = kSlabRows * kUnitTokens * sizeof(float);
constexpr int kMaxStages = 16;
constexpr int kMaxConsumers = 4;

// A box's scales for one group: 16 bits or a byte for each row, and from kZerosAt on a nibble.
constexpr int kZerosAt = 2 * kSlabRows, kGroupBytes = kZerosAt + kSlabRows / 2;

// What is fixed when a kernel is compiled.
struct ProductShape {
  WeightFormat format;
  int tokens;  // the most in a tile: a power of two from 16 to 256

  constexpr bool is_fp8() const {
    return format == WeightFormat::fp8 || format == WeightFormat::fp8_blocks;
  }
  constexpr bool is_4_bit() const {
    return format == WeightFormat::int4 || format == WeightFormat::mxfp4;
  }

  // Of a box's row. The input beside 4-bit codes is four times as wide, and must fit a stage.
  constexpr int box_bytes() const {
    return !is_4_bit() || tokens <= 32 ? kSwizzleBytes : tokens <= 128 ? 64 : 32;
  }
  constexpr int input_columns() const { return is_fp8() ? kSwizzleBytes : kSwizzleBytes / 2; }
  constexpr int box_columns() const { return is_4_bit() ? 2 * box_bytes() : input_columns(); }
  constexpr int inputs_per_box() const { return box_columns() / input_columns(); }
  constexpr int input_bytes() const { return tokens * kSwizzleBytes; }

  // As many as the registers hold.
  constexpr int max_consumers() const {
    return tokens <= 64 ? kMaxConsumers : tokens == 128 && !is_fp8() ? 3 : 2;
  }
  constexpr int jobs() const { return tokens <= 64 ? 4 : 2; }
  constexpr int staged_tokens() const { return min(tokens, 2 * kUnitTokens); }
  constexpr int staging_bytes() const { return staged_tokens() * kSwizzleBytes; }
};

struct ProductPlan {
  int tokens;       // of the ProductShape
  int tile_tokens;  // at most that
  int slabs;        // in a block
  int parts;        // consumers that share a slab, and take its boxes in turn
  int splits;       // blocks of a cluster that share a tile, and take a range of its boxes each
  int sharers;      // blocks of a cluster with adjacent rows, which load the input together
  int stages;
  int clusters;

  constexpr int consumers() const { return slabs * parts; }
  constexpr int cluster_blocks() const { return splits * sharers; }
};

inline int box_count(const Product& product, const ProductPlan& plan) {
  return ceil_div(product.weight.columns,
                  ProductShape{product.weight.format, plan.tokens}.box_columns());
}

// How many clusters it takes to cover the weight's rows.
inline int row_sets(const Product& product, const ProductPlan& plan) {
  return ceil_div(product.weight.rows, kSlabRows * plan.slabs * plan.sharers);
}

// Offsets in bytes. A stage holds its inputs, boxes and scales. After the ring come each slab's two
// tiles of results, the sums that a slab's parts exchange, and those that its splits do.
struct ProductLayout {
  int boxes_at, scales_at, stage_bytes;
  int groups;  // whose scales a box of 4-bit codes has
  int results_at, parts_at, splits_at, slab_split_bytes, bytes;

  ProductLayout(const Weight& weight, const ProductPlan& plan) {
    const ProductShape shape{weight.format, plan.tokens};
    const int units = plan.tokens / kUnitTokens;
    groups = max(1, shape.box_columns() >> min(weight.group_shift, 7));
    boxes_at = plan.parts * shape.inputs_per_box() * shape.input_bytes();
    scales_at = boxes_at + plan.consumers() * kSlabRows * shape.box_bytes();
    const int block_scales = 4 * kMaxConsumers + plan.parts * plan.tokens;
    const int scale_bytes = shape.is_4_bit() ? plan.consumers() * groups * kGroupBytes
                            : weight.format == WeightFormat::fp8_blocks
                                ? block_scales * int(sizeof(float))
                                : 0;
    stage_bytes = round_up(scales_at + scale_bytes, 8 * kSwizzleBytes);
    results_at = plan.stages * stage_bytes;
    parts_at = results_at + plan.slabs * 2 * shape.staging_bytes();
    splits_at = parts_at + plan.slabs * (plan.parts - 1) * units * kUnitBytes;
    slab_split_bytes = ceil_div(units, plan.splits) * (plan.splits - 1) * kUnitBytes;
    bytes = splits_at + plan.slabs * slab_split_bytes;
  }
};

// The fixed part of shared memory, which precedes that.
constexpr int product_header_bytes(ProductShape shape) {
  const int job = 16 +
                  shape.max_consumers() * kSlabRows * (shape.format == WeightFormat::fp8 ? 6 : 2) +
                  shape.tokens * (shape.format == WeightFormat::fp8 ? 8 : 4) + 32;
  return round_up(shape.jobs() * job + 512, 8 * kSwizzleBytes);
}

// One source compiles each.
void launch_plain_product(const Product& product, const ProductPlan& plan, Context& context);
void launch_fp8_product(const Product& product, const ProductPlan& plan, Context& context);
void launch_4_bit_product(const Product& product, const ProductPlan& plan, Context& context);

}  // namespace llm_kernels
