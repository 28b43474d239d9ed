// The main loop with the weight on the left: a consumer multiplies the boxes of one slab.
#pragma once

#include "linear/decode.h"
#include "sm90/product_shared.h"

namespace llm_kernels {

template <class Shared>
class SlabLoop {
  using T = typename Shared::T;
  using Operand = std::conditional_t<Shared::kFp8, E4m3, T>;
  using Tile = Descriptor<Operand, Major::k>;
  static constexpr bool kInt4 = Shared::kFormat == WeightFormat::int4;
  static constexpr int kTokens = Shared::kTokens, kSteps = kSwizzleBytes / kStepBytes;
  // A tall tile keeps the tensor cores busy across stages. A short one frees each stage at once.
  static constexpr bool kOverlaps = kTokens >= 128;
  // The usual 4-bit weight has one scale, of the right type, for this many columns. Any other's
  // scales are read for each run.
  static constexpr int kUsualSpan = kInt4 ? min(128, Shared::kBoxColumns) : kRun;

  // Few tokens have fewer sums to scale than weights, and decoding is what limits them.
  static constexpr bool kScalesSums = kInt4 && kTokens == 16;

 public:
  using Sums = float[kTokens / 2];

  DEVICE SlabLoop(const ProductParams& params, Shared& shared, const ClusterPlace& place,
                  int consumer)
      : p_(params),
        shared_(shared),
        ring_(params, shared, place),
        boxes_(place.end_box - place.first_box),
        part_(BoxPlace(consumer, params.plan.slabs).part),
        box_at_(params.layout.boxes_at + consumer * kSlabRows * Shared::kBoxBytes),
        scales_at_(params.layout.scales_at +
                   (Shared::k4Bit ? consumer * params.layout.groups * kGroupBytes : 0)),
        weights_(tile_at<Operand>(shared, box_at_)),
        input_(tile_at<Operand>(shared, part_ * Shared::kInputs * Shared::kInputBytes)) {}

  // Takes the narrowest instruction that covers `count` tokens. A token's sums are the same in all.
  DEVICE void multiply(Sums& sums, int count) {
#pragma unroll
    for (float& sum : sums) sum = 0;
    if constexpr (kScalesSums) {
      if (!p_.scales_sums) return loop<kTokens, false>(sums);
      if (count <= 8) return loop<8>(sums);
    } else if constexpr (kInt4) {
      const Weight& weight = p_.product.weight;
      if (1u << weight.group_shift < kUsualSpan || weight.scales_type != p_.product.type) {
        return loop<kTokens, false>(sums);
      }
    }
    if constexpr (kTokens == 256) {
      if (count <= 64) return loop<64>(sums);
      if (count <= 128) return loop<128>(sums);
      if (count <= 160) return loop<160>(sums);
      if (count <= 192) return loop<192>(sums);
    } else if constexpr (kTokens == 128) {
      if (count <= 96) return loop<96>(sums);
    }
    loop<kTokens>(sums);
  }

 private:
  template <int kCount, bool kUsual = true>
  DEVICE void loop(Sums& all) {
    auto& sums = some_of<0, kCount / 2>(all);
    int left = boxes_, held = -1;
    pin(sums);
#pragma unroll 1
    for (; left > part_; left -= p_.plan.parts) {
      const StageCursor at = ring_.next();
      const auto release_held = [&] {
        if constexpr (kOverlaps) ring_.release(held, held >= 0);
      };
      if constexpr (kScalesSums && kUsual) {
        multiply_steps(sums, at.offset);
      } else if constexpr (Shared::k4Bit) {
        multiply_4_bit<kUsual>(sums, at.offset, release_held);
      } else if constexpr (Shared::kFp8) {
        multiply_fp8(sums, at.offset);
      } else {
        multiply_tiles(sums, weights_.plus(at.offset), input_.plus(at.offset), true);
        if constexpr (kOverlaps) wgmma_wait<1>();
        release_held();
      }
      if constexpr (kOverlaps) {
        held = at.stage;
      } else {
        if constexpr (!Shared::kFp8 && !(kScalesSums && kUsual)) wgmma_wait<0>();
        ring_.release(at.stage);
      }
    }
    if constexpr (kOverlaps) {
      wgmma_wait<0>();
      ring_.release(held, held >= 0);
    }
    pin(sums);
    if (left > 0) ring_.release(ring_.next().stage);  // it has boxes only for earlier parts
  }

  // The tensor cores keep only about 14 bits of an fp8 product's sums, so each box starts from zero
  // and is added in fp32. Meanwhile they serve another consumer.
  DEVICE void multiply_fp8(Sums& sums, int stage) const {
    float fresh[kTokens / 2], factors[kTokens / 4];
    multiply_tiles(fresh, weights_.plus(stage), input_.plus(stage), false);
    if constexpr (Shared::kBlockScales) {
      const float* scales = reinterpret_cast<const float*>(shared_.dynamic(stage + scales_at_));
      const float own = scales[warp() - kWarpgroupWarps];
      scales += kTokenScalesAt + part_ * kTokens + 2 * fragment_part();
#pragma unroll
      for (int n = 0; n < kTokens / 8; ++n) {
        const float2 tokens = *reinterpret_cast<const float2*>(scales + 8 * n);
        factors[2 * n] = own * tokens.x, factors[2 * n + 1] = own * tokens.y;
      }
    }
    wgmma_wait<0>();
    pin(fresh);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      sums[i] = Shared::kBlockScales ? device::fma(fresh[i], factors[i / 4 * 2 + i % 2], sums[i])
                                     : fresh[i] + sums[i];
    }
    pin(sums);
  }

  // A lane's two rows in a box, and their entries among a group's scales.
  static DEVICE int own_row(int half) {
    return warp() % kWarpgroupWarps * 16 + fragment_row() + 8 * half;
  }

  static DEVICE uint32_t zero_of(const char* group, int half) {
    const uint2 words = reinterpret_cast<const uint2*>(group + kZerosAt)[warp() % kWarpgroupWarps];
    return (half ? words.y : words.x) >> 4 * fragment_row() & 15;
  }

  template <bool kConverts>
  DEVICE uint32_t scale_of(const char* group, int half) const {
    const uint32_t bits = reinterpret_cast<const uint16_t*>(group)[own_row(half)];
    return kConverts && p_.product.weight.scales_type != p_.product.type ? converted_scale<T>(bits)
                                                                         : bits;
  }

  // Each weight is rounded to T, as dequantize() has it.
  template <bool kUsual, int kCount, class Release>
  DEVICE void multiply_4_bit(float (&sums)[kCount], int stage, Release release_held) const {
    const int shift = kUsual ? ceil_log2(kUsualSpan) : min(p_.product.weight.group_shift, 7);
    const char* scales = shared_.dynamic(stage + scales_at_);
    const auto decoder_at = [&](int column, int half) {
      const char* group = scales + (column >> shift) * kGroupBytes;
      if constexpr (kInt4) {
        return Int4Decoder<T>(scale_of<!kUsual>(group, half), zero_of(group, half));
      } else {
        return Mxfp4Decoder<T>(uint8_t(group[own_row(half)]));
      }
    };
    decode_and_multiply<kUsual ? kUsualSpan : kRun>(
        stage, decoder_at,
        [&](int, const uint32_t (&fragment)[4], Tile input) { wgmma(sums, fragment, input, true); },
        [&](int batch) {
          wgmma_wait<kUsual || kTokens != 128>();  // there, the registers hold only one batch
          if (batch == 0) release_held();
        });
  }

  // Each group's sums start from zero, and are scaled in fp32.
  template <int kCount>
  DEVICE void multiply_steps(float (&sums)[kCount], int stage) const {
    constexpr int kGroups = Shared::kBoxColumns / kUsualSpan;
    const char* scales = shared_.dynamic(stage + scales_at_);
    float fresh[kGroups][kCount];
    decode_and_multiply<kUsualSpan>(
        stage,
        [&](int column, int half) {
          return Int4Steps<T>(zero_of(scales + column / kUsualSpan * kGroupBytes, half));
        },
        [&](int column, const uint32_t (&fragment)[4], Tile input) {
          wgmma(fresh[column / kUsualSpan], fragment, input, column % kUsualSpan > 0);
        },
        [](int) { wgmma_wait<1>(); });
    float factors[kGroups][2];
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const uint16_t bits = scale_of<true>(scales + i / 2 * kGroupBytes, i % 2);
      factors[i / 2][i % 2] = Pack<T, 1>{{bits}}[0] * Int4Steps<T>::kPerStep;
    }
    wgmma_wait<0>();
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      pin(fresh[group]);
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        sums[i] = device::fma(fresh[group][i], factors[group][i / 2 % 2], sums[i]);
    }
  }

  // ldmatrix gives a lane a word of each of two runs in its two rows. A batch of runs is decoded
  // into registers while the one before it is multiplied. A decoder serves kSpan columns.
  template <int kSpan, class DecoderAt, class Multiply, class AfterBatch>
  DEVICE void decode_and_multiply(int stage, DecoderAt decoder_at, Multiply multiply,
                                  AfterBatch after_batch) const {
    constexpr int kRuns = Shared::kBoxColumns / kRun, kBatchRuns = kTokens > 128 ? 1 : 2;
    const Tile input = input_.plus(stage);
    const char* box = shared_.dynamic(stage + box_at_);
    const int offset = swizzled_offset<Shared::kBoxBytes>(
        warp() % kWarpgroupWarps * 16 + lane() % 16, lane() / 16 * 16);
    uint32_t words[kRuns / 2][4];
#pragma unroll
    for (int i = 0; i < kRuns / 2; ++i) load_matrices<false>(words[i], box + (offset ^ 32 * i));
    decltype(decoder_at(0, 0)) decoders[2];
#pragma unroll
    for (int batch = 0; batch < kRuns / kBatchRuns; ++batch) {
      uint32_t fragments[2 * kBatchRuns][4];
#pragma unroll
      for (int i = 0; i < kBatchRuns; ++i) {
        const int run = batch * kBatchRuns + i;
#pragma unroll
        for (int n = 0; n < 8; ++n) {
          const int half = n % 2, pair = n / 2;
          if (pair == 0 && run * kRun % kSpan == 0) decoders[half] = decoder_at(run * kRun, half);
          fragments[2 * i + n / 4][n % 4] =
              decoders[half].pair(words[run / 2][run % 2 * 2 + half], pair);
        }
      }
#pragma unroll
      for (auto& fragment : fragments) pin(fragment);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * kBatchRuns; ++i) {
        const int step = 2 * kBatchRuns * batch + i;
        const int at = step / kSteps * Shared::kInputBytes + step % kSteps * kStepBytes;
        multiply(step * kRun / 2, fragments[i], input.plus(at));
      }
      wgmma_commit();
      after_batch(batch);
    }
  }

  const ProductParams& p_;
  Shared& shared_;
  StageReader<Shared> ring_;
  const int boxes_, part_, box_at_, scales_at_;
  const Tile weights_, input_;
};

}  // namespace llm_kernels
