// From a consumer's sums to the result. A slab's parts add up in its first consumer, and its splits
// in the block that owns each unit of tokens, both in a fixed order. The rounded sums then go
// through shared memory, which turns them from rows of the weight into rows of the result.
#pragma once

#include "linear/gate.h"
#include "sm90/product_shared.h"

namespace llm_kernels {

template <class Shared>
class ProductEpilogue {
  using T = typename Shared::T;
  using Job = typename Shared::Job;
  using Sums = float[Shared::kTokens / 2];
  using Quad = Pack<float, 4>;
  static constexpr int kUnits = Shared::kTokens / kUnitTokens;
  static constexpr int kStagedUnits = Shared::kShape.staged_tokens() / kUnitTokens;
  static constexpr int kStagingBytes = Shared::kShape.staging_bytes();
  static constexpr int kUnitQuads = kUnitBytes / sizeof(Quad);
  // The tallest tile is for many tokens, which need no division of the columns.
  static constexpr bool kDivides = Shared::kTokens < 256;

 public:
  DEVICE ProductEpilogue(const ProductParams& params, Shared& shared, const ClusterPlace& place,
                         int consumer)
      : p_(params),
        shared_(shared),
        place_(place),
        box_(consumer, params.plan.slabs),
        thread_(device::thread() % kWarpgroup) {}

  DEVICE void finish(Sums& sums, const Job& job, const Work& work) {
    uint32_t owned = ~0u;  // a bit for each unit
    if constexpr (kDivides) {
      if (p_.plan.parts > 1) add_parts(sums);
      if (box_.part > 0) return;
      STAMP(8);
      if (p_.plan.splits > 1) owned = add_splits(sums, work.count);
      STAMP(9);
    }
#pragma unroll 1
    for (int first = 0; first * kUnitTokens < work.count; first += kStagedUnits) {
      if ((owned >> first & ((1 << kStagedUnits) - 1)) == 0) continue;
      char* tile = shared_.dynamic(p_.layout.results_at + (2 * box_.slab + turn_) * kStagingBytes);
      turn_ ^= 1;
#pragma unroll
      for (int unit = 0; unit < kUnits; unit += kStagedUnits) {
        if (unit != first) continue;
#pragma unroll
        for (int i = 0; i < kStagedUnits; ++i) stage(sums, unit + i, job, tile);
      }
      named_barrier_sync(kResultsStaged + box_.slab, kWarpgroup);
      store(tile, first, owned, job, work);
    }
  }

 private:
  static DEVICE Quad quad_of(const Sums& sums, int i) {
    return Quad::of([&](int j) { return sums[4 * i + j]; });
  }

  static DEVICE void add(Sums& sums, int i, const Quad& quad) {
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[4 * i + j] += quad[j];
  }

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
      for (int i = 0; i < 2 * kUnits; ++i) add(sums, i, quads[i * kWarpgroup]);
    }
    named_barrier_arrive(kPartsRead + box_.slab, threads);
  }

  // The splits own the units in turn. A block with splits has only one item.
  DEVICE uint32_t add_splits(Sums& sums, int count) const {
    const int splits = p_.plan.splits, others = splits - 1, split = place_.split;
    Mbarrier& landed = shared_.splits_landed[box_.slab];
    Quad* const inbox =
        thread_ + reinterpret_cast<Quad*>(shared_.dynamic(p_.layout.splits_at +
                                                          box_.slab * p_.layout.slab_split_bytes));
    uint32_t owned = 0;
    Quad* round = inbox;
    int owner = 0;
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      if (unit * kUnitTokens >= count) break;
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
    const Quad* from = inbox;
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      if (!(owned >> unit & 1)) continue;
#pragma unroll 1
      for (int i = 0; i < others; ++i, from += kUnitQuads) {
        add(sums, 2 * unit, from[0]);
        add(sums, 2 * unit + 1, from[kWarpgroup]);
      }
    }
    return owned;
  }

  DEVICE void stage(const Sums& sums, int unit, const Job& job, char* tile) const {
    const int own_warp = thread_ / device::kWarp;
    const int row = box_.slab * kSlabRows + 16 * own_warp + fragment_row();
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = sums[8 * unit + i];
    if constexpr (Shared::kRowScales) {
      const Quad tokens = Quad::load(&job.token_scales[unit * kUnitTokens + 4 * fragment_part()]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[i] =
            __fmul_rn(values[i] * job.row_scales[row + i / 2 % 2 * 8], tokens[i / 4 * 2 + i % 2]);
      }
    }
    if (p_.product.bias.data) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] += load_float(&job.bias[row + i / 2 % 2 * 8]);
    }
    const int token = unit % kStagedUnits * kUnitTokens + lane() / 16 * 8 + lane() % 8;
    const int byte = (2 * own_warp + lane() / 8 % 2) * 16;
    store_matrices<true>(tile + swizzled_offset<kSwizzleBytes>(token, byte),
                         Pack<T, 8>::round(values).words);
  }

  // Eight threads take a token.
  DEVICE void store(const char* tile, int first_unit, uint32_t owned, const Job& job,
                    const Work& work) const {
    const Product& product = p_.product;
    const int in_slab = thread_ % 8 * (p_.slab_width / 8);
    const int column = (work.first_slab + box_.slab) * p_.slab_width + in_slab;
    if (column >= p_.width) return;
    const auto each_token = [&](auto visit, int i) {
      const int staged = i * kUnitTokens + thread_ / 8, token = first_unit * kUnitTokens + staged;
      if (token >= work.count || !(owned >> (first_unit + i) & 1)) return;
      visit(staged, product.groups.out_rows ? job.out_rows[token] : work.first + token);
    };
    const auto read = [&](auto size, int staged, int row, int half) {
      using Values = Pack<T, decltype(size)::value>;
      const int byte = (in_slab + half * kSlabRows / 2) * sizeof(T);
      const Values values =
          *reinterpret_cast<const Values*>(tile + swizzled_offset<kSwizzleBytes>(staged, byte));
      if (!product.addend.data) return values;
      const auto addend =
          Values::load(row_of<const T>(product.addend, row) + half * p_.width + column);
      return Values::of([&](int i) { return values[i] + addend[i]; });
    };
    if (p_.gated()) {
#pragma unroll 1
      for (int i = 0; i < kStagedUnits; ++i) {
        each_token(
            [&](int staged, int row) {
              const auto gate = read(Int<4>{}, staged, row, 0), up = read(Int<4>{}, staged, row, 1);
              gated(product.gate, gate, up).store(row_of<T>(product.out, row) + column);
            },
            i);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kStagedUnits; ++i) {
        each_token(
            [&](int staged, int row) {
              read(Int<8>{}, staged, row, 0).store(row_of<T>(product.out, row) + column);
            },
            i);
      }
    }
  }

  const ProductParams& p_;
  Shared& shared_;
  const ClusterPlace& place_;
  const BoxPlace box_;
  const int thread_;
  int turn_ = 0;  // which of the slab's two tiles of results is next
};

}  // namespace llm_kernels
