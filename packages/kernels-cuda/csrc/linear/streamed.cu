#include "linear/kernels.h"
#include "linear/stream_products.h"

namespace llm_kernels {
namespace {

constexpr int kMaxSharedTokens = 4, kMaxHeldTokens = 16;
constexpr int kMaxQuantised = 32768;

template <class Format, bool kLongGroups>
bool try_either(const Product& product, bool quantised, Context& context) {
  const bool quantises = Format::kFp8 && !quantised;
  if (quantises && product.tokens * product.weight.columns > kMaxQuantised) return false;
  if (product.tokens <= kMaxSharedTokens &&
      try_launch<TileByTile<Format, kLongGroups>>(product, quantised, context)) {
    return true;
  }
  return !quantises && try_launch<StepByStep<Format, kLongGroups>>(product, quantised, context);
}

}  // namespace

bool try_streamed(const Product& product, bool quantised, Context& context) {
  const Weight& weight = product.weight;
  if (product.tokens > kMaxHeldTokens || context.batch_invariant || product.groups.tiles ||
      product.addend.data || !suits_stream(weight, product.gate, product.type) ||
      !aligned(16, quantised ? 1 : 2, product.input.data, product.input.stride) ||
      !aligned(4, 2, product.out.data, product.out.stride) || !aligned(4, 2, product.bias.data)) {
    return false;
  }
  bool launched;
  with_format(weight, product.type, [&](auto format) {
    using Format = decltype(format);
    launched = has_long_groups(weight, product.type)
                   ? try_either<Format, Format::kInt4>(product, quantised, context)
                   : try_either<Format, false>(product, quantised, context);
  });
  return launched;
}

}  // namespace llm_kernels
