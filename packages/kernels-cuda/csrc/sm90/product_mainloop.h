// A consumer's loop over the boxes of its slab.
#pragma once

#include "linear/decode.h"
#include "sm90/product_shared.h"

namespace llm_kernels {

// The sums of `kCount` tokens from `kFirst` on.
template <int kFirst, int kCount, int kAll>
DEVICE auto& sums_of(float (&sums)[kAll]) {
  return *reinterpret_cast<float (*)[kCount / 2]>(&sums[kFirst / 2]);
}

template <class Shared>
class ProductMainloop {
  using T = typename Shared::T;
  using Operand = std::conditional_t<Shared::kFp8, E4m3, T>;
  using Tile = Descriptor<Operand, Major::k>;
  static constexpr WeightFormat kFormat = Shared::kFormat;
  static constexpr int kTokens = Shared::kTokens, kSteps = kSwizzleBytes / kStepBytes;
  // A tall tile keeps the tensor cores busy across stages. A short one frees each stage at once.
  static constexpr bool kOverlaps = kTokens >= 128 && !Shared::kFp8;

  // The usual 4-bit weight has one scale, of the right type, for this many columns. Any other's
  // scales are read for each run.
  static constexpr int kUsualSpan =
      kFormat == WeightFormat::int4 ? min(128, Shared::kBoxColumns) : kRun;

 public:
  using Sums = float[kTokens / 2];

  DEVICE ProductMainloop(const ProductParams& params, Shared& shared, const ClusterPlace& place,
                         int consumer)
      : p_(params),
        shared_(shared),
        place_(place),
        consumer_(consumer),
        part_(BoxPlace(consumer, params.plan.slabs).part) {}

  // Takes the narrowest instruction that covers `count` tokens. A token's sums are the same in all.
  DEVICE void multiply(Sums& sums, int count) {
#pragma unroll
    for (float& sum : sums) sum = 0;
    if constexpr (kFormat == WeightFormat::int4) {
      const Weight& weight = p_.product.weight;
      const bool usual =
          1u << weight.group_shift >= kUsualSpan && weight.scales_type == p_.product.type;
      if (!usual) return loop<kTokens, false>(sums);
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
  DEVICE void loop(Sums& sums) {
    auto& used = sums_of<0, kCount>(sums);
    int box = place_.first_box + part_, held = -1;
    pin(used);
#pragma unroll 1
    for (; box < place_.end_box; box += p_.plan.parts) {
      const char* stage = await_stage();
      if (box == place_.first_box) STAMP(5);
      if (box + p_.plan.parts >= place_.end_box) STAMP(6);
      const auto release_held = [&] {
        if (kOverlaps && held >= 0) release(held);
      };
      if constexpr (Shared::k4Bit) {
        multiply_4_bit<kUsual>(used, stage, release_held);
      } else if constexpr (Shared::kFp8) {
        constexpr int kLow = kCount <= 128 ? kCount : kCount == 256 ? 128 : 96;
        multiply_fp8<0, kLow>(sums, stage);
        if constexpr (kLow < kCount) multiply_fp8<kLow, kCount - kLow>(sums, stage);
      } else {
        multiply_box(used, weights_of(stage), input_of(stage), true);
        if constexpr (kOverlaps) wgmma_wait<1>();
        release_held();
      }
      if constexpr (kOverlaps) {
        held = at_.stage;
      } else {
        if constexpr (!Shared::kFp8) wgmma_wait<0>();
        release(at_.stage);
      }
      at_.advance(p_.plan.stages);
    }
    if constexpr (kOverlaps) {
      wgmma_wait<0>();
      if (held >= 0) release(held);
    }
    pin(used);
    if (box - part_ < place_.end_box) {  // the last stage has boxes only for earlier parts
      await_stage();
      release(at_.stage);
      at_.advance(p_.plan.stages);
    }
  }

  DEVICE const char* await_stage() {
    shared_.full[at_.stage].wait(at_.parity);
    if (p_.fence) fence_async_shared();
    device::sync_warp();
    return shared_.dynamic(at_.stage * p_.layout.stage_bytes);
  }

  DEVICE void release(int stage) {
    device::sync_warp();
    const int sharers = p_.plan.sharers;
    if (lane() >= sharers) return;
    Mbarrier& empty = shared_.empty[stage];
    sharers == 1 ? empty.arrive() : empty.arrive_remote(place_.split * sharers + lane());
  }

  DEVICE const char* box_of(const char* stage) const {
    return stage + p_.layout.boxes_at + consumer_ * kSlabRows * Shared::kBoxBytes;
  }

  static DEVICE Tile tile_at(const char* first) {
    return {reinterpret_cast<const Operand*>(first), 16};
  }
  DEVICE Tile weights_of(const char* stage) const { return tile_at(box_of(stage)); }
  DEVICE Tile input_of(const char* stage) const {
    return tile_at(stage + part_ * Shared::kInputs * Shared::kInputBytes);
  }

  template <int kCount>
  static DEVICE void multiply_box(float (&sums)[kCount], Tile weights, Tile input,
                                  bool accumulate) {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      wgmma(sums, weights.plus(step * kStepBytes), input.plus(step * kStepBytes),
            accumulate || step > 0);
    }
    wgmma_commit();
  }

  // The tensor cores keep only about 14 bits of an fp8 product's sums, so each box starts from zero
  // and is added in fp32. Meanwhile they serve another consumer.
  template <int kFirst, int kCount>
  DEVICE void multiply_fp8(Sums& all, const char* stage) const {
    auto& sums = sums_of<kFirst, kCount>(all);
    float fresh[kCount / 2];
    multiply_box(fresh, weights_of(stage), input_of(stage).plus(kFirst * kSwizzleBytes), false);
    if constexpr (kFormat == WeightFormat::fp8) {
      wgmma_wait<0>();
      pin(fresh);
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) sums[i] += fresh[i];
    } else {
      const float* scales = reinterpret_cast<const float*>(stage + p_.layout.scales_at);
      const float own = scales[warp() - kWarpgroupWarps];
      scales += Shared::kTokenScalesAt + part_ * kTokens + kFirst + 4 * fragment_part();
      // Those of the first units are fetched during the product, as far as registers allow.
      constexpr int kUnits = kCount / kUnitTokens, kEarly = min(kUnits, kTokens == 128 ? 4 : 2);
      float factors[kUnits][4];
      const auto fetch = [&](int unit) {
        const auto tokens = Pack<float, 4>::load(scales + unit * kUnitTokens);
#pragma unroll
        for (int i = 0; i < 4; ++i) factors[unit][i] = own * tokens[i];
      };
#pragma unroll
      for (int unit = 0; unit < kEarly; ++unit) fetch(unit);
      wgmma_wait<0>();
      pin(fresh);
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float& sum = sums[8 * unit + i];
          sum = device::fma(fresh[8 * unit + i], factors[unit][i / 4 * 2 + i % 2], sum);
        }
        if (unit + kEarly < kUnits) fetch(unit + kEarly);
      }
    }
    pin(sums);
  }

  using Decoder =
      std::conditional_t<kFormat == WeightFormat::int4, Int4Decoder<T>, Mxfp4Decoder<T>>;

  // For a lane's two rows.
  template <bool kUsual>
  DEVICE void read_scales(Decoder (&decoders)[2], const char* group) const {
    const int own_warp = warp() % kWarpgroupWarps, row = 16 * own_warp + fragment_row();
    if constexpr (kFormat == WeightFormat::int4) {
      const auto zeros = reinterpret_cast<const Pack<float, 2>*>(group + kZerosAt)[own_warp];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t scale = reinterpret_cast<const uint16_t*>(group)[row + 8 * half];
        if (!kUsual && p_.product.weight.scales_type != p_.product.type)
          scale = converted_scale<T>(scale);
        decoders[half] = Decoder(scale, zeros.words[half] >> 4 * fragment_row() & 15);
      }
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) decoders[half] = Decoder(uint8_t(group[row + 8 * half]));
    }
  }

  // ldmatrix gives a lane a word of each of two runs in its two rows. A batch of runs is decoded
  // into registers while the one before it is multiplied.
  template <bool kUsual, int kCount, class Release>
  DEVICE void multiply_4_bit(float (&sums)[kCount], const char* stage, Release release_held) {
    constexpr int kRuns = Shared::kBoxColumns / kRun, kBatchRuns = kTokens > 128 ? 1 : 2;
    const Tile input = input_of(stage);
    const char* box = box_of(stage);
    const char* scales = stage + p_.layout.scales_at + consumer_ * p_.layout.groups * kGroupBytes;
    const int offset = swizzled_offset<Shared::kBoxBytes>(
        warp() % kWarpgroupWarps * 16 + lane() % 16, lane() / 16 * 16);
    constexpr int kSpan = kUsual ? kUsualSpan : kRun;
    const int shift = kUsual ? ceil_log2(kSpan) : min(p_.product.weight.group_shift, 7);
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
        if (run * kRun % kSpan == 0)
          read_scales<kUsual>(decoders, scales + (run * kRun >> shift) * kGroupBytes);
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
  const ClusterPlace& place_;
  const int consumer_, part_;
  StageCursor at_;
};

}  // namespace llm_kernels
