// The main loop with fp8 tokens on the left. They come in pieces of 64, which the two consumers
// take in turn and multiply by all of the block's slabs.
#pragma once

#include "sm90/product_shared.h"

namespace llm_kernels {

constexpr int kPieceTokens = 64;

template <class Shared>
class TokenLoop {
  using Tile = Descriptor<E4m3, Major::k>;
  static constexpr int kPieces = Shared::kTokens / (2 * kPieceTokens);
  static constexpr int kPieceSums = Shared::kRows / 2;
  static constexpr int kSpanRows = 32;  // that have one scale

 public:
  using Sums = float[kPieces * kPieceSums];

  DEVICE TokenLoop(const ProductParams& params, Shared& shared, const ClusterPlace& place,
                   int consumer)
      : p_(params),
        shared_(shared),
        ring_(params, shared, place),
        boxes_(place.end_box - place.first_box),
        first_token_(consumer * kPieceTokens),
        token_scales_at_(kept(kTokenScalesAt + (warp() - kWarpgroupWarps) * kUnitTokens +
                              scale_place(fragment_row()))),
        weights_(tile_at<E4m3>(shared, params.layout.boxes_at)),
        input_(tile_at<E4m3>(shared, first_token_ * kSwizzleBytes)) {}

  DEVICE void multiply(Sums& sums, int count) {
#pragma unroll
    for (float& sum : sums) sum = 0;
    if (count <= first_token_) {
#pragma unroll 1
      for (int left = boxes_; left > 0; --left) ring_.release(ring_.next().stage);
    } else if constexpr (kPieces == 2) {
      count > first_token_ + 2 * kPieceTokens ? loop<2, 2>(sums) : loop<1, 2>(sums);
    } else {
      const int slabs = p_.plan.slabs;
      slabs == 1 ? loop<1, 1>(sums) : slabs == 2 ? loop<1, 2>(sums) : loop<1, 3>(sums);
    }
  }

 private:
  // The tensor cores keep only about 14 bits of an fp8 product's sums, so each box starts from zero
  // and is added in fp32, while they serve the other consumer. For that to fit, all else that a
  // consumer does happens during its own product.
  template <int kUsed, int kSlabs>
  DEVICE void loop(Sums& sums) {
    constexpr int kCount = kSlabs * kSlabRows / 2, kSpans = kSlabs * kSlabRows / kSpanRows;
    // Of the next stage.
    int next;
    Tile weights = weights_, input = input_;
    float spans[kSpans], tokens[2 * kUsed];
    const auto fetch = [&] {
      const StageCursor at = ring_.next();
      next = at.stage, weights = weights_.plus(at.offset), input = input_.plus(at.offset);
      if constexpr (Shared::kBlockScales) {
        const float* scales =
            reinterpret_cast<const float*>(shared_.dynamic(at.offset + p_.layout.scales_at));
#pragma unroll
        for (int i = 0; i < kSpans; ++i) spans[i] = scales[i * kSpanRows / 16];
#pragma unroll
        for (int i = 0; i < 2 * kUsed; ++i) {
          tokens[i] = scales[token_scales_at_ + i / 2 * 2 * kPieceTokens + scale_place(i % 2 * 8)];
        }
      }
    };
    fetch();
    STAMP(5);
#pragma unroll 1
    for (int left = boxes_; left > 0; --left) {
      const int stage = next;
#pragma unroll
      for (int piece = 0; piece < kUsed; ++piece) {
        float fresh[kCount], factors[2 * kSpans];
        multiply_tiles(fresh, input.plus(piece * 2 * kPieceTokens * kSwizzleBytes), weights, false);
        if constexpr (Shared::kBlockScales) {
#pragma unroll
          for (int i = 0; i < 2 * kSpans; ++i)
            factors[i] = spans[i / 2] * tokens[2 * piece + i % 2];
          pin(factors);
        }
        const bool last = piece == kUsed - 1;
        if (last && left > 1) fetch();
        wgmma_wait<0>();
        pin(fresh);
        if (last) ring_.release(stage);
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          float& sum = sums[piece * kPieceSums + i];
          sum = Shared::kBlockScales
                    ? device::fma(fresh[i], factors[i / (kSpanRows / 2) * 2 + i / 2 % 2], sum)
                    : fresh[i] + sum;
        }
        pin(sums);
      }
    }
  }

  const ProductParams& p_;
  Shared& shared_;
  StageReader<Shared> ring_;
  const int boxes_, first_token_, token_scales_at_;
  const Tile weights_, input_;
};

}  // namespace llm_kernels
