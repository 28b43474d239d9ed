// Single instructions that the compiler would make several of.
#pragma once

#include "portable/pack.h"

namespace llm_kernels {

// `count` times `bytes` past `first`. Left to itself, the compiler would keep each product that a
// loop does not change in two more registers.
DEVICE const void* step_wide(const void* first, uint32_t count, uint32_t bytes) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(first) : "r"(count), "r"(bytes));
  return first;
}

// (a & mask) | b
DEVICE uint32_t and_or(uint32_t a, uint32_t mask, uint32_t b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
}

// a * b + c on two 16-bit floats at once, each rounded once.
template <class T>
DEVICE uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (std::is_same_v<T, F16>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// Before sm_90, bf16 has only the fused form of these two.
template <class T>
DEVICE uint32_t multiply_pair(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, F16>) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
#if __CUDA_ARCH__ >= 900
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#else
    a = fma_pair<T>(a, b, 0x80008000);
#endif
  }
  return a;
}

template <class T>
DEVICE uint32_t add_pair(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, F16>) {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
#if __CUDA_ARCH__ >= 900
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#else
    a = fma_pair<T>(a, 0x3F803F80, b);
#endif
  }
  return a;
}

}  // namespace llm_kernels
