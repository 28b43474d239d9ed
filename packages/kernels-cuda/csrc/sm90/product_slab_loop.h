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
  using Decoder =
      std::conditional_t<Shared::kFormat == WeightFormat::int4, Int4Decoder<T>, Mxfp4Decoder<T>>;
  static constexpr bool kInt4 = Shared::kFormat == WeightFormat::int4;
  static constexpr int kTokens = Shared::kTokens, kSteps = kSwizzleBytes / kStepBytes;
  // A tall tile keeps the tensor cores busy across stages. A short one frees each stage at once.
  static constexpr bool kOverlaps = kTokens >= 128;
  // The usual 4-bit weight has one scale, of the right type, for this many columns. Any other's
  // scales are read for each run.
  static constexpr int kUsualSpan = kInt4 ? min(128, Shared::kBoxColumns) : kRun;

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
    if constexpr (kInt4) {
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
      if (left == boxes_) STAMP(5);
      if (left <= p_.plan.parts) STAMP(6);
      const auto release_held = [&] {
        if constexpr (kOverlaps) ring_.release(held, held >= 0);
      };
      if constexpr (Shared::k4Bit) {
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
        if constexpr (!Shared::kFp8) wgmma_wait<0>();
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
      scales += kTokenScalesAt + part_ * kTokens + 4 * fragment_part();
#pragma unroll
      for (int unit = 0; unit < kTokens / kUnitTokens; ++unit) {
        const auto tokens = Pack<float, 4>::load(scales + unit * kUnitTokens);
#pragma unroll
        for (int i = 0; i < 4; ++i) factors[4 * unit + i] = own * tokens[i];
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

  // For a lane's two rows.
  template <bool kUsual>
  DEVICE void read_scales(Decoder (&decoders)[2], const char* group) const {
    const int own_warp = warp() % kWarpgroupWarps, row = 16 * own_warp + fragment_row();
    if constexpr (kInt4) {
      const uint2 zeros = reinterpret_cast<const uint2*>(group + kZerosAt)[own_warp];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t scale = reinterpret_cast<const uint16_t*>(group)[row + 8 * half];
        if (!kUsual && p_.product.weight.scales_type != p_.product.type)
          scale = converted_scale<T>(scale);
        decoders[half] = Decoder(scale, (half ? zeros.y : zeros.x) >> 4 * fragment_row() & 15);
      }
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) decoders[half] = Decoder(uint8_t(group[row + 8 * half]));
    }
  }

  // ldmatrix gives a lane a word of each of two runs in its two rows. A batch of runs is decoded
  // into registers while the one before it is multiplied.
  template <bool kUsual, int kCount, class Release>
  DEVICE void multiply_4_bit(float (&sums)[kCount], int stage, Release release_held) const {
    constexpr int kRuns = Shared::kBoxColumns / kRun, kBatchRuns = kTokens > 128 ? 1 : 2;
    constexpr int kSpan = kUsual ? kUsualSpan : kRun;
    const int shift = kUsual ? ceil_log2(kSpan) : min(p_.product.weight.group_shift, 7);
    const Tile input = input_.plus(stage);
    const char* box = shared_.dynamic(stage + box_at_);
    const char* scales = shared_.dynamic(stage + scales_at_);
    const int offset = swizzled_offset<Shared::kBoxBytes>(
        warp() % kWarpgroupWarps * 16 + lane() % 16, lane() / 16 * 16);
    uint32_t words[kRuns / 2][4];
#pragma unroll
    for (int i = 0; i < kRuns / 2; ++i) load_matrices<false>(words[i], box + (offset ^ 32 * i));
    Decoder decoders[2];
#pragma unroll
    for (int batch = 0; batch < kRuns / kBatchRuns; ++batch) {
      uint32_t fragments[2 * kBatchRuns][4];
#pragma unroll
      for (int i = 0; i < kBatchRuns; ++i) {
        const int run = batch * kBatchRuns + i;
        if (run * kRun % kSpan == 0) {
          read_scales<kUsual>(decoders, scales + (run * kRun >> shift) * kGroupBytes);
        }
#pragma unroll
        for (int n = 0; n < 8; ++n) {
          const int half = n % 2, pair = n / 2;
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
        wgmma(sums, fragments[i], input.plus(at), true);
      }
      wgmma_commit();
      wgmma_wait<kUsual || kTokens != 128>();  // there, the registers hold only one batch
      if (batch == 0) release_held();
    }
  }

  const ProductParams& p_;
  Shared& shared_;
  StageReader<Shared> ring_;
  const int boxes_, part_, box_at_, scales_at_;
  const Tile weights_, input_;
};

}  // namespace llm_kernels
