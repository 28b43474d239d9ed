// The experts of a few tokens, in two launches and with no plan.
#pragma once

#include "portable/slots.h"

namespace llm_kernels {

// May decline, before it launches anything.
bool try_streamed(const ExpertsArgs& args, const Routing& routing, Context& context);

}  // namespace llm_kernels
