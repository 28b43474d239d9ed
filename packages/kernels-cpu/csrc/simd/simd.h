// The vector layer that kernels are written against. The build defines LLM_KERNELS_ISA as the
// namespace of the instruction set being compiled, and LLM_KERNELS_ISA_HEADER as its primitives:
//
//   F32, I32, U32, U16, U8   vectors of kLanes, with the compiler's operators; casts keep the bits
//   U16x2                    a vector of 2 * kLanes, which load_signed_bytes(from) fills
//   multiply_add(a, b, c)    fused where the processor can; nothing else ever is
//   min(a, b), max(a, b)     b where either is NaN
//   extend, to_u16, to_u8    change the width of values that fit
//   from_f16, to_f16         round to nearest even; a U16x2 gives two vectors
//   load_halves(run, i)      of a run of 4-bit codes, which launch/linear.h lays out: each lane of
//                            its i-th vector gets the 16 bits that hold its column's code
//   from_e2m1(run, vectors)  the values of such a run of mxfp4 codes
//   swap_pairs(v)            exchanges lanes 2i and 2i + 1
//   transpose(vectors)       of kLanes vectors, in place
//   sum_each(vectors)        lane i is the sum of vector i, added in the same order for every i
//
// It may also overload sum_of and largest_of.
#pragma once

#include LLM_KERNELS_ISA_HEADER
#include "scalar.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {

using cpu::max, cpu::min;  // beside those of vectors

constexpr float kInfinity = __builtin_inff(), kMinNormal = 0x1p-126f;

enum class F16 : uint16_t {};
enum class BF16 : uint16_t {};

// Calls body with a value of the C++ type that stores `type`.
template <class Body>
void with_type(Float type, Body body) {
  if (type == Float::f16) return body(F16{});
  if (type == Float::bf16) return body(BF16{});
  body(float{});
}

inline F32 splat(float value) { return value - F32{}; }  // a sum would turn -0 into 0
inline F32 abs(F32 v) { return F32(U32(v) & 0x7fffffff); }
inline F32 to_float(I32 v) { return __builtin_convertvector(v, F32); }

inline I32 lane_numbers() {
  I32 numbers = {};
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

template <class Vector>
float sum_of(Vector v) {
  float sum = v[0];
  for (int i = 1; i < kLanes; ++i) sum += v[i];
  return sum;
}

// Either no lane is NaN, or all are.
template <class Vector>
auto largest_of(Vector v) {
  auto largest = v[0];
  for (int i = 1; i < kLanes; ++i) largest = v[i] > largest ? v[i] : largest;
  return largest;
}

// Loads and stores take a lane count: All, or an int below kLanes. They need no alignment and touch
// no byte past that count, and the lanes past it load as 0.
struct All {
  constexpr operator int() const { return kLanes; }
};

// Calls body(i, count) for each vector of [0, size).
template <class Body>
[[gnu::always_inline]] inline void for_lanes(int64_t size, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, All{});
  if (i < size) body(i, static_cast<int>(size - i));
}

template <class Vector>
Vector load_bits(const void* from, All = {}) {
  Vector v;
  __builtin_memcpy(&v, from, sizeof(v));
  return v;
}

template <class Vector>
void store_bits(void* to, Vector v, All = {}) {
  __builtin_memcpy(to, &v, sizeof(v));
}

#ifdef __AVX512F__

template <class Vector>
Vector load_bits(const void* from, int count) {
  return load_first<Vector>(from, count * sizeof(Vector) / kLanes);
}

template <class Vector>
void store_bits(void* to, Vector v, int count) {
  store_first(to, v, count * sizeof(v[0]));
}

#else

// Built in registers: a vector load of a buffer just filled by narrow stores would stall.
template <class Vector>
[[gnu::noinline]] Vector load_bits(const void* from, int count) {
  Vector v = {};
#pragma GCC unroll 8
  for (int i = 0; i < kLanes - 1; ++i) {
    if (i == count) break;
    auto lane = v[0];
    __builtin_memcpy(&lane, static_cast<const char*>(from) + i * sizeof(lane), sizeof(lane));
    v[i] = lane;
  }
  return v;
}

template <class Vector>
void store_bits(void* to, Vector v, int count) {
  __builtin_memcpy(to, &v, count * sizeof(v[0]));
}

#endif

template <class Count = All>
F32 load(const float* from, Count count = {}) {
  return load_bits<F32>(from, count);
}

template <class Count = All>
F32 load(const F16* from, Count count = {}) {
  return from_f16(load_bits<U16>(from, count));
}

template <class Count = All>
F32 load(const BF16* from, Count count = {}) {
  return F32(extend(load_bits<U16>(from, count)) << 16);
}

template <class T>
[[gnu::noinline]] F32 load_strided(const T* from, int64_t stride, int count) {
  T lanes[kLanes] = {};
  for (int i = 0; i < count; ++i) lanes[i] = from[i * stride];
  return load(lanes);
}

template <class T, class Count>
F32 load(const Strided<const T>& from, int64_t first, Count count) {
  const T* data = from.data + first * from.stride;
  return from.stride == 1 ? load(data, count) : load_strided(data, from.stride, count);
}

template <class Count = All>
void store(float* to, F32 v, Count count = {}) {
  store_bits(to, v, count);
}

template <class Count = All>
void store(F16* to, F32 v, Count count = {}) {
  store_bits(to, to_f16(v), count);
}

// The high half of each lane is its value in bf16.
inline U32 carry_to_bf16(F32 v) {
  const U32 bits = U32(v);
  return v == v ? bits + 0x7fff + (bits >> 16 & 1) : U32{} + 0x7fc00000;
}

template <class Count = All>
void store(BF16* to, F32 v, Count count = {}) {
  store_bits(to, to_u16(carry_to_bf16(v) >> 16), count);
}

// What a store and a load would give.
inline F32 rounded_to(float, F32 v) { return v; }
inline F32 rounded_to(F16, F32 v) { return from_f16(to_f16(v)); }
inline F32 rounded_to(BF16, F32 v) { return F32(carry_to_bf16(v) & 0xffff0000); }

// Converts `size` elements of a row to fp32. Writes whole vectors, so `to` needs room for that.
[[gnu::noinline]] inline void widen(float* to, const Matrix& from, Float type, int64_t row,
                                    int64_t column, int64_t size) {
  with_type(type, [&](auto element) {
    const auto* data = row_of<decltype(element)>(from, row) + column;
    for_lanes(size, [=](int64_t i, auto count) { store(to + i, load(data + i, count)); });
  });
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
