// Which tuned kernel takes a product.
#include "linear/kernels.h"
#include "portable/block.h"
#include "portable/linear/layer.h"

namespace llm_kernels {
namespace {

// Plain weights go to cuBLAS above this many tokens. On an H200 it is about as fast at 64, and up
// to a quarter faster at 128, but a gate then takes another launch.
constexpr int kMaxPlainTokensSm90 = 64, kMaxGatedTokensSm90 = 128;

bool has_sm90(const Context& context) {
  return launch_product_sm90 && device::traits(context).sm90a;
}

bool suit(const Weight& weight, Gate gate, Float type, const Context&) {
  return suits_tiles(weight, gate, type);
}

int tile_tokens(const Weight& weight, double mean_tokens, const Context& context) {
  return (has_sm90(context) ? sm90_tile_tokens : mma_tile_tokens)(weight, mean_tokens);
}

void launch_first(const Product& product, Context& context) {
  if (try_streamed(product, product.weight.is_fp8(), context)) return;
  if (has_sm90(context) && launch_product_sm90(product, context)) return;
  launch_product_mma(product, context);
}

}  // namespace

TiledKernels tuned_tiles() { return {suit, tile_tokens, launch_first}; }

bool launch_tuned(const LinearArgs& args, Context& context) {
  if (try_streamed(product_of(args), args.quantised, context)) return true;
  const int most = !has_sm90(context)        ? kMaxPlainTokens
                   : args.gate == Gate::none ? kMaxPlainTokensSm90
                                             : kMaxGatedTokensSm90;
  launch_layer(args, tuned_tiles(), most, context);
  return true;
}

}  // namespace llm_kernels
