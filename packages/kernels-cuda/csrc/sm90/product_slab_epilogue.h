// The epilogue with the weight on the left. A slab's parts add up in its first consumer, and its
// splits in the block that owns each unit of tokens, both in a fixed order.
#pragma once

#include "sm90/product_results.h"

namespace llm_kernels {

template <class Shared>
class SlabEpilogue {
  using T = typename Shared::T;
  using Job = typename Shared::Job;
  using Sums = float[Shared::kTokens / 2];
  static constexpr int kUnits = Shared::kTokens / kUnitTokens,
                       kUnitQuads = kUnitBytes / sizeof(Quad);
  // The results leave in rounds, through two tiles in turn.
  static constexpr int kTileBytes = Shared::kStagingBytes / 2;
  static constexpr int kRoundUnits = kTileBytes / (kUnitTokens * kSwizzleBytes);

 public:
  DEVICE SlabEpilogue(const ProductParams& params, Shared& shared, const ClusterPlace& place,
                      int consumer)
      : p_(params),
        shared_(shared),
        place_(place),
        box_(consumer, params.plan.slabs),
        thread_(unsigned(device::thread()) % kWarpgroup) {}

  DEVICE void finish(Sums& sums, const Job& job, const Work& work) {
    uint32_t owned = ~0u;  // a bit for each unit
    // The tallest tile is for many tokens, which need no division of the columns.
    if constexpr (Shared::kTokens < 256) {
      if (p_.plan.parts > 1) add_parts(sums);
      if (box_.part > 0) return;
      if (p_.plan.splits > 1) owned = add_splits(sums, work.count);
      if (owned == 0) return;
    }
    scale(sums, job);
    Pack<T, 8> rounded[kUnits];
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      rounded[unit] = Pack<T, 8>::of([&](int i) { return sums[8 * unit + i]; });
    }
    const ResultWriter<Shared> writer(p_, job, work, box_.slab);
    const int staged = thread_ / 8;
    if (!p_.gated) {
#pragma unroll
      for (int first = 0; first < kUnits; first += kRoundUnits) {
        if (first > 0 && first * kUnitTokens >= work.count) break;
        const char* tile = stage(rounded, first);
#pragma unroll
        for (int i = 0; i < kRoundUnits; ++i) {
          writer.write_plain(tile, i * kUnitTokens + staged, (first + i) * kUnitTokens + staged,
                             owned >> (first + i) & 1);
        }
      }
      return;
    }
#pragma unroll 1
    for (int first = 0; first * kUnitTokens < work.count; first += kRoundUnits) {
      writer.template write_gated<kRoundUnits>(
          stage(rounded, first), staged, first * kUnitTokens + staged, kUnitTokens, owned >> first);
    }
  }

 private:
  DEVICE void add_parts(Sums& sums) const {
    const int others = p_.plan.parts - 1, threads = p_.plan.parts * kWarpgroup;
    Quad* quads = reinterpret_cast<Quad*>(shared_.dynamic(p_.layout.parts_at)) + thread_ +
                  box_.slab * others * kUnits * kUnitQuads;
    if (box_.part > 0) {
      quads += (box_.part - 1) * kUnits * kUnitQuads;
#pragma unroll
      for (int i = 0; i < 2 * kUnits; ++i) quads[i * kWarpgroup] = quad_of(sums, i);
      named_barrier_arrive(kPartsWritten + box_.slab, threads);
      named_barrier_sync(kPartsRead + box_.slab, threads);
      return;
    }
    named_barrier_sync(kPartsWritten + box_.slab, threads);
#pragma unroll 1
    for (int part = 0; part < others; ++part, quads += kUnits * kUnitQuads) {
#pragma unroll
      for (int i = 0; i < 2 * kUnits; ++i) add_quad(sums, i, quads + i * kWarpgroup);
    }
    named_barrier_arrive(kPartsRead + box_.slab, threads);
  }

  // The splits own the units in turn. A block with splits has only one item.
  DEVICE uint32_t add_splits(Sums& sums, int count) const {
    const int splits = p_.plan.splits, others = splits - 1, split = place_.split;
    Mbarrier& landed = shared_.splits_landed[box_.slab];
    Quad* const inbox = thread_ + reinterpret_cast<Quad*>(shared_.dynamic(
                                      p_.layout.splits_at + box_.slab * p_.layout.inbox_bytes));
    uint32_t owned = 0;
    Quad* round = inbox;
    int owner = 0;
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      if (unit > 0 && unit * kUnitTokens >= count) break;
      if (owner == split) {
        owned |= 1 << unit;
      } else {
        Quad* to = round + (split - (split > owner)) * kUnitQuads;
        const int block = owner * p_.plan.sharers + place_.sharer;
        landed.store_remote(block, to, quad_of(sums, 2 * unit).words);
        landed.store_remote(block, to + kWarpgroup, quad_of(sums, 2 * unit + 1).words);
      }
      if (++owner == splits) owner = 0, round += others * kUnitQuads;
    }
    if (owned == 0) return 0;
    if (thread_ == 0) landed.arrive_expect_tx(device::count_lanes(owned) * others * kUnitBytes);
    landed.wait_once();
#pragma unroll 1
    for (int i = 0; i < others; ++i) {
      const Quad* from = inbox + i * kUnitQuads;
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) {
        if (!(owned >> unit & 1)) continue;
        add_quad(sums, 2 * unit, from);
        add_quad(sums, 2 * unit + 1, from + kWarpgroup);
        from += others * kUnitQuads;
      }
    }
    return owned;
  }

  DEVICE void scale(Sums& sums, const Job& job) const {
    const int row = box_.slab * kSlabRows + thread_ / device::kWarp * 16 + fragment_row();
    if constexpr (Shared::kRowScales) {
      const float rows[] = {job.row_scales[row], job.row_scales[row + 8]};
#pragma unroll
      for (int i = 0; i < 8 * kUnits; i += 2) {
        const float2 tokens =
            *reinterpret_cast<const float2*>(&job.token_scales[i / 4 * 8 + 2 * fragment_part()]);
        sums[i] = __fmul_rn(sums[i] * rows[i / 2 % 2], tokens.x);
        sums[i + 1] = __fmul_rn(sums[i + 1] * rows[i / 2 % 2], tokens.y);
      }
    }
    if (!p_.product.bias.data) return;
    const float bias[] = {load_float(&job.bias[row]), load_float(&job.bias[row + 8])};
#pragma unroll
    for (int i = 0; i < 8 * kUnits; ++i) sums[i] += bias[i / 2 % 2];
  }

  // Transposes the round that starts at unit `first` into the next tile.
  DEVICE const char* stage(const Pack<T, 8> (&rounded)[kUnits], int first) {
    char* tile = shared_.dynamic(p_.layout.results_at + box_.slab * Shared::kStagingBytes + turn_);
    turn_ ^= kTileBytes;
    char* own =
        tile + swizzled_offset<kSwizzleBytes>(lane() / 16 * 8 + lane() % 8,
                                              (thread_ / device::kWarp * 2 + lane() / 8 % 2) * 16);
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const int in_round = unit % kRoundUnits;
      store_matrices<true>(own + in_round * kUnitTokens * kSwizzleBytes, rounded[unit].words,
                           unit - in_round == first);
    }
    named_barrier_sync(kResultsStaged + box_.slab, kWarpgroup);
    return tile;
  }

  const ProductParams& p_;
  Shared& shared_;
  const ClusterPlace& place_;
  const BoxPlace box_;
  const int thread_;
  int turn_ = 0;
};

}  // namespace llm_kernels
