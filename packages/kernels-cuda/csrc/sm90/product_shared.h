// What the producer and the consumers of Hopper's product both know.
#pragma once

#include "portable/indexing.h"
#include "ptx/tma.h"
#include "ptx/wgmma.h"
#include "sm90/pipeline.h"
#include "sm90/product_plan.h"

#ifndef STAMP
#define STAMP(i)
#endif

namespace llm_kernels {

constexpr int kWarpgroupWarps = kWarpgroup / device::kWarp;

// Named barriers. A slab adds its number to each of the first three.
enum ProductBarrier { kResultsStaged = 1, kPartsWritten = 5, kPartsRead = 9, kItemDrawn = 13 };

struct ProductParams {
  TensorMap<4> weights;  // bytes, rows of a half, halves, experts
  TensorMap<2> input;    // bytes, tokens; unless they are gathered
  ProductPlan plan;
  ProductLayout layout;
  // An item is a tile of tokens and the rows of a cluster. Items run through a band of tiles before
  // they go on to the next rows, so that blocks at work together share both operands in L2.
  Divisor cluster_blocks, row_sets;
  int band, token_tiles;
  int boxes, split_boxes;  // in a slab, and in each split of it
  int width, slab_width;   // of the result
  int piece_tokens;        // in one copy of the input
  int input_bytes;         // of a row
  uint32_t input_stride;   // in chunks of 16 bytes
  int prefetch_boxes, fence;
  Product product;

  DEVICE bool gated() const { return product.gate != Gate::none; }
  DEVICE bool grouped() const { return product.groups.tiles != nullptr; }
  DEVICE bool gathers() const { return product.groups.input_rows != nullptr; }

  // The weight's row for one of a slab's, or -1 past the end.
  DEVICE int weight_row(int slab, int row) const {
    const bool up = gated() && row >= kSlabRows / 2;
    const int column = slab * slab_width + row - up * (kSlabRows / 2);
    return column < width ? column + up * width : -1;
  }
};

// A block's place in its cluster.
struct ClusterPlace {
  int cluster, split, sharer, first_box, end_box;

  explicit DEVICE ClusterPlace(const ProductParams& p) {
    const auto [whole, rank] = p.cluster_blocks.divide(device::block());
    cluster = whole, split = rank >> p.plan.sharers / 2, sharer = rank & (p.plan.sharers - 1);
    first_box = split * p.split_boxes, end_box = min(first_box + p.split_boxes, p.boxes);
  }
};

// A consumer's, or its box's, place in a block.
struct BoxPlace {
  int slab, part;

  DEVICE BoxPlace(int consumer, int slabs) {
    part = (consumer >= slabs) + (consumer >= 2 * slabs) + (consumer >= 3 * slabs);
    slab = consumer - part * slabs;
  }
};

// A block's share of an item. With no tokens, there is no more.
struct alignas(16) Work {
  int expert, first, count, first_slab;

  static DEVICE Work of(int item, const ProductParams& p, const ClusterPlace& place) {
    const Groups& groups = p.product.groups;
    const int tiles = p.grouped() ? *groups.tile_count : p.token_tiles;
    auto [tile, row_set] = p.row_sets.divide(item);
    const bool past_end = tile >= tiles;
    if (p.band > 1 && !past_end) {
      const unsigned first = unsigned(tile) / p.band * p.band;
      const unsigned height = min<unsigned>(p.band, tiles - first);
      const unsigned in_band = item - first * int(p.row_sets.value());
      row_set = in_band / height, tile = first + in_band % height;
    }
    const int first = tile * p.plan.tile_tokens;
    ExpertTile found{0, first, min(p.plan.tile_tokens, int(p.product.tokens) - first)};
    if (p.grouped() && !past_end) found = groups.tiles[tile];
    return {found.expert, found.first, past_end ? 0 : found.count,
            (row_set * p.plan.sharers + place.sharer) * p.plan.slabs};
  }
};

// Where a token's scale stands among those of a tile: a lane's four of each unit are adjacent.
DEVICE int scale_place(int token) { return (token & ~14) | (token & 6) << 1 | (token & 8) >> 2; }

template <class Element, WeightFormat kWeights, int kTileTokens>
struct alignas(8 * kSwizzleBytes) ProductShared {
  using T = Element;
  static constexpr WeightFormat kFormat = kWeights;
  static constexpr int kTokens = kTileTokens;
  static constexpr ProductShape kShape{kFormat, kTokens};
  static constexpr bool kFp8 = kShape.is_fp8(), k4Bit = kShape.is_4_bit();
  static constexpr bool kRowScales = kFormat == WeightFormat::fp8;
  static constexpr int kRows = kShape.max_consumers() * kSlabRows, kJobs = kShape.jobs();
  static constexpr int kBoxBytes = kShape.box_bytes(), kBoxColumns = kShape.box_columns();
  static constexpr int kInputBytes = kShape.input_bytes(), kInputs = kShape.inputs_per_box();
  // With blocks, a stage's scales are one for each consumer warp, then each part's for the tokens.
  static constexpr int kTokenScalesAt = kMaxConsumers * kWarpgroupWarps;

  // All that the consumers need of global memory, apart from the stages.
  struct Job {
    Work work;
    T bias[kRows];
    int32_t out_rows[kTokens];
    float token_scales[kRowScales ? kTokens : 4], row_scales[kRowScales ? kRows : 4];
  };
  using Jobs = Pipeline<Job, kJobs>;

  Jobs jobs;
  Mbarrier full[kMaxStages], empty[kMaxStages], splits_landed[kMaxConsumers];
  int drawn[2];

  // The first warpgroup calls this, and its threads share the mbarriers out.
  DEVICE void init(const ProductParams& p) {
    const ProductPlan& plan = p.plan;
    const int writers = 2 + p.gathers() + (k4Bit || kFormat == WeightFormat::fp8_blocks);
    const int readers = plan.consumers() * kWarpgroupWarps, i = lane();
    if (warp() == 0 && i < kMaxStages) full[i].init(writers);
    if (warp() == 1 && i < kMaxStages) empty[i].init(readers * plan.sharers);
    if (warp() == 2 && i < kJobs) jobs.full[i].init(1), jobs.empty[i].init(readers);
    if (warp() == 3 && i < kMaxConsumers) splits_landed[i].init(1);
  }

  DEVICE char* dynamic(int offset) { return reinterpret_cast<char*>(this + 1) + offset; }
};

// A place in the ring of stages, whose length the plan sets.
struct StageCursor {
  int stage = 0;
  uint32_t parity = 0;

  DEVICE void advance(int stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

}  // namespace llm_kernels
