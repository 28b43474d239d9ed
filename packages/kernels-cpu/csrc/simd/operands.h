// What a product's 32-bit lanes hold. Its register tiles are written once, for either kind.
#pragma once

#include "dispatch.h"
#include "simd/simd.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {

// One value, widened to fp32.
struct Singles {
  static constexpr int kPerLane = 1;

  template <class T, class Count>
  static F32 read(const T* from, Count count) {
    return load(from, count);
  }

  template <class T, class Count>
  static void write(T* to, F32 v, Count count) {
    store(to, v, count);
  }

  static F32 multiply_add(F32 a, F32 b, F32 c) { return LLM_KERNELS_ISA::multiply_add(a, b, c); }
};

#ifdef __AVX512F__

// Two neighbours in bf16, which take half the instructions. Subnormals count as 0.
struct Pairs {
  static constexpr int kPerLane = 2;

  template <class Count>
  static F32 read(const BF16* from, Count count) {
    return load_bits<F32>(from, count);
  }

  // Rounds the values, as a matrix unit would.
  template <class Count>
  static F32 read(const float* from, Count count) {
    const int first = min(2 * count, kLanes), second = 2 * count - first;
    return round_to_pairs(first < kLanes ? load(from, first) : load(from),
                          second < kLanes ? load(from + first, second) : load(from + kLanes));
  }

  template <class Count>
  static void write(BF16* to, F32 v, Count count) {
    store_bits(to, round_to_bf16(v), count);
  }

  template <class T, class Count>
  static void write(T* to, F32 v, Count count) {
    store(to, v, count);
  }

  static F32 multiply_add(F32 a, F32 b, F32 c) { return multiply_add_pairs(a, b, c); }
};

// Whether sums of `depth` products with weights of `type` are taken in Pairs.
inline bool takes_pairs(Float type, int64_t depth) {
  return type == Float::bf16 && depth % 2 == 0 && has_fast_pairs();
}

#else

using Pairs = Singles;

constexpr bool takes_pairs(Float, int64_t) { return false; }

#endif

// Converts `lanes` lanes of a row to operands. Writes whole vectors, so `to` needs room for that.
template <class Operands, class T>
void read_operands(float* to, const T* from, int64_t lanes) {
  for_lanes(lanes, [=](int64_t i, auto count) {
    store(to + i, Operands::read(from + i * Operands::kPerLane, count));
  });
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
  constexpr operator int() const { return kValue; }
};

// Calls body(Constant<size>{}), for the size of a register tile from 1 to kMax.
template <int kMax, class Body>
[[gnu::always_inline]] inline void with_size(int64_t size, Body body) {
  if constexpr (kMax > 1) {
    if (size < kMax) return with_size<kMax - 1>(size, body);
  }
  body(Constant<kMax>{});
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
