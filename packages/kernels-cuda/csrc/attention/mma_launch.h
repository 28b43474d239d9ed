// Chooses the blocks, warps and clusters of attention on mma.sync.
#pragma once

#include "attention/mma_attention.h"

namespace llm_kernels::attention {

// The blocks that run at once. Clusters of more than two cannot use all SMs: on an H200, 256 blocks
// in clusters of four take two waves.
inline int slots_for(int cluster, int resident, const Context& context) {
  const int sms = cluster > 2 ? sm_count(context) * 7 / 8 : sm_count(context);
  return sms * resident / cluster * cluster;
}

// An SM holds eight warps. If each tile can have an SM, they are one block, which merges faster
// than a cluster does. Otherwise they are two, so that one streams while the other starts or ends.
template <class Chosen>
void launch_mma(const Batch& batch, int min_part_keys, Context& context) {
  constexpr size_t kReserved = 1024;  // of shared memory, for each block
  constexpr int kFewTeams = 4 / Chosen::kTeamWarps;
  const auto shared_bytes = [](int teams) {
    return sizeof(typename Chosen::Shared) + teams * sizeof(typename Chosen::Team);
  };
  const device::Traits& gpu = device::traits(context);
  const AttentionArgs& args = batch.args;
  const int64_t places = Chosen::kDecode ? args.sequences * args.cache.kv_heads : 0;
  const bool spreads = Chosen::kDecode && !context.batch_invariant;
  const bool large =
      spreads && places <= gpu.cores && shared_bytes(2 * kFewTeams) < gpu.shared_bytes;
  const int teams = large ? 2 * kFewTeams : kFewTeams;
  const int resident = !large && 2 * shared_bytes(teams) + kReserved < gpu.shared_bytes ? 2 : 1;
  int cluster = spreads && gpu.has_clusters() ? kMaxCluster : 1;
  while (cluster > 1 && places * cluster > slots_for(cluster, resident, context)) cluster /= 2;
  const int slots = slots_for(cluster, resident, context);

  Chosen kernel{{}, ceil_log2(cluster), teams, Divisor(args.cache.values.size / 4), {}, batch};
  const Tiling tiling{Chosen::kRows, teams * Chosen::kKeys, min_part_keys, slots,
                      Chosen::kDecode * cluster};
  kernel.partials = tile_batch(kernel.batch, tiling, context);
  const int64_t blocks = count_blocks(kernel.batch, kernel.partials, places * cluster);
  device::launch(kernel,
                 {round_up(blocks, cluster), teams * Chosen::kTeamWarps * device::kWarp,
                  shared_bytes(teams), cluster},
                 context);
  launch_merge(kernel.batch, kernel.partials, context);
}

template <class Config>
void launch_mma(const Batch& batch, Context& context) {
  if (batch.args.cache.quantised) {
    return launch_mma<MmaAttention<F16, true, Config>>(batch, Config::kMinPartKeys, context);
  }
  with_half_type(batch.args.type, [&](auto element) {
    launch_mma<MmaAttention<decltype(element), false, Config>>(batch, Config::kMinPartKeys,
                                                               context);
  });
}

}  // namespace llm_kernels::attention
