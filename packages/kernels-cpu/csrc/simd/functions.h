// Elementary functions of vectors, good to a few units in the last place. NaN gives NaN.
#pragma once

#include "simd/simd.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {

// e^x = 2^exponent * (1 + fraction)
struct Exponential {
  I32 exponent;
  F32 fraction;
};

inline Exponential split_exp(F32 x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves an integer in the low bits
  constexpr float kLog2E = 1.442695041f;
  constexpr float kLn2High = 0x1.62ep-1f, kLn2Low = 0x1.0bfbe8p-15f;  // n * kLn2High is exact
  const F32 rounded = multiply_add(x, splat(kLog2E), splat(kRounder)), n = rounded - kRounder;
  const F32 r = multiply_add(n, splat(-kLn2Low), multiply_add(n, splat(-kLn2High), x));

  // The Taylor series to r^7, whose remainder is below 2^-27 for |r| <= ln(2) / 2.
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2};
  F32 series = splat(1.0f / 5040);
#pragma GCC unroll 5
  for (const float term : kTerms) series = multiply_add(series, r, splat(term));
  return {I32(U32(rounded) - U32(splat(kRounder))), multiply_add(series, r * r, r)};
}

inline F32 power_of_two(I32 exponent) { return F32((U32(exponent) + 127) << 23); }

// For x <= 0. Scaling in two steps lets the result underflow gradually, as the C library's does.
inline F32 exp(F32 x) {
  const Exponential e = split_exp(max(splat(-110.0f), x));
  return (e.fraction + 1.0f) * power_of_two(e.exponent + 64) * 0x1p-64f;
}

inline F32 sigmoid(F32 x) {
  const F32 e = exp(-abs(x));
  return (x < 0.0f ? e : splat(1.0f)) / (1.0f + e);
}

// x * sigmoid(z) in fewer instructions. From z = -88.4 down the sigmoid is 0, not subnormal, since
// 2^128 gets the bits of infinity.
inline F32 times_sigmoid(F32 x, F32 z) {
  const Exponential e = split_exp(-max(splat(-89.0f), min(splat(64.0f), z)));
  return x / multiply_add(e.fraction + 1.0f, power_of_two(e.exponent), splat(1.0f));
}

// The tail beyond a is exp(-a^2 / 2) * t * p(t - 1 / 2) with t = 1 / (1 + a / 4), where p is a fit
// of least relative error for a up to 15. Past that, the tail underflows.
inline F32 normal_cdf(F32 x) {
  constexpr float kTerms[] = {0.0171755165f, 0.0111793088f, -0.0501890716f, -0.0561634654f,
                              0.0601920421f, 0.241613957f,  0.373047313f,   0.387136917f,
                              0.30394829f,   0.188821284f};
  const F32 a = abs(x), t = 4.0f / (4.0f + a), u = t - 0.5f;
  F32 p = splat(kTerms[0]);
#pragma GCC unroll 9
  for (int i = 1; i < 10; ++i) p = multiply_add(p, u, splat(kTerms[i]));
  const F32 tail = exp(-0.5f * a * a) * (t * p);
  return x < 0.0f ? tail : 1.0f - tail;
}

inline F32 tanh(F32 x) {
  const Exponential e = split_exp(2.0f * min(splat(10.0f), abs(x)));
  const F32 power = power_of_two(e.exponent);
  const F32 expm1 = multiply_add(power, e.fraction, power - 1.0f);
  return F32(U32(expm1 / (expm1 + 2.0f)) | (U32(x) & 0x80000000));
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
