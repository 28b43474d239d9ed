// Tall tiles on mma.sync, whose warps all use the same keys.
#include "attention/mma_attention.h"

namespace llm_kernels {
namespace {

template <int kChannels, int kWarps, int kKeys, int kBlocks>
struct Prefill {
  static constexpr int kSize = kChannels, kValueSize = kChannels, kWarpKeys = kKeys;
  static constexpr int kRowWarps = kWarps, kChannelWarps = 1, kKeyWarps = 1;
  static constexpr int kResidentBlocks = kBlocks, kMinPartKeys = 512;
};

using Prefill64 = Prefill<64, 4, 64, 2>;
using Prefill128 = Prefill<128, 4, 64, 2>;
using Prefill256 = Prefill<256, 4, 32, 2>;

}  // namespace

void launch_prefill(const AttentionArgs& args, QueryCounts queries, Context& context) {
  const int64_t size = max(args.cache.keys.size, args.cache.values.size);
  if (size <= 64) return launch_mma<Prefill64>(args, queries, context);
  if (size <= 128) return launch_mma<Prefill128>(args, queries, context);
  launch_mma<Prefill256>(args, queries, context);
}

}  // namespace llm_kernels
