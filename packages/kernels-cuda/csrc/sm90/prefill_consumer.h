// A warpgroup that attends with 64 rows of a tile.
#pragma once

#include "sm90/prefill_shared.h"

namespace llm_kernels::attention {

// The two consumers take turns on the tensor cores. In its turn, one starts the scores of a step
// and the product of the last step's weights with their values, and it then does the softmax while
// the other has its turn. This runs on from one work into the next, so that a short one leaves no
// gap.
//
// The instructions of one warp, from one turn to its next, bound the speed. So all that is rare
// stands behind one branch.
template <class Shared>
class PrefillConsumer {
 public:
  DEVICE PrefillConsumer(const Batch& batch, const Partials& partials, Shared& shared)
      : batch_(batch), partials_(partials), shared_(shared) {}

  DEVICE void run() {
    if (!begin_work()) return;
    if (group_ == 1) pass_turn();
    await_keys();
    fence_async_shared();
    start_scores();
    wgmma_wait<0>();
    weigh();
    round_weights<T>(scores_, weights_);

    OnlineSoftmax ended;
    bool accumulate = false;
#pragma unroll 1
    while (true) {
      const bool ends = step_ >= end_step_;  // whether the weights are their work's last
      if (ends) {
        ended = softmax_;
        if (!begin_work()) break;
      }
      shared_.values.wait(value_at_);
      fence_async_shared();
      await_turn();
      start_scores();
      start_sums(accumulate);
      pass_turn();
      wgmma_wait<1>();
      weigh();
      finish_sums();
      round_weights<T>(scores_, weights_);
      ends ? store(ended) : scale_rows(sums_, decays_);
      accumulate = !ends;
    }
    shared_.values.wait(value_at_);
    fence_async_shared();
    start_sums(accumulate);
    finish_sums();
    store(ended);
    if (group_ == 0) await_turn();  // which the other has passed once more
  }

 private:
  using T = typename Shared::T;
  using Tile = typename Shared::Tile;
  static constexpr int kSize = Shared::kSize, kKeys = Shared::kKeys;
  static constexpr int kFirstTurnBarrier = kSurveyBarrier + 1;

  static DEVICE int own_warp() { return warp() - Shared::kProducerWarps; }
  static DEVICE int row(int half) { return 16 * own_warp() + 8 * half + fragment_row(); }

  DEVICE const Tile& tile(int back) const {
    return shared_.tiles[(tiles_ - back) % Shared::kTiles];
  }

  DEVICE void await_turn() const { named_barrier_sync(kFirstTurnBarrier + group_, 2 * kWarpgroup); }
  DEVICE void pass_turn() const {
    named_barrier_arrive(kFirstTurnBarrier + 1 - group_, 2 * kWarpgroup);
  }

  DEVICE bool begin_work() {
    shared_.queries.wait(query_at_);
    ++tiles_;
    const Work& work = tile(1).work;
    // The shuffles show the compiler that the warp stays together.
    const int rows = device::shuffle(work.rows, 0);
    step_ = device::shuffle(work.first_step, 0), end_step_ = device::shuffle(work.end_step, 0);
    parts_ = device::shuffle(work.parts, 0);
    // A plain factor joins the subtraction of the peak, in one instruction.
    plain_ = batch_.args.softcap == 0 && tile(1).score_factor > 0;
    factor_ = plain_ ? tile(1).score_factor : 1;
    softmax_ = {};
    return rows > 0;
  }

  DEVICE void await_keys() {
    shared_.keys.wait(key_at_);
    masked_ = shared_.contents[key_at_.stage].masked;
  }

  DEVICE void start_scores() {
    const auto queries = k_major(shared_.queries.stages[query_at_.stage].lines[0], 0, 64 * group_);
    const auto keys = k_major(shared_.keys.stages[key_at_.stage].lines[0], 0);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kSize / 16; ++k) {
      const int line = k / 4 * kSwizzleBytes, within = k % 4 * kStepBytes;
      wgmma(scores_, queries.plus(line * Shared::kRows + within), keys.plus(line * kKeys + within),
            k > 0);
    }
    wgmma_commit();
  }

  DEVICE void start_sums(bool accumulate) {
    pin(sums_);
    const auto values = mn_major(shared_.values.stages[value_at_.stage].lines, 0);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      wgmma(sums_, weights_[k], values.plus(16 * k * kSwizzleBytes), accumulate || k > 0);
    }
    wgmma_commit();
  }

  // Follows the wait for the scores.
  DEVICE void weigh() {
    pin(scores_);
    const int first_key = step_ * kKeys;
    step_ += parts_;
    if (device::ballot(masked_ || !plain_ || step_ >= end_step_)) {
      if (step_ >= end_step_) {
        shared_.queries.release_by_lane(query_at_);
        query_at_.advance();
      }
      if (!plain_) {
        scale_rows(scores_, {tile(1).score_factor, tile(1).score_factor});
        if (batch_.args.softcap > 0) cap_scores(scores_, batch_.args.softcap);
      }
      if (masked_) {
        mask_scores(scores_, first_key, shared_.contents[key_at_.stage].present,
                    {tile(1).seen[row(0)], tile(1).seen[row(1)]});
      }
    }
    shared_.keys.release_by_lane(key_at_);
    key_at_.advance();
    softmax_.step(scores_, factor_, decays_);
    pin(scores_), pin(softmax_.totals);
    // Without this wait's branch, ptxas would wait for the sums ahead of the softmax.
    await_keys();
  }

  DEVICE void finish_sums() {
    wgmma_wait<0>();
    pin(sums_);
#pragma unroll
    for (auto& operand : weights_) pin(operand);
    shared_.values.release(value_at_);
    value_at_.advance();
  }

  DEVICE void store_part(const Work& work, const Mass (&masses)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row(half) >= work.rows) continue;
      if (fragment_part() == 0) partials_.mass_of(batch_, work.slot, row(half)) = masses[half];
      float* to = partials_.sums_of(batch_, work.slot, row(half)) + 2 * fragment_part();
#pragma unroll
      for (int n = 0; n < kSize / 8; ++n) {
        const float* own = sums_ + 4 * n + 2 * half;
        if (16 * n < batch_.out.row_bytes)
          Pack<float, 2>::round({own[0], own[1]}).store(to + 8 * n);
      }
    }
  }

  // The results pass through shared memory 64 channels at a time, to be stored in whole lines.
  DEVICE void store(const OnlineSoftmax& softmax) {
    const Tile& ended = tile(2);
    const Work& work = ended.work;
    const Mass masses[] = {{softmax.peaks[0], softmax.total(0)},
                           {softmax.peaks[1], softmax.total(1)}};
    if (work.parts > 1) return store_part(work, masses);
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factors[half] = finish_row(batch_.args, masses[half], ended.value_scale,
                                 fragment_part() == 0 && row(half) < work.rows,
                                 [&] { return work.row(batch_, min(row(half), work.rows - 1)); });
    }
    auto& results = shared_.results[own_warp()];
    uint32_t offsets[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      offsets[i] = ended.out_offsets[16 * own_warp() + 4 * i + lane() / 8];
#pragma unroll
    for (int first = 0; first < kSize; first += 64) {
      device::sync_warp();
#pragma unroll
      for (int channel = first; channel < min(first + 64, kSize); channel += 16) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* own = sums_ + channel / 2 + 2 * i;
          words[i] = Pack<T, 2>::of([&](int c) { return own[c] * factors[i % 2]; }).words[0];
        }
        store_matrices(&results.at(lane() % 16, channel % 64 + lane() / 16 * 8), words);
      }
      device::sync_warp();
      const int column = lane() % 8 * 8;
      const uint32_t limit = 2 * (first + column) < batch_.out.row_bytes ? RowMap::kNone : 0;
      Pack<T, 8> packs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        packs[i] = Pack<T, 8>::load(&results.at(4 * i + lane() / 8, column));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (offsets[i] < limit)
          packs[i].store(reinterpret_cast<T*>(out_row(batch_, offsets[i])) + first + column);
      }
    }
  }

  const Batch& batch_;
  const Partials& partials_;
  Shared& shared_;
  const int group_ = device::shuffle(own_warp() / 4, 0);
  typename Shared::QueryRing::Cursor query_at_;
  typename Shared::KeyRing::Cursor key_at_, value_at_;
  unsigned tiles_ = 0;  // begun

  // Of the work whose scores come next.
  int step_, end_step_, parts_;
  bool plain_;
  uint32_t masked_;
  float factor_;
  OnlineSoftmax softmax_;

  float scores_[kKeys / 2], sums_[kSize / 2] = {}, decays_[2];
  uint32_t weights_[kKeys / 16][4];
};

}  // namespace llm_kernels::attention
