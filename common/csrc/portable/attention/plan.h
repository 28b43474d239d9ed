// Divides a call of attention into work, on the device, from the lengths.
//
// A decode has a fixed place in the grid, where it starts to load at once. All else is planned:
// tall tiles, and decodes that are too long for their place. A planned tile with more than its
// share of all steps is split.
#pragma once

#include "portable/attention/work.h"
#include "portable/collective.h"

namespace llm_kernels::attention {

// On an H200 a block streams about 2.5 times as fast alone as among all others, and a plan with
// its merge takes as long as 4 steps.
constexpr float kMaxFixedShares = 2.5f;
constexpr int kFreeFixedSteps = 4;

// What holds for the whole call.
struct Survey {
  static constexpr uint32_t kEndless = INT32_MAX, kMaxSteps = (1u << 31) / device::kWarp;
  int32_t first_token, end_token;  // of all sequences
  uint32_t part_steps;             // a tile has a part for each so many steps
  uint32_t fixed_steps;            // the most that a sequence may have in its fixed place
  uint32_t max_steps;              // kEndless if a sequence has several tiles
  bool ordered;                    // whether query_starts never falls

  struct Findings {
    uint32_t steps;      // it stops at kMaxSteps, where there is too much work to need splitting
    uint32_t max_steps;  // its top bit tells of disorder
    uint32_t first_token, end_token;

    DEVICE Findings of_warp() const {
      return {min(device::warp_sum(steps), kMaxSteps), device::warp_max(max_steps),
              device::warp_max(first_token), device::warp_max(end_token)};
    }
  };

  static constexpr int kMaxThreads = 256;
  using Shared = Findings[kMaxThreads / device::kWarp];

  // Each warp looks at all of a few sequences, which needs no barrier.
  static DEVICE bool are_few(const Batch& batch) {
    return int32_t(batch.args.sequences) <= device::kWarp;
  }
  static DEVICE int32_t first_index(const Batch& batch) {
    return are_few(batch) ? lane() : device::thread();
  }

  // The first sequence that this thread looks at.
  static DEVICE Sequence read_first(const Batch& batch) {
    return Sequence::read(batch.args, min(first_index(batch), int32_t(batch.args.sequences) - 1));
  }

  // The block's first `threads` threads call this together, once. sync() is their barrier.
  template <class Sync>
  static DEVICE Survey take(const Batch& batch, Sequence sequence, Shared& shared, int threads,
                            Sync sync) {
    Findings own{0, 0, first_index(batch) == 0 ? uint32_t(sequence.first_token) : 0};
#pragma unroll 1
    for (int32_t index = first_index(batch); index < int32_t(batch.args.sequences);
         index += threads) {
      if (index >= threads) sequence = Sequence::read(batch.args, index);
      const uint32_t tiles = sequence.tiles(batch), steps = sequence.mean_steps(batch);
      const uint64_t all_steps = uint64_t{tiles * uint32_t(batch.kv_heads.value())} * steps;
      own.steps = min<uint64_t>(own.steps + all_steps, kMaxSteps);
      own.max_steps = max(own.max_steps, sequence.queries() < 0 ? UINT32_MAX
                                         : tiles > 1            ? kEndless
                                                                : tiles * steps);
      own.end_token = max<uint32_t>(own.end_token, sequence.end_token);
    }
    Findings all = own.of_warp();
    if (!are_few(batch)) {
      if (lane() == 0) shared[warp()] = all;
      sync();
      all = (lane() * device::kWarp < threads ? shared[lane()] : Findings{}).of_warp();
    }
    const int32_t first_token = all.first_token;
    // Out of order, the count of steps is wrong, and so are the fixed places' tokens.
    const bool ordered = all.max_steps <= kEndless;
    const bool counted = ordered && all.steps < kMaxSteps;
    const uint32_t share =
        counted ? batch.slots.divide(int32_t(all.steps + batch.slots.value() - 1)).whole : kEndless;
    const float fixed_steps = (kMaxFixedShares * share + kFreeFixedSteps) * batch.fixed_parts;
    return {first_token,
            max<int32_t>(all.end_token, first_token),
            max<uint32_t>(share, batch.min_part_steps),
            ordered ? uint32_t(device::fmin(fixed_steps, 0x1p30f)) : 0,
            min(all.max_steps, kEndless),
            ordered};
  }

  DEVICE bool plans_any() const { return max_steps > fixed_steps; }

  DEVICE bool plans(const Batch& batch, const Sequence& sequence) const {
    return sequence.tiles(batch) > 1 || sequence.mean_steps(batch) > fixed_steps;
  }
};

// Numbers the planned work, or with kOnlySplit its parts of split tiles, whose number is their
// slot. A warp keeps a plan for itself, a sequence in each lane, and asks for rising numbers.
template <bool kOnlySplit>
class Plan {
 public:
  DEVICE Work find(const Batch& batch, const Survey& survey, uint32_t number) {
    while (number >= count_) {
      if (first_index_ + device::kWarp >= int32_t(batch.args.sequences)) return {};
      advance(batch, survey);
    }
    const int owner = device::first_lane(device::ballot(number < end_number_));
    const auto of_owner = [&](uint32_t value) { return device::shuffle(value, owner); };
    const Sequence sequence = own_.of_lane(owner);
    const uint32_t parts = of_owner(parts_), tiles = sequence.tiles(batch);
    const uint32_t heads = batch.kv_heads.value(), behind = of_owner(end_number_) - number;
    const uint32_t own = tiles * parts * heads - behind;

    uint32_t rank, head, part = 0;
    if (parts > 1 || heads == 1u << batch.head_run_log) {
      const auto [whole, rest] = batch.kv_heads.divide(int32_t(own));
      rank = whole, head = rest;
      if (parts > 1) part = rank % parts, rank /= parts;
    } else {
      // A run of kv heads goes through all tiles before the next begins, so that L2 holds its keys.
      const uint32_t turn = own >> batch.head_run_log, run = turn / tiles;
      rank = turn - run * tiles, head = own + ((run - turn) << batch.head_run_log);
    }
    // Later tiles see more keys, so they go first.
    return sequence.work(batch, first_index_ + owner, tiles - 1 - rank, head, part, parts,
                         of_owner(end_slot_) - behind);
  }

 private:
  DEVICE void advance(const Batch& batch, const Survey& survey) {
    const int32_t earlier_end = last_lane(own_.end_token);
    const int32_t index = (first_index_ += device::kWarp) + lane();
    own_ = index < int32_t(batch.args.sequences) ? Sequence::read(batch.args, index) : Sequence{};
    if (!survey.ordered) put_in_order(max(earlier_end, survey.first_token));

    const uint32_t steps = own_.mean_steps(batch);
    parts_ = steps / 2 < survey.part_steps ? 1 : steps / survey.part_steps;
    const bool counts = survey.plans(batch, own_) && (!kOnlySplit || parts_ > 1);
    const uint32_t works = counts * own_.tiles(batch) * parts_ * uint32_t(batch.kv_heads.value());
    end_number_ = count_, end_slot_ = last_lane(end_slot_);
    if (!device::ballot(works > 0)) return;
    end_number_ += warp_scan(works);
    count_ = last_lane(end_number_);
    if constexpr (kOnlySplit) {
      end_slot_ = end_number_;
    } else if (device::ballot(parts_ > 1)) {
      end_slot_ += warp_scan(parts_ > 1 ? works : 0);
    }
  }

  DEVICE void put_in_order(int32_t start) {
    uint32_t end = max(own_.end_token, start);
#pragma unroll 1
    for (int by = 1; by < device::kWarp; by *= 2) end = max(end, device::shuffle_up(end, by));
    const int32_t before = device::shuffle_up(end, 1);
    own_.first_token = lane() ? before : start, own_.end_token = end;
  }

  int32_t first_index_ = -device::kWarp;
  uint32_t count_ = 0;  // up to the last lane's sequence
  Sequence own_{};
  uint32_t parts_, end_number_, end_slot_ = 0;
};

}  // namespace llm_kernels::attention
