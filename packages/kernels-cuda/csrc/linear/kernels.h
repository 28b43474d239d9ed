// The kernels of linear layers that are not tiled.
#pragma once

#include "linear/product.h"

namespace llm_kernels {

// Streams the weights past a few tokens, or declines. It takes any product, even one whose input
// is yet to be `quantised` for an fp8 weight.
bool try_streamed(const Product& product, bool quantised, Context& context);

}  // namespace llm_kernels
