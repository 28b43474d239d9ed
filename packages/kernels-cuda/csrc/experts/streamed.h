// The experts of a few tokens, in two launches and with no plan.
#pragma once

#include "experts/routing.h"

namespace llm_kernels {

// May decline, before it launches anything.
bool try_streamed(const ExpertsArgs& args, const Routing& routing, Context& context);

struct ExpertKnobs {
  int most_slots = 32, warps[2] = {0, 0}, cross = 0, only = 3, late = 1;
};
inline ExpertKnobs expert_knobs;

}  // namespace llm_kernels
