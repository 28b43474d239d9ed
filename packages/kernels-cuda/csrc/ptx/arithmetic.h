// Single instructions that the compiler would make several of.
#pragma once

#include "device.h"

namespace llm_kernels {

// Unlike __log2f, takes a subnormal for 0.
DEVICE float fast_log2(float value) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

DEVICE void multiply_wide(uint32_t a, uint32_t b, uint32_t& low, uint32_t& high) {
  asm("{ .reg .b64 product; mul.wide.u32 product, %2, %3; mov.b64 {%0, %1}, product; }"
      : "=r"(low), "=r"(high)
      : "r"(a), "r"(b));
}

}  // namespace llm_kernels
