// A linear layer, on one tier's kernels or on the vendor's library.
#pragma once

#include "portable/linear/product.h"

namespace llm_kernels {

// Up to this many tokens the weights' bytes bound a product on any GPU. Only Hopper was measured.
constexpr int kMaxPlainTokens = 16;

inline Product product_of(const LinearArgs& args) {
  return {args.out,    args.input,  args.input_scales,
          args.tokens, args.weight, {const_cast<void*>(args.bias), 0},
          args.gate,   args.type};
}

// A plain weight goes to the library above `most_plain_tokens`, or if it does not suit the kernels.
void launch_layer(const LinearArgs& args, const TiledKernels& kernels, int most_plain_tokens,
                  Context& context);

}  // namespace llm_kernels
