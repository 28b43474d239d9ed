// Matrix units take low-rank rows in the weights' dtype, and an fp32 row may lie outside fp16's
// range. Such a row is multiplied by a power of two, and its sums are divided by it.
#pragma once

#include "portable/pack.h"

namespace llm_kernels {

// The greatest of `top` and the pack's magnitudes, NaN aside.
DEVICE float top_magnitude(const Pack<float, 8>& pack, float top) {
#pragma unroll
  for (int i = 0; i < 8; ++i) top = device::fmax(top, device::fabs(pack[i]));
  return top;
}

// 1 if a row's top magnitude is a normal fp16 number, and else what takes it into [2^14, 2^15). The
// scale stops at 2^100, so that any fp16 output times it is exact in fp32.
DEVICE float range_scale(float top) {
  const int exponent = int(device::bits_of(top) >> 23) - 127;
  const float scale = device::float_of(uint32_t(min(14 - exponent, 100) + 127) << 23);
  return 0x1p-14f <= top && top <= 65504.0f ? 1.0f : scale;
}

DEVICE float inverse_scale(float power_of_two) {
  return device::float_of((254u << 23) - device::bits_of(power_of_two));
}

}  // namespace llm_kernels
