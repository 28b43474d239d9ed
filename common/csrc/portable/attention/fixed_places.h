// The places in the grid at which the portable decode kernel starts with no plan.
#pragma once

#include "portable/attention/plan.h"

namespace llm_kernels::attention {

// Each sequence and kv head has `parts` places. Where those are several, their results fill the
// slots that a plan would use. So either all sequences keep their places, or none does.
struct FixedPlaces {
  Divisor sequences;
  int32_t parts;  // 0 if there are no places

  struct Place {
    int32_t sequence, kv_head, part;  // it exists if `part` is less than `parts`
  };

  // All first parts come first, so that those of short sequences go to different SMs.
  DEVICE Place at(const Batch& batch, int32_t number) const {
    const auto [rank, kv_head] = batch.kv_heads.divide(number);
    const auto [part, sequence] = sequences.divide(rank);
    return {sequence, kv_head, part};
  }

  DEVICE Work work(const Batch& batch, const Place& place, const Sequence& sequence) const {
    const int32_t used = min<int32_t>(parts, sequence.mean_steps(batch));
    if (place.part >= used) return {};
    const int32_t slot =
        (place.sequence * parts + place.part) * int32_t(batch.kv_heads.value()) + place.kv_head;
    return sequence.work(batch, place.sequence, 0, place.kv_head, place.part, used, slot);
  }

  // Decides for all sequences, unless Batch::fixed_parts leaves that to each. A plan costs about a
  // step, so a part may have one more than the plan would give it.
  DEVICE Survey settle(const Batch& batch, Survey survey) const {
    const bool even = survey.max_steps < Survey::kEndless &&
                      survey.max_steps <= uint64_t(parts) * (survey.part_steps + 1);
    if (even && !batch.fixed_parts) survey.fixed_steps = survey.max_steps;
    return survey;
  }
};

}  // namespace llm_kernels::attention
