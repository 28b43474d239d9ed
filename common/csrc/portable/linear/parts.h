// A linear layer whose columns several blocks have divided.
#pragma once

#include "portable/block.h"
#include "portable/linear/product.h"

namespace llm_kernels {

// Sums in fp32, [parts, tokens, the weight's rows].
struct Parts {
  float* sums;
  int count;

  DEVICE float* at(const Product& product, int part, int token, int row) const {
    return sums + (part * product.tokens + token) * product.weight.rows + row;
  }
};

// With scratch memory for the sums, unless there is one part, which needs none.
Parts make_parts(const Product& product, int count, Context& context);

// Adds the parts in order, and writes the product's result.
void launch_sum(const Product& product, const Parts& parts, Context& context);

}  // namespace llm_kernels
