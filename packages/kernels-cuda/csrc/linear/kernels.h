// The kernels of linear layers that are not tiled.
#pragma once

#include "linear/product.h"

namespace llm_kernels {

// Streams the weights past a few tokens, or declines.
bool try_streamed(const LinearArgs& args, Context& context);

}  // namespace llm_kernels
