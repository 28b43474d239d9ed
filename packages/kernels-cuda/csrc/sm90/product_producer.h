// The warpgroup that loads for Hopper's product. A warp is slow, so each has one short loop: the
// first copies boxes of the weight by TMA, the second the input, and the fourth scales by cp.async.
// The third posts the jobs. TMA cannot gather, so where tokens lie apart the second and the third
// copy them by cp.async.
#pragma once

#include "ptx/arithmetic.h"
#include "ptx/load.h"
#include "sm90/product_shared.h"

namespace llm_kernels {

template <class Shared>
class ProductProducer {
  using T = typename Shared::T;
  using JobCursor = typename Shared::Jobs::Cursor;
  static constexpr WeightFormat kFormat = Shared::kFormat;
  static constexpr int kTokens = Shared::kTokens, kInputs = Shared::kInputs;
  static constexpr int kBoxSize = kSlabRows * Shared::kBoxBytes;
  enum Role { kWeights, kInput, kJobs, kScales };

 public:
  DEVICE ProductProducer(const ProductParams& params, Shared& shared, int role)
      : p_(params), shared_(shared), place_(params), role_(role) {}

  DEVICE void run() {
    if (role_ == kJobs && elect_one()) {
      prefetch_map(p_.weights);
      if (!p_.gathers) prefetch_map(p_.input);
    }
    if (p_.grouped && !p_.product.groups.settled) device::await_previous();
    int item = place_.cluster;
    Work work = Work::of(item, p_, place_);
    meet_initialised(p_);
    // Only sharers need this. But racecheck holds the consumers until all live warps have waited.
    if (p_.plan.cluster_blocks() > 1) await_cluster();
    await_inputs();
    JobCursor job;
    for (int turn = 0; work.count != Work::kEnd; turn ^= 1) {
      if (work.count > 0) load(work, job), job.advance();
      item = next_item(item, turn);
      work = Work::of(item, p_, place_);
    }
    if (role_ == kJobs) post(work, job);
    // The other sharers' consumers still arrive here.
    if (p_.plan.sharers == 1 || role_ != kWeights) return;
    for (int i = 0; i < p_.plan.stages; ++i, at_.advance(p_)) {
      shared_.empty[at_.stage].wait(at_.parity ^ 1);
    }
  }

 private:
  DEVICE void load(const Work& work, JobCursor job) {
    if (role_ == kJobs) {
      copy_operands(work, post(work, job));
      commit_cp_async(shared_.jobs.operands[job.stage]);
    }
    if (role_ == kScales) {
      if constexpr (Shared::k4Bit) copy_group_scales(work);
      if constexpr (Shared::kBlockScales) copy_block_scales(work);
    } else if (role_ != kWeights && p_.gathers) {
      gather_input(work);
    } else if (role_ == kInput) {
      copy_input(work);
    } else if (role_ == kWeights) {
      copy_weights(work);
    }
  }

  DEVICE int next_item(int item, int turn) {
    int32_t* counter = p_.product.groups.counter;
    if (!counter) return item + p_.plan.clusters;
    if (device::thread() == 0) shared_.drawn[turn] = atomicAdd(counter, 1);
    named_barrier_sync(kItemDrawn, kWarpgroup);
    return p_.plan.clusters + shared_.drawn[turn];
  }

  // Calls fill(first box, boxes of each slab, stage, its mbarrier) as each stage falls free.
  template <class Fill>
  DEVICE void each_stage(Fill fill) {
#pragma unroll 1
    for (int box = place_.first_box; box < place_.end_box; box += p_.plan.parts) {
      shared_.empty[at_.stage].wait(at_.parity ^ 1);
      fill(box, min(p_.plan.parts, place_.end_box - box), shared_.dynamic(at_.offset),
           shared_.full[at_.stage]);
      at_.advance(p_);
    }
  }

  static DEVICE void commit_cp_async(Mbarrier& full) {
    full.track_cp_async();
    device::sync_warp();
    if (lane() == 0) full.arrive();
  }

  // The input's row for one of the tile's tokens. Those past the end repeat the last.
  DEVICE uint32_t input_row(const Work& work, int token) const {
    const int place = work.first + min(token, work.count - 1);
    return p_.gathers ? p_.product.groups.input_rows[place] : place;
  }

  DEVICE void copy_weights(const Work& work) {
    const int first_row = work.first_column;
    const int end_row = first_row + p_.plan.slabs * p_.slab_width;
    each_stage([&](int box, int parts, char* stage, Mbarrier& full) {
      if (!elect_one()) return;
      char* to = stage + p_.layout.boxes_at;
      int byte = box * Shared::kBoxBytes, row = first_row;
      full.arrive_expect_tx(parts * p_.plan.slabs * kBoxSize);
#pragma unroll 1
      for (int left = parts * p_.plan.slabs; left > 0; --left, to += kBoxSize) {
        tma_load(to, p_.weights, {{byte, row, 0, work.expert}}, full, p_.weight_policy);
        row += p_.slab_width;
        if (row == end_row) row = first_row, byte += Shared::kBoxBytes;
      }
    });
  }

  // A tile comes in pieces: one from each sharer, or as many as an expert's tokens need.
  DEVICE void copy_input(const Work& work) {
    const int piece = p_.piece_tokens, sharers = p_.plan.sharers;
    int tokens = sharers * piece;
    while (tokens < work.count) tokens += piece;
    const uint32_t blocks = 3 << 2 * place_.split;
    each_stage([&](int box, int parts, char* stage, Mbarrier& full) {
      if (!elect_one()) return;
      full.arrive_expect_tx(parts * kInputs * tokens * kSwizzleBytes);
#pragma unroll 1
      for (int token = place_.sharer * piece; token < tokens; token += sharers * piece) {
#pragma unroll 1
        for (int part = 0; part < parts; ++part) {
#pragma unroll
          for (int i = 0; i < kInputs; ++i) {
            char* to = stage + (part * kInputs + i) * Shared::kInputBytes + token * kSwizzleBytes;
            const Coordinates at{
                {((box + part) * kInputs + i) * kSwizzleBytes, work.first + token}};
            kTokens >= 64 && sharers > 1 ? tma_multicast(to, p_.input, at, full, blocks)
                                         : tma_load(to, p_.input, at, full);
          }
        }
      }
    });
  }

  // Eight lanes take a row, so the two warps take eight rows in a pass. Rows well past the tile's
  // tokens keep what they held, which spoils only sums that are never stored.
  DEVICE void gather_input(const Work& work) {
    constexpr int kPassRows = 8, kPasses = kTokens / kPassRows, kBatch = kTokens <= 32 ? 1 : 4;
    const int own_row = (role_ - kInput) * 4 + lane() / 8, byte = lane() % 8 * 16;
    uint32_t rows[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      rows[pass] = p_.product.groups
                       .input_rows[work.first + min(pass * kPassRows + own_row, work.count - 1)] *
                   p_.input_stride;
    }
    const int needed = work.count - (role_ - kInput) * 4;
    each_stage([&](int box, int parts, char* stage, Mbarrier& full) {
      char* to = stage + swizzled_offset<kSwizzleBytes>(own_row, byte);
      int at = box * kInputs * kSwizzleBytes + byte;
#pragma unroll 1
      for (int left = needed > 0 ? parts : 0; left > 0; --left) {
        const char* from = static_cast<const char*>(p_.product.input.data) + at;
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          if (pass > 0 && pass % kBatch == 0 && pass * kPassRows >= needed) break;
          const char* row = static_cast<const char*>(step_wide(from, rows[pass], 16));
#pragma unroll
          for (int i = 0; i < kInputs; ++i) {
            cp_async_in_line(to + i * Shared::kInputBytes + pass * kPassRows * kSwizzleBytes,
                             row + i * kSwizzleBytes, at + i * kSwizzleBytes < p_.input_bytes);
          }
        }
        to += kInputs * Shared::kInputBytes, at += kInputs * kSwizzleBytes;
      }
      commit_cp_async(full);
    });
  }

  // A lane has the scales of eight rows of one consumer's box.
  struct LaneRows {
    int part, row;
  };

  DEVICE LaneRows lane_rows(const Work& work) const {
    const BoxPlace box(lane() / 8, p_.plan.slabs);
    const int row = p_.weight_row(work.first_column, box.slab, lane() % 8 * 8);
    return {row < 0 ? kMaxBoxes : box.part, row};
  }

  // A group past the weight's end gets a scale of 0.
  DEVICE void copy_group_scales(const Work& work) {
    constexpr bool kInt4 = kFormat == WeightFormat::int4;
    constexpr int kSize = kInt4 ? 2 : 1;
    const Weight& weight = p_.product.weight;
    const LaneRows own = lane_rows(work);
    const char* scales = static_cast<const char*>(weight.scales) +
                         (work.expert * weight.scale_expert_stride + own.row) * kSize;
    const uint32_t* zeros = weight.zeros + work.expert * weight.zero_expert_stride + (own.row >> 3);
    const uint32_t scale_stride = weight.scale_group_stride * kSize;
    const uint32_t zero_stride = weight.zero_group_stride * sizeof(uint32_t);
    const int offset = p_.layout.scales_at + lane() / 8 * p_.layout.groups * kGroupBytes;
    const int shift = kInt4 ? weight.group_shift : 5, span = 1 << min(shift, 7);
    each_stage([&](int box, int parts, char* stage, Mbarrier& full) {
      char* to = stage + offset;
      int column = (box + own.part) * Shared::kBoxColumns;
#pragma unroll 1
      for (int left = p_.layout.groups; left > 0; --left, to += kGroupBytes, column += span) {
        if (own.part >= parts) continue;
        const bool present = column < int(weight.columns);
        const uint32_t group = present ? column >> shift : 0;
        cp_async_first<8 * kSize>(to + lane() % 8 * 8 * kSize,
                                  step_wide(scales, group, scale_stride), present ? 8 * kSize : 0);
        if constexpr (kInt4) {
          uint32_t* word = reinterpret_cast<uint32_t*>(to + kZerosAt) + lane() % 8;
          weight.zeros ? cp_async_first<4>(word, step_wide(zeros, group, zero_stride), 4)
                       : void(*word = 0x88888888);
        }
      }
      commit_cp_async(full);
    });
  }

  DEVICE void copy_block_scales(const Work& work) {
    constexpr int kPasses = ceil_div(kTokens, device::kWarp);
    const Weight& weight = p_.product.weight;
    const InputScales& input = p_.product.input_scales;
    const LaneRows own = lane_rows(work);
    const float* scales =
        static_cast<const float*>(weight.scales) + work.expert * weight.scale_expert_stride +
        own.row / kFp8Block * weight.scale_row_stride + own.part * weight.scale_group_stride;
    const int own_part = lane() % 2 ? kMaxBoxes : own.part;
    const auto each_part = [&](auto copy_tokens) {
      each_stage([&](int box, int parts, char* stage, Mbarrier& full) {
        float* to = reinterpret_cast<float*>(stage + p_.layout.scales_at);
        if (own_part < parts) {
          cp_async_first<4>(to + lane() / 2, scales + box * weight.scale_group_stride, 4);
        }
        to += kTokenScalesAt;
        int64_t offset = box * input.group_stride;
#pragma unroll 1
        for (int left = parts; left > 0; --left, to += kTokens, offset += input.group_stride) {
          copy_tokens(to, offset);
        }
        commit_cp_async(full);
      });
    };
    if (p_.scales_in_fours) {
      const float* tokens = input.data + work.first;
      return each_part([&](float* to, int64_t offset) {
#pragma unroll
        for (int first = 0; first < kTokens; first += 4 * device::kWarp) {
          const int token = first + 4 * lane(),
                    bytes = min(work.count - token, 4) * int(sizeof(float));
          if (bytes > 0) cp_async_first<16>(to + token, tokens + offset + token, bytes);
        }
      });
    }
    const float* tokens[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      tokens[pass] =
          input.data + input_row(work, pass * device::kWarp + lane()) * input.token_stride;
    }
    each_part([&](float* to, int64_t offset) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int token = pass * device::kWarp + lane();
        if (token < work.count) cp_async_first<4>(to + token, tokens[pass] + offset, 4);
      }
    });
  }

  DEVICE typename Shared::Job& post(const Work& work, JobCursor at) const {
    auto& job = shared_.jobs.await_empty(at);
    if (lane() == 0) {
      job.work = work;
      shared_.jobs.full[at.stage].arrive();
    }
    return job;
  }

  DEVICE void copy_operands(const Work& work, typename Shared::Job& job) const {
    const Product& product = p_.product;
    const int rows = p_.plan.slabs * kSlabRows;
    const auto weight_row = [&](unsigned row) {
      return p_.weight_row(work.first_column, row / kSlabRows, row % kSlabRows);
    };
    if (product.bias.data && 8 * lane() < rows) {
      const int row = weight_row(8 * lane());
      if (row >= 0)
        cp_async_first<16>(&job.bias[8 * lane()], row_of<const T>(product.bias, work.expert) + row,
                           16);
    }
    if (product.groups.out_rows) {
#pragma unroll 1
      for (int i = lane(); i < work.count; i += device::kWarp) {
        cp_async_first<4>(&job.out_rows[i], product.groups.out_rows + work.first + i, 4);
      }
    }
    if constexpr (Shared::kRowScales) {
      const Weight& weight = product.weight;
      const float* scales =
          static_cast<const float*>(weight.scales) + work.expert * weight.scale_expert_stride;
#pragma unroll 1
      for (int i = lane(); i < rows; i += device::kWarp) {
        const int row = weight_row(i);
        if (row >= 0)
          cp_async_first<4>(&job.row_scales[i], scales + row * weight.scale_row_stride, 4);
      }
#pragma unroll 2
      for (int i = lane(); i < work.count; i += device::kWarp) {
        const InputScales& input = product.input_scales;
        cp_async_first<4>(&job.token_scales[i],
                          input.data + input_row(work, i) * input.token_stride, 4);
      }
    }
  }

  const ProductParams& p_;
  Shared& shared_;
  const ClusterPlace place_;
  const int role_;
  StageCursor at_;
};

}  // namespace llm_kernels
