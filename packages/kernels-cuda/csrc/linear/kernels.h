// CUDA's tuned products.
#pragma once

#include "portable/linear/product.h"

namespace llm_kernels {

// Whether they take this weight.
inline bool suits_tiles(const Weight& weight, Gate gate, Float type) {
  return fits_tiles(weight, gate, type) && (!weight.is_fp8() || weight.fp8 == Fp8::e4m3fn);
}

// The first that accepts of the streamed kernel, Hopper's and the one on mma.sync.
TiledKernels tuned_tiles();

// Streams the weights past a few tokens, or declines. It takes any product, even one whose input
// is yet to be `quantised` for an fp8 weight.
bool try_streamed(const Product& product, bool quantised, Context& context);

// The first pair is null in a build without sm_90.
[[gnu::weak]] int sm90_tile_tokens(const Weight& weight, double mean_tokens);
[[gnu::weak]] bool launch_product_sm90(const Product& product, Context& context);
int mma_tile_tokens(const Weight& weight, double mean_tokens);
void launch_product_mma(const Product& product, Context& context);  // takes tiles of any height

}  // namespace llm_kernels
