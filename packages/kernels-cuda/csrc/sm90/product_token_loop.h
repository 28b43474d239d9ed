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
        token_scales_at_(
            kept(kTokenScalesAt + (warp() - kWarpgroupWarps) * kUnitTokens + fragment_row())),
        weights_(tile_at<E4m3>(shared, params.layout.boxes_at)),
        input_(tile_at<E4m3>(shared, first_token_ * kSwizzleBytes)) {}

  DEVICE void multiply(Sums& sums, int count) {
#pragma unroll
    for (float& sum : sums) sum = 0;
    if (count <= first_token_) {
#pragma unroll 1
      for (int left = boxes_; left > 0; --left) ring_.release(ring_.next().stage);
    } else if constexpr (kPieces == 2) {
      count > first_token_ + 2 * kPieceTokens ? take_turns<2, 128>(sums) : take_turns<1, 128>(sums);
    } else {
      const int rows = p_.plan.rows;
      if (rows == 64) return overlap<64>(sums);
      if (rows == kSlabAndAHalf) return overlap<kSlabAndAHalf>(sums);
      rows == 128 ? overlap<128>(sums) : take_turns<1, 192>(sums);
    }
  }

 private:
  // What a consumer reads of a stage apart from its products.
  template <int kUsed, int kRows>
  struct Box {
    StageCursor at;
    float spans[kRows / kSpanRows], tokens[2 * kUsed];
  };

  template <int kUsed, int kRows>
  DEVICE Box<kUsed, kRows> fetch() {
    Box<kUsed, kRows> box{ring_.next()};
    if constexpr (Shared::kBlockScales) {
      const float* scales =
          reinterpret_cast<const float*>(shared_.dynamic(box.at.offset + p_.layout.scales_at));
#pragma unroll
      for (int i = 0; i < kRows / kSpanRows; ++i) box.spans[i] = scales[i * kSpanRows / 16];
#pragma unroll
      for (int i = 0; i < 2 * kUsed; ++i) {
        box.tokens[i] = scales[token_scales_at_ + i / 2 * 2 * kPieceTokens + i % 2 * 8];
      }
    }
    return box;
  }

  // The tensor cores keep only about 14 bits of an fp8 product's sums. So each box's start from
  // zero, and are then scaled and added in fp32.
  template <int kRows>
  struct Fresh {
    float sums[kRows / 2], factors[2 * kRows / kSpanRows];
    int stage;

    DEVICE void add_to(float (&all)[kRows / 2]) {
      pin(sums);
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) {
        const float factor = factors[i / (kSpanRows / 2) * 2 + i / 2 % 2];
        all[i] = Shared::kBlockScales ? device::fma(sums[i], factor, all[i]) : sums[i] + all[i];
      }
      pin(all);
    }
  };

  template <int kUsed, int kRows>
  DEVICE void start(Fresh<kRows>& fresh, const Box<kUsed, kRows>& box, int piece) const {
    const Tile input = input_.plus(box.at.offset + piece * 2 * kPieceTokens * kSwizzleBytes);
    multiply_tiles(fresh.sums, input, weights_.plus(box.at.offset), false);
    fresh.stage = box.at.stage;
    if constexpr (Shared::kBlockScales) {
#pragma unroll
      for (int i = 0; i < 2 * kRows / kSpanRows; ++i) {
        fresh.factors[i] = box.spans[i / 2] * box.tokens[2 * piece + i % 2];
      }
    }
  }

  // With registers for only one product, a consumer adds while the tensor cores serve the other.
  // For that to fit, all else that it does happens during its own product.
  template <int kUsed, int kRows>
  DEVICE void take_turns(Sums& sums) {
    auto box = fetch<kUsed, kRows>();
#pragma unroll 1
    for (int left = boxes_; left > 0; --left) {
#pragma unroll
      for (int piece = 0; piece < kUsed; ++piece) {
        Fresh<kRows> fresh;
        start(fresh, box, piece);
        if constexpr (Shared::kBlockScales) pin(fresh.factors);
        const bool last = piece == kUsed - 1;
        if (last && left > 1) box = fetch<kUsed, kRows>();
        wgmma_wait<0>();
        if (last) ring_.release(fresh.stage);
        fresh.add_to(piece == 0 ? some_of<0, kRows / 2>(sums)
                                : some_of<(kUsed - 1) * kPieceSums, kRows / 2>(sums));
      }
    }
  }

  // With registers for two, it adds one box while the next is multiplied.
  template <int kRows>
  DEVICE void overlap(Sums& all) {
    auto& sums = some_of<0, kRows / 2>(all);
    Fresh<kRows> even, odd;
    const auto step = [&](Fresh<kRows>& next, Fresh<kRows>& last) {
      start(next, fetch<1, kRows>(), 0);
      wgmma_wait<1>();
      ring_.release(last.stage);
      last.add_to(sums);
    };
    const auto finish = [&](Fresh<kRows>& last) {
      wgmma_wait<0>();
      ring_.release(last.stage);
      last.add_to(sums);
    };
    start(even, fetch<1, kRows>(), 0);
    int left = boxes_ - 1;
#pragma unroll 1
    for (; left >= 2; left -= 2) step(odd, even), step(even, odd);
    if (left == 0) {
      finish(even);
    } else {
      step(odd, even);
      finish(odd);
    }
    // Any value will do. One from before the loop would hold its register throughout.
#pragma unroll
    for (int i = kRows / 2; i < kPieceSums; ++i) all[i] = sums[0];
  }

  const ProductParams& p_;
  Shared& shared_;
  StageReader<Shared> ring_;
  const int boxes_, first_token_, token_scales_at_;
  const Tile weights_, input_;
};

}  // namespace llm_kernels
