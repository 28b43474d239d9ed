// The experts of a few tokens, in two launches and with no plan.
#pragma once

#include "experts/routing.h"

namespace llm_kernels {

// May decline, before it launches anything.
bool try_streamed(const ExpertsArgs& args, const Routing& routing, Context& context);

struct ExpertKnobs {
  int most_slots = 32, ahead[2] = {0, 2}, release = 3, per_sm[2] = {1, 1}, only = 3, bulk[2] = {},
      cross = 0, depth[2] = {2, 2};
};
inline ExpertKnobs expert_knobs;

}  // namespace llm_kernels
