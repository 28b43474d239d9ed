// Tall tiles on mma.sync, whose warps all use the same keys.
#include "attention/mma_launch.h"

namespace llm_kernels::attention {
namespace {

template <int kChannels, int kKeys>
struct Prefill {
  static constexpr int kSize = kChannels, kValueSize = kChannels, kTeamKeys = kKeys;
  static constexpr int kRowWarps = 4, kChannelWarps = 1;
  static constexpr int kMinPartKeys = 512;
};

using Prefill64 = Prefill<64, 64>;
using Prefill128 = Prefill<128, 64>;
using Prefill256 = Prefill<256, 32>;

}  // namespace

void launch_prefill(const Batch& batch, Context& context) {
  const int64_t size = head_size(batch);
  if (size <= 64) return launch_mma<Prefill64>(batch, context);
  if (size <= 128) return launch_mma<Prefill128>(batch, context);
  launch_mma<Prefill256>(batch, context);
}

}  // namespace llm_kernels::attention
