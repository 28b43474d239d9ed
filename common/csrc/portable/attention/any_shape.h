#pragma once

#include "launch/attention.h"

namespace llm_kernels::attention {

// Takes every call, slowly.
void launch_any_shape(const AttentionArgs& args, Context& context);

}  // namespace llm_kernels::attention
