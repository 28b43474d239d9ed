// Tiles of 16 rows, which are bound by memory. Four warps' stages are about 32 KB.
#include "attention/mma_launch.h"

namespace llm_kernels::attention {
namespace {

template <int kChannels, int kValueChannels, int kSlices, int kKeys>
struct Decode {
  static constexpr int kSize = kChannels, kValueSize = kValueChannels, kTeamKeys = kKeys;
  static constexpr int kRowWarps = 1, kChannelWarps = kSlices;
  static constexpr int kMinPartKeys = 128;
};

using Decode64 = Decode<64, 64, 1, 32>;
using Decode128 = Decode<128, 128, 1, 16>;
using Decode256 = Decode<256, 256, 2, 16>;
using Wide = Decode<kMaxWideSize, kMaxWideSize, 4, 16>;
using Latent = Decode<kMaxLatentSize, kMaxWideSize, 4, 32>;

}  // namespace

void launch_decode(const Batch& batch, Context& context) {
  const int64_t size = head_size(batch);
  if (size <= 64) return launch_mma<Decode64>(batch, context);
  if (size <= 128) return launch_mma<Decode128>(batch, context);
  launch_mma<Decode256>(batch, context);
}

void launch_wide(const Batch& batch, bool latent, Context& context) {
  latent ? launch_mma<Latent>(batch, context) : launch_mma<Wide>(batch, context);
}

}  // namespace llm_kernels::attention
