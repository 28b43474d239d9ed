// How each format of weights turns into fp32. Its decode() takes a run of kRun codes, in kRunBytes.
#pragma once

#include "kernels/panel.h"
#include "simd/fp8_decoder.h"
#include "simd/operands.h"
#include "threads.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {

constexpr int kRunShift = 5, kRunVectors = kRun / kLanes;
static_assert(kRun == 1 << kRunShift);

using Run = F32[kRunVectors];

// It has no scales, and so reads none.
template <class T, class Kind = Singles>
struct Plain {
  using Operands = Kind;
  static constexpr int kRunBytes = kRun * sizeof(T);

  void decode(const uint8_t* from, const float&, const float&, Run& to) const {
#pragma GCC unroll 8
    for (int i = 0; i < kRunVectors; ++i) {
      to[i] = load(reinterpret_cast<const T*>(from) + i * kLanes);
    }
  }
};

inline void scale_run(Run& run, float scale) {
#pragma GCC unroll 8
  for (F32& v : run) v *= scale;
}

// The scales include the decoder's factor.
struct Fp8Codes {
  using Operands = Singles;
  static constexpr int kRunBytes = kRun;
  Fp8Decoder decoder;

  void decode(const uint8_t* from, float scale, const float&, Run& to) const {
#pragma GCC unroll 4
    for (int i = 0; i < kRunVectors; i += 2) decoder.load_two(from + i * kLanes, to + i);
    scale_run(to, scale);
  }
};

struct Mxfp4Codes {
  using Operands = Singles;
  static constexpr int kRunBytes = kRun / 2;

  void decode(const uint8_t* from, float scale, const float&, Run& to) const {
    from_e2m1(from, to);
    scale_run(to, scale);
  }
};

// The eight 16-bit halves of a run hold columns 0 to 7 in their first nibbles, and so on.
struct Int4Codes {
  using Operands = Singles;
  static constexpr int kRunBytes = kRun / 2, kHalves = kRunBytes / 2;

  // The unit of each lane's nibble, and its reciprocal.
  static U32 place(int vector) { return (U32{} + 1) << shift(vector); }
  static F32 over_place(int vector) { return F32((127 - shift(vector)) << 23); }
  static U32 shift(int vector) { return U32(lane_numbers() + vector * kLanes) / kHalves * 4; }

  // Masks each code where it lies, which saves a shift and leaves it multiplied by its place().
  static void read_in_place(const uint8_t* from, Run& to) {
#pragma GCC unroll 8
    for (int i = 0; i < kRunVectors; ++i) {
      to[i] = to_float(I32(load_halves(from, i) & 15 * place(i)));
    }
  }

  void decode(const uint8_t* from, float scale, float zero, Run& to) const {
    read_in_place(from, to);
#pragma GCC unroll 8
    for (int i = 0; i < kRunVectors; ++i) {
      to[i] = multiply_add(to[i], over_place(i), splat(-zero)) * scale;
    }
  }
};

// The scales and zero points of a panel.
struct Groups {
  int shift = 0;  // run i is in group i >> shift
  alignas(F32) float scales[kPanelDepth / kRun][max(kPanelRows, kLanes)];
  alignas(F32) float zeros[kPanelDepth / kRun][max(kPanelRows, kLanes)];
};

// Calls body(i, group) for the panel's i-th group, which is `group` of the weight.
template <class Body>
void for_groups(const Panel& panel, int column_shift, Groups& groups, Body body) {
  groups.shift = column_shift - kRunShift;
  const int64_t first = panel.first_column >> column_shift;
  const int64_t last = (panel.depth() - 1) >> column_shift;
  for (int64_t i = 0; i <= last; ++i) body(i, first + i);
}

template <class T>
const T* scales_of(const Panel& panel, int64_t row, int64_t group) {
  const Weight& weight = panel.weight;
  return static_cast<const T*>(weight.scales) + panel.expert * weight.scale_expert_stride +
         row * weight.scale_row_stride + group * weight.scale_group_stride;
}

// A group's scales lie a whole row of scales from the next group's, so the processor cannot foresee
// them. Later panels of the same columns go on along this row.
inline void prefetch_next_line(const void* address) {
  __builtin_prefetch(static_cast<const char*>(address) + kCacheLine, 0, 2);
}

inline void read_fp8_groups(const Panel& panel, float factor, Groups& groups) {
  constexpr int kBlockShift = 7, kWholeRow = 31;
  static_assert(kFp8Block == 1 << kBlockShift);
  const bool blocks = panel.weight.format == WeightFormat::fp8_blocks;
  const int64_t row = blocks ? panel.first_row / kFp8Block : panel.first_row;
  const int64_t step = blocks ? 0 : panel.weight.scale_row_stride;
  for_groups(panel, blocks ? kBlockShift : kWholeRow, groups, [&](int64_t i, int64_t group) {
    const float* scales = scales_of<float>(panel, row, group);
    for (int j = 0; j < kPanelRows; ++j) groups.scales[i][j] = scales[j * step] * factor;
  });
}

inline void read_int4_groups(const Panel& panel, Groups& groups) {
  constexpr uint32_t kDefaultZeros = 0x88888888;
  const Weight& weight = panel.weight;
  const bool rounds = panel.type != weight.scales_type && panel.type != Float::f32;
  with_type(weight.scales_type, [&](auto element) {
    for_groups(panel, weight.group_shift, groups, [&](int64_t i, int64_t group) {
      const auto* scales = scales_of<decltype(element)>(panel, panel.first_row, group);
      prefetch_next_line(scales);
      uint32_t word = kDefaultZeros;
      if (weight.zeros) {
        const uint32_t* zeros = weight.zeros + panel.expert * weight.zero_expert_stride +
                                group * weight.zero_group_stride + panel.first_row / kPanelRows;
        prefetch_next_line(zeros);
        word = *zeros;
      }
      for_lanes(kPanelRows, [&](int j, auto count) {
        F32 v = load(scales + j, count);
        if (rounds) v = panel.type == Float::f16 ? rounded_to(F16{}, v) : rounded_to(BF16{}, v);
        store(groups.scales[i] + j, v);
        store(groups.zeros[i] + j,
              to_float(I32((U32{} + word) >> U32(lane_numbers() + j) % kPanelRows * 4 & 15)));
      });
    });
  });
}

inline void read_mxfp4_groups(const Panel& panel, Groups& groups) {
  for_groups(panel, kRunShift, groups, [&](int64_t i, int64_t group) {
    const uint8_t* exponents = scales_of<uint8_t>(panel, panel.first_row, group);
    prefetch_next_line(exponents);
    for_lanes(kPanelRows, [&](int j, auto count) {
      // The first bit of the fraction turns 0 into 2^-127, and infinity into NaN.
      const U32 exponent = extend(load_bits<U8>(exponents + j, count));
      const U32 is_edge = U32((exponent == 0) | (exponent == 255));
      store(groups.scales[i] + j, F32(exponent << 23 | (is_edge & 1 << 22)));
    });
  });
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
