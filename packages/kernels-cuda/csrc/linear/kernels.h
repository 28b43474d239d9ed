// The kernels of products that are not tiled.
#pragma once

#include "linear/product.h"

namespace llm_kernels {

// Streams the weights past a few tokens, or declines. It takes any product, even one whose input
// is yet to be `quantised` for an fp8 weight.
bool try_streamed(const Product& product, bool quantised, Context& context);

// The slow kernel, for any shape and type. It follows the weight's `order`, but an fp8 weight with
// columns needs codes.
void launch_product_simple(const Product& product, Context& context);

}  // namespace llm_kernels
