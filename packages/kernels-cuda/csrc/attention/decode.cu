// Tiles of 16 rows, which are bound by memory. A stage is about 32 KB.
#include "attention/mma_attention.h"

namespace llm_kernels {
namespace {

template <int kChannels, int kValueChannels, int kSlices, int kKeysOfWarp>
struct Decode {
  static constexpr int kSize = kChannels, kValueSize = kValueChannels, kWarpKeys = kKeysOfWarp;
  static constexpr int kRowWarps = 1, kChannelWarps = kSlices, kKeyWarps = 4 / kSlices;
  static constexpr int kResidentBlocks = 2, kMinPartKeys = 128;
};

using Decode64 = Decode<64, 64, 1, 32>;
using Decode128 = Decode<128, 128, 1, 16>;
using Decode256 = Decode<256, 256, 2, 16>;
using Wide = Decode<kMaxWideSize, kMaxWideSize, 4, 16>;
using Latent = Decode<kMaxLatentSize, kMaxWideSize, 4, 32>;

}  // namespace

void launch_decode(const AttentionArgs& args, QueryCounts queries, Context& context) {
  const int64_t size = max(args.cache.keys.size, args.cache.values.size);
  if (size <= 64) return launch_mma<Decode64>(args, queries, context);
  if (size <= 128) return launch_mma<Decode128>(args, queries, context);
  launch_mma<Decode256>(args, queries, context);
}

void launch_wide(const AttentionArgs& args, QueryCounts queries, bool latent, Context& context) {
  latent ? launch_mma<Latent>(args, queries, context) : launch_mma<Wide>(args, queries, context);
}

}  // namespace llm_kernels
