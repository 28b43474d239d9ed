// How Hopper's product divides its work, and its shared memory.
//
// A block takes a tile of tokens and a few slabs, each 64 rows of the weight. With a gate a slab is
// 32 rows of each half. A box is one copy's worth of a slab's columns.
//
// The weight is usually wgmma's left operand, so that few tokens waste little and 4-bit codes can
// be decoded into registers. A consumer warpgroup then has one slab. Many tokens of fp8 go on the
// left instead, where a lane needs only two tokens' scales, and two consumers share the tokens.
#pragma once

#include "linear/kernels.h"
#include "portable/block.h"
#include "sm90/tile.h"

namespace llm_kernels {

constexpr int kSlabRows = 64, kSlabAndAHalf = 96;
constexpr int kUnitTokens = 16;  // that the epilogue takes at once
constexpr int kUnitBytes = kSlabRows * kUnitTokens * sizeof(float);
constexpr int kMaxStages = 16;
constexpr int kMaxBoxes = 4;  // in a stage

// A box's scales for one group: 16 bits or a byte for each row, and from kZerosAt on a nibble.
constexpr int kZerosAt = 2 * kSlabRows, kGroupBytes = kZerosAt + kSlabRows / 2;
// With blocks, a stage has a scale for each 16 rows of its boxes, then each part's for the tokens.
constexpr int kTokenScalesAt = kMaxBoxes * kSlabRows / 16;

// What is fixed when a kernel is compiled.
struct ProductShape {
  WeightFormat format;
  int tokens;  // the most in a tile: a power of two from 16 to 256

  constexpr bool is_fp8() const { return llm_kernels::is_fp8(format); }
  constexpr bool is_4_bit() const { return llm_kernels::is_4_bit(format); }
  constexpr bool tokens_left() const { return is_fp8() && tokens >= 128; }

  // Of a box's row. The input beside 4-bit codes is four times as wide, and must fit a stage.
  constexpr int box_bytes() const {
    return !is_4_bit() || tokens <= 32 ? kSwizzleBytes : tokens <= 128 ? 64 : 32;
  }
  constexpr int input_columns() const { return is_fp8() ? kSwizzleBytes : kSwizzleBytes / 2; }
  constexpr int box_columns() const { return is_4_bit() ? 2 * box_bytes() : input_columns(); }
  constexpr int inputs_per_box() const { return box_columns() / input_columns(); }
  constexpr int input_bytes() const { return tokens * kSwizzleBytes; }

  // As many as the registers hold the sums of.
  constexpr int max_boxes() const { return tokens <= 64 ? kMaxBoxes : tokens == 128 ? 3 : 2; }
  constexpr int consumers(int boxes) const { return tokens_left() ? 2 : boxes; }
  constexpr int jobs() const { return tokens <= 64 ? 4 : 2; }
  constexpr int staging_bytes() const { return min(2 * tokens, 64) * kSwizzleBytes; }

  // Of the part of shared memory that precedes the ProductLayout.
  constexpr int header_bytes() const {
    const int scale = format == WeightFormat::fp8 ? sizeof(float) : 0;
    const int job = 64 + max_boxes() * kSlabRows * (2 + scale) + tokens * (4 + scale);
    return round_up(jobs() * job + 640, 8 * kSwizzleBytes);
  }
};

struct ProductPlan {
  int tokens;       // of the ProductShape
  int tile_tokens;  // at most that
  int slabs;        // in a block
  int rows;     // of those, all; or kSlabAndAHalf of two, for 128 tokens on the left and no gate
  int parts;    // consumers that share a slab, and take its boxes in turn
  int splits;   // blocks of a cluster that share a tile, and take a range of its boxes each
  int sharers;  // blocks of a cluster with adjacent rows, which load the input together: 1 or 2
  int stages;
  int clusters;

  constexpr int cluster_blocks() const { return splits * sharers; }
};

inline int box_count(const Product& product, const ProductPlan& plan) {
  const ProductShape shape{product.weight.format, plan.tokens};
  return ceil_div(product.weight.columns, shape.box_columns());
}

// How many clusters it takes to cover the weight's rows.
inline int row_sets(const Product& product, const ProductPlan& plan) {
  return ceil_div(product.weight.rows, plan.rows * plan.sharers);
}

// Tiles in a band. An expert's tiles share their weights, and a layer's all do.
inline int band_height(const Product& product, const ProductPlan& plan) {
  constexpr int kMaxHeight = 16;
  const int64_t tiles = ceil_div(product.tokens / product.weight.experts, plan.tile_tokens);
  return tiles <= 1 ? 1 : ceil_div(tiles, ceil_div(tiles, kMaxHeight));
}

// Offsets in bytes. A stage holds its inputs, boxes and scales. After the ring come the results on
// their way out, the sums that a slab's parts exchange, and those that the splits do.
struct ProductLayout {
  int boxes_at, scales_at, stage_bytes;
  int groups;  // whose scales a box of 4-bit codes has
  int results_at, parts_at, splits_at, inbox_bytes, bytes;

  ProductLayout(const Weight& weight, const ProductPlan& plan) {
    const ProductShape shape{weight.format, plan.tokens};
    const int units = plan.tokens / kUnitTokens, boxes = plan.slabs * plan.parts;
    groups = max(1, shape.box_columns() >> min(weight.group_shift, 7));
    boxes_at = plan.parts * shape.inputs_per_box() * shape.input_bytes();
    scales_at = boxes_at + boxes * kSlabRows * shape.box_bytes();
    int scale_bytes = shape.is_4_bit() ? boxes * groups * kGroupBytes : 0;
    if (weight.format == WeightFormat::fp8_blocks) {
      scale_bytes = (kTokenScalesAt + plan.parts * plan.tokens) * sizeof(float);
    }
    stage_bytes = round_up(scales_at + scale_bytes, 8 * kSwizzleBytes);
    results_at = plan.stages * stage_bytes;
    parts_at = results_at + shape.consumers(plan.slabs) * shape.staging_bytes();
    splits_at = parts_at + plan.slabs * (plan.parts - 1) * units * kUnitBytes;
    inbox_bytes = ceil_div(units, plan.splits) * (plan.splits - 1) * kUnitBytes;  // of a slab
    bytes = splits_at + plan.slabs * inbox_bytes;
  }
};

// One source compiles each.
void launch_plain_product(const Product& product, const ProductPlan& plan, Context& context);
void launch_fp8_product(const Product& product, const ProductPlan& plan, Context& context);
void launch_4_bit_product(const Product& product, const ProductPlan& plan, Context& context);

}  // namespace llm_kernels
