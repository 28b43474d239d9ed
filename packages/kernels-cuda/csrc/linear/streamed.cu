// When a linear layer is streamed, by which kernel, and in how many blocks.
#include <optional>

#include "linear/kernels.h"
#include "linear/stream_products.h"

namespace llm_kernels {
namespace {

constexpr int kMaxTokens = 16;

// Every block quantises all of the input. On an H100 that costs less than a launch of its own,
// which takes 0.8 us, up to about this many elements.
constexpr int kMaxQuantised = 24576;

// Behind an early launch, two steps a warp take 1.5 to 3 us off a decoder layer on an H100. More
// delay the input. Behind a plain kernel they would only delay the first copies.
constexpr int kPrefetchedSteps = 2;

// Each wave reads the input again, so a block must have some tiles to show for it.
constexpr int kMinTilesInWaves = 4;

template <class Streamed>
struct Launch {
  Streamed kernel;
  int blocks;
  int64_t waves, shared_bytes;

  // An SM that still runs the previous kernel may be passed over, and two blocks on another would
  // take twice as long: 57 us for a decoder layer in int4 on an H100, not 44. So a block takes over
  // half of the shared memory.
  bool operator()(Context& context) const {
    const size_t alone = device::traits(context).shared_bytes / 2 + 1024;
    device::launch(kernel, {blocks, Streamed::kThreads, max<size_t>(shared_bytes, alone)}, context);
    return true;
  }
};

// A block for each SM, in the fewest waves whose sums fit shared memory.
template <class Streamed>
std::optional<Launch<Streamed>> divide(const Product& product, bool quantised, int depth,
                                       int prefetched, const device::Traits& gpu) {
  StreamPlan plan{int(ceil_div(product.weight.rows, kTileRows)), 0, depth, prefetched};
  for (int64_t waves = ceil_div(plan.tiles, gpu.cores * Streamed::kMaxTiles);; ++waves) {
    plan.blocks = int(min<int64_t>(plan.tiles, waves * gpu.cores));
    if (Streamed::kTakesSpareTiles) plan.blocks = int(ceil_div(plan.tiles, plan.most_tiles()));
    if (waves > 1 && plan.most_tiles() < kMinTilesInWaves) return std::nullopt;
    const Streamed kernel(product, quantised, plan);
    const int64_t bytes = kernel.input_offset + kernel.input_bytes();
    if (bytes < int64_t(gpu.shared_bytes))
      return Launch<Streamed>{kernel, plan.blocks, waves, bytes};
  }
}

// Up to 8 tokens the whole input is the faster by 0.3 to 3 us on an H100, unless it costs a wave.
template <class Format, bool kLongGroups>
bool try_either(const Product& product, bool quantised, Context& context) {
  using Whole = TileByTile<Format, kLongGroups>;
  const device::Traits& gpu = device::traits(context);
  const int prefetched = !product.paired && device::launches_early(context) ? kPrefetchedSteps : 0;
  const auto whole_at = [&](int depth) {
    if (product.tokens > Whole::Input::kTokens) return std::optional<Launch<Whole>>{};
    return divide<Whole>(product, quantised, depth, prefetched, gpu);
  };
  if (Format::kFp8 && !quantised) {
    if (product.tokens * product.weight.columns > kMaxQuantised) return false;
    const auto deep = whole_at(kDeep), whole = deep ? deep : whole_at(kShallow);
    return whole && (*whole)(context);
  }
  const auto whole = whole_at(kShallow);
  if (whole && whole->waves == 1) return (*whole)(context);
  const auto held = divide<StepByStep<Format, kMaxTokens, kLongGroups>>(product, quantised,
                                                                        kShallow, prefetched, gpu);
  if (whole && (!held || whole->waves <= held->waves)) return (*whole)(context);
  // In several waves Hopper's wgmma is as fast, or up to 13% faster, on an H200.
  return held && (held->waves == 1 || !gpu.sm90a) && (*held)(context);
}

}  // namespace

bool try_streamed(const Product& product, bool quantised, Context& context) {
  const Weight& weight = product.weight;
  if (product.tokens > kMaxTokens || context.batch_invariant || product.groups.tiles ||
      !suits_stream(weight, product.gate, product.type) ||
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
