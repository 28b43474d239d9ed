// A product of any shape: what the tiled kernels cannot take is made to suit them, or goes to a
// slow kernel.
#pragma once

#include "portable/integers.h"
#include "portable/linear/product.h"

namespace llm_kernels {

// A Product without its limits: any type, fp8 format, width and alignment, a weight with an `order`
// or no columns, and an input that is quantised as LinearArgs says. The weight's rows and columns
// and the tokens must fit 31 bits.
struct AnyProduct : Product {
  bool quantised;        // whether the input is fp8 codes already
  int64_t input_tokens;  // the input's rows, which are `tokens` unless Groups::input_rows is set
};

// Rows that start on 16 bytes, of elements of `element` bytes.
inline Matrix scratch_rows(int64_t rows, int64_t columns, int element, Context& context) {
  const int64_t stride = round_up(columns, 16 / element);
  return {context.scratch(rows * stride * element), stride};
}

// The first step of launch(): an fp8 weight's input becomes codes in scratch memory, unless it is.
Product with_input_quantised(const AnyProduct& product, Context& context);

// Any launch that it adds ahead of the product writes only scratch memory.
void launch(const AnyProduct& product, const TiledKernels& kernels, Context& context);

}  // namespace llm_kernels
