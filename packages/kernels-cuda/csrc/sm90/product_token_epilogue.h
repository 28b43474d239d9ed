// The epilogue with tokens on the left. A warp has whole units of tokens, and needs no other warp.
#pragma once

#include "sm90/product_results.h"
#include "sm90/product_token_loop.h"

namespace llm_kernels {

template <class Shared>
class TokenEpilogue {
  using T = typename Shared::T;
  using Job = typename Shared::Job;
  using Sums = typename TokenLoop<Shared>::Sums;
  // A round is one slab of one piece.
  static constexpr int kSlabs = Shared::kRows / kSlabRows, kRoundSums = kSlabRows / 2;
  static constexpr int kRounds = sizeof(Sums) / sizeof(float) / kRoundSums;
  static constexpr int kRoundQuads = kUnitBytes / sizeof(Quad), kPassTokens = device::kWarp / 8;

 public:
  DEVICE TokenEpilogue(const ProductParams& params, Shared& shared, const ClusterPlace& place, int)
      : p_(params),
        shared_(shared),
        place_(place),
        unit_(device::shuffle(warp() - kWarpgroupWarps, 0)) {}

  DEVICE void finish(Sums& sums, const Job& job, const Work& work) const {
    if (unit_ * kUnitTokens >= work.count) return;
    if constexpr (kRounds == kSlabs) {
      if (p_.plan.splits > 1 && !add_splits(sums, work.count)) return;
    }
    scale(sums, job);
    Pack<T, 8> rounded[4 * kRounds];
#pragma unroll
    for (int n = 0; n < 4 * kRounds; ++n) {
      rounded[n] = Pack<T, 8>::of([&](int i) { return sums[8 * n + i]; });
    }
    const int staged = lane() / 8;
    const auto wanted = [&](int round) {
      return round % kSlabs < p_.plan.slabs && first_token(round) < work.count;
    };
    if (!p_.gated) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        if (!wanted(round)) break;
        const ResultWriter<Shared> writer(p_, job, work, round % kSlabs);
        const char* tile = stage(rounded, round);
#pragma unroll
        for (int i = 0; i < kUnitTokens; i += kPassTokens) {
          writer.write_plain(tile, i + staged, first_token(round) + i + staged, true);
        }
      }
      return;
    }
#pragma unroll 1
    for (int round = 0; round < kRounds && wanted(round); ++round) {
      const ResultWriter<Shared> writer(p_, job, work, round % kSlabs);
      writer.template write_gated<kUnitTokens / kPassTokens>(
          stage(rounded, round), staged, first_token(round) + staged, kPassTokens, ~0u);
    }
  }

 private:
  DEVICE int first_token(int round) const {
    return round / kSlabs * 2 * kPieceTokens + unit_ * kUnitTokens;
  }

  // The splits own the units in turn. Returns whether this warp's is its block's.
  DEVICE bool add_splits(Sums& sums, int count) const {
    const unsigned splits = p_.plan.splits, others = splits - 1, split = place_.split;
    const unsigned turn = unit_ / splits, owner = unit_ % splits, slabs = p_.plan.slabs;
    Mbarrier& landed = shared_.splits_landed[turn];
    Quad* inbox = reinterpret_cast<Quad*>(shared_.dynamic(p_.layout.splits_at)) + lane() +
                  turn * others * slabs * kRoundQuads;
    const auto each_quad = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kRounds * kRoundSums / 4; ++i) {
        if (i % (kRoundSums / 4) == 0 && i / (kRoundSums / 4) >= int(slabs)) break;
        visit(i);
      }
    };
    if (owner != split) {
      inbox += (split - (split > owner)) * slabs * kRoundQuads;
      const int block = owner * p_.plan.sharers + place_.sharer;
      each_quad([&](int i) {
        landed.store_remote(block, inbox + i * device::kWarp, quad_of(sums, i).words);
      });
      return false;
    }
    if (lane() == 0) landed.arrive_expect_tx(others * slabs * kUnitBytes);
    landed.wait_once();
#pragma unroll 1
    for (unsigned other = 0; other < others; ++other, inbox += slabs * kRoundQuads) {
      each_quad([&](int i) { add_quad(sums, i, inbox + i * device::kWarp); });
    }
    return true;
  }

  DEVICE void scale(Sums& sums, const Job& job) const {
    constexpr int kPieceSums = Shared::kRows / 2;
    const auto row_of = [&](int i) { return i % kPieceSums / 4 * 8 + 2 * fragment_part(); };
    if constexpr (Shared::kRowScales) {
#pragma unroll
      for (int i = 0; i < kRounds * kRoundSums; i += 2) {
        const int token = first_token(i / kRoundSums) + i / 2 % 2 * 8 + fragment_row();
        const float2 rows = *reinterpret_cast<const float2*>(&job.row_scales[row_of(i)]);
        sums[i] = __fmul_rn(sums[i] * rows.x, job.token_scales[token]);
        sums[i + 1] = __fmul_rn(sums[i + 1] * rows.y, job.token_scales[token]);
      }
    }
    if (!p_.product.bias.data) return;
#pragma unroll
    for (int i = 0; i < kRounds * kRoundSums; ++i)
      sums[i] += Pack<T, 2>::load(&job.bias[row_of(i)])[i % 2];
  }

  DEVICE const char* stage(const Pack<T, 8> (&rounded)[4 * kRounds], int round) const {
    char* tile = shared_.dynamic(p_.layout.results_at + unit_ * kUnitTokens * kSwizzleBytes);
    const int offset = swizzled_offset<kSwizzleBytes>(lane() % 16, lane() / 16 * 16);
    device::sync_warp();
#pragma unroll
    for (int n = 0; n < 4 * kRounds; ++n) {
      store_matrices(tile + (offset ^ n % 4 * 32), rounded[n].words, n / 4 == round);
    }
    device::sync_warp();
    return tile;
  }

  const ProductParams& p_;
  Shared& shared_;
  const ClusterPlace& place_;
  const int unit_;
};

}  // namespace llm_kernels
