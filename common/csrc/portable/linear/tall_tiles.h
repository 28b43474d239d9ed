#pragma once

#include "portable/block.h"
#include "portable/linear/product.h"

namespace llm_kernels {

// The tokens of a tall tile, on a device with warps of `lanes`. More would spill on AMD and Intel.
constexpr int tall_tokens(int lanes) { return min(64, 2 * lanes); }

// The order of its sums depends on the number of tokens.
void launch_tall_tiles(const Product& product, int64_t tiles, Context& context);

}  // namespace llm_kernels
