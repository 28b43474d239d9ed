// What the producer and the consumers of Hopper's product both know.
#pragma once

#include "portable/indexing.h"
#include "ptx/tma.h"
#include "ptx/wgmma.h"
#include "sm90/pipeline.h"
#include "sm90/product_plan.h"

namespace llm_kernels {

constexpr int kWarpgroupWarps = kWarpgroup / device::kWarp;

// Named barriers. A slab adds its number to each of the first three.
enum ProductBarrier {
  kResultsStaged = 1,
  kPartsWritten = 5,
  kPartsRead = 9,
  kItemDrawn = 13,
  kInitialised = 14
};

// What the first loads need comes first, so that it is fetched together.
struct ProductParams {
  ProductPlan plan;
  Divisor cluster_blocks;
  // An item is a tile of tokens and the rows of a cluster. Items run through a band of tiles before
  // they go on to the next rows, so that blocks at work together share both operands in L2.
  Divisor band_items, band_tiles;
  int tokens, boxes, split_boxes;      // the last two of a slab, and of each split of it
  int width, block_width, slab_width;  // of the result
  int piece_tokens;                    // in one copy of the input
  uint64_t weight_policy;              // in L2
  bool grouped, gathers, gated;
  bool scales_in_fours;  // whether four tokens' scales are an aligned chunk
  bool scales_sums;      // whether int4's scales may be applied to sums, and not to each weight
  ProductLayout layout;
  int prefetch_bytes;     // of each row, ahead of the wait for the previous kernel
  int input_bytes;        // of a row
  uint32_t input_stride;  // in chunks of 16 bytes
  Product product;
  TensorMap<4> weights;  // bytes, rows of a half, halves, experts
  TensorMap<2> input;    // bytes, tokens; unless they are gathered

  ProductParams(const Product& product, const ProductPlan& plan, const Context& context);

  // The weight's row for one of a slab's, or -1 past the end. The block starts at column `first`.
  DEVICE int weight_row(int first, int slab, int row) const {
    const bool up = row >= slab_width;
    const int column = first + slab * slab_width + row - up * slab_width;
    return column >= width ? -1 : column + up * width;
  }
};

// A block's place in its cluster.
struct ClusterPlace {
  int cluster, split, sharer, first_box, end_box;

  explicit DEVICE ClusterPlace(const ProductParams& p) {
    const auto [whole, rank] = p.cluster_blocks.divide(device::block());
    const int shares = p.plan.sharers - 1;
    cluster = whole, split = rank >> shares, sharer = rank & shares;
    first_box = split * p.split_boxes, end_box = min(first_box + p.split_boxes, p.boxes);
  }
};

// A box's place in a stage.
struct BoxPlace {
  int slab, part;

  DEVICE BoxPlace(int box, int slabs) {
    part = slabs == 1 ? box : slabs == 2 ? box / 2 : box >= slabs ? kMaxBoxes : 0;
    slab = box - part * slabs;
  }
};

// A block's share of an item. The last band is padded with items that have no tokens.
struct alignas(16) Work {
  static constexpr int kEnd = -1;  // as the count: there are no more
  int expert, first, count, first_column;

  static DEVICE Work of(int item, const ProductParams& p, const ClusterPlace& place) {
    const auto [band, in_band] = p.band_items.divide(item);
    const auto [row_set, in_column] = p.band_tiles.divide(in_band);
    const int first_tile = band * int(p.band_tiles.value()), tile = first_tile + in_column;
    const int first_column = (row_set * p.plan.sharers + place.sharer) * p.block_width;
    if (!p.grouped) {
      const int height = p.plan.tile_tokens, first = tile * height;
      const bool ended = first_tile * height >= p.tokens;
      return {0, first, ended ? kEnd : clamp(p.tokens - first, 0, height), first_column};
    }
    const Groups& groups = p.product.groups;
    const ExpertTile found = groups.tiles[min(tile, groups.max_tiles - 1)];
    const int tiles = *groups.tile_count;
    return {found.expert, found.first,
            first_tile >= tiles ? kEnd
            : tile >= tiles     ? 0
                                : found.count,
            first_column};
  }
};

template <class Element, WeightFormat kWeights, int kTileTokens>
struct alignas(8 * kSwizzleBytes) ProductShared {
  using T = Element;
  static constexpr WeightFormat kFormat = kWeights;
  static constexpr int kTokens = kTileTokens;
  static constexpr ProductShape kShape{kFormat, kTokens};
  static constexpr bool kFp8 = kShape.is_fp8(), k4Bit = kShape.is_4_bit();
  static constexpr bool kRowScales = kFormat == WeightFormat::fp8;
  static constexpr bool kBlockScales = kFormat == WeightFormat::fp8_blocks;
  // Whether lanes read a stage for themselves. racecheck then wants each to release it.
  static constexpr bool kLanesRead = k4Bit || kBlockScales;
  static constexpr bool kTokensLeft = kShape.tokens_left();
  static constexpr int kRows = kShape.max_boxes() * kSlabRows, kJobs = kShape.jobs();
  static constexpr int kBoxBytes = kShape.box_bytes(), kBoxColumns = kShape.box_columns();
  static constexpr int kInputBytes = kShape.input_bytes(), kInputs = kShape.inputs_per_box();
  static constexpr int kStagingBytes = kShape.staging_bytes();

  // All that the consumers need of global memory, apart from the stages.
  struct Job {
    Work work;
    T bias[kRows];
    int32_t out_rows[kTokens];
    float token_scales[kRowScales ? kTokens : 4], row_scales[kRowScales ? kRows : 4];
  };

  // A job's work is there when it is full. The rest is needed, and awaited, only at its end.
  struct Jobs : Pipeline<Job, kJobs> {
    using Cursor = typename Pipeline<Job, kJobs>::Cursor;
    Mbarrier operands[kJobs];

    DEVICE void await_operands(Cursor at) { operands[at.stage].wait(at.parity); }
  };

  Jobs jobs;
  Mbarrier full[kMaxStages], empty[kMaxStages], splits_landed[kMaxBoxes];
  int drawn[2];
  volatile int32_t touched[(1 + kMaxBoxes) * kWarpgroupWarps];

  // One lane of each warp of the first consumer calls this.
  DEVICE void init(const ProductParams& p, int own_warp) {
    const int readers = warps() - kWarpgroupWarps;
    const int writers = 2 + p.gathers + kLanesRead;
#pragma unroll
    for (int i = 0; i < kMaxStages; i += kWarpgroupWarps) {
      full[i + own_warp].init(writers);
      empty[i + own_warp].init(readers * (p.plan.sharers - 1 + (kLanesRead ? device::kWarp : 1)));
    }
    splits_landed[own_warp].init(1);
    if (own_warp >= kJobs) return;
    jobs.full[own_warp].init(1);
    jobs.operands[own_warp].init(1);
    jobs.empty[own_warp].init(readers * device::kWarp);
  }

  DEVICE char* dynamic(int offset) { return reinterpret_cast<char*>(this + 1) + offset; }
};

// All warps come here once the first consumer has initialised the mbarriers.
DEVICE void meet_initialised(const ProductParams& p) {
  named_barrier_sync(kInitialised, device::threads());
  if (p.plan.cluster_blocks() > 1) arrive_in_cluster();
}

// A place in the ring of stages, whose length the plan sets.
struct StageCursor {
  int stage = 0, offset = 0;
  uint32_t parity = 0;

  DEVICE void advance(const ProductParams& p) {
    offset += p.layout.stage_bytes;
    if (++stage == p.plan.stages) stage = 0, offset = 0, parity ^= 1;
  }
};

// Has a value of this thread's kept in a register. ptxas would work it out anew in each turn of a
// loop, and wait for the thread's number between two wgmma.
DEVICE int kept(int value) { return device::shuffle(value, lane()); }

// A consumer warp's view of the ring.
template <class Shared>
class StageReader {
 public:
  DEVICE StageReader(const ProductParams& params, Shared& shared, const ClusterPlace& place)
      : p_(params),
        shared_(shared),
        own_(shared.empty, -1),
        sharer_(shared.empty, params.plan.sharers > 1 ? 2 * place.split + 1 - place.sharer : -1),
        leads_(kept(lane() == 0)) {}

  // Waits for the next stage, and returns its place.
  DEVICE StageCursor next() {
    const StageCursor at = at_;
    shared_.full[at.stage].wait(at.parity);
    if (p_.gathers) fence_async_shared();
    device::sync_warp();
    at_.advance(p_);
    return at;
  }

  DEVICE void release(int stage, bool wanted = true) const {
    device::sync_warp();
    own_.arrive_if(wanted && (Shared::kLanesRead || leads_), stage);
    if constexpr (Shared::kTokens >= 64)
      sharer_.arrive_if(wanted && leads_ && p_.plan.sharers > 1, stage);
  }

 private:
  const ProductParams& p_;
  Shared& shared_;
  const ClusterMbarriers own_, sharer_;
  const bool leads_;
  StageCursor at_;
};

// The tile of 128-byte rows at an offset into the ring.
template <class Operand, class Shared>
DEVICE Descriptor<Operand, Major::k> tile_at(Shared& shared, int offset) {
  return {reinterpret_cast<const Operand*>(shared.dynamic(offset)), 16};
}

// Starts the product of two such tiles.
template <class Tile, int kCount>
DEVICE void multiply_tiles(float (&sums)[kCount], Tile left, Tile right, bool accumulate) {
  wgmma_fence();
#pragma unroll
  for (int byte = 0; byte < kSwizzleBytes; byte += kStepBytes) {
    wgmma(sums, left.plus(byte), right.plus(byte), accumulate || byte > 0);
  }
  wgmma_commit();
}

// `kCount` of the sums, from `kFirst` on.
template <int kFirst, int kCount, int kAll>
DEVICE auto& some_of(float (&sums)[kAll]) {
  return *reinterpret_cast<float (*)[kCount]>(&sums[kFirst]);
}

}  // namespace llm_kernels
