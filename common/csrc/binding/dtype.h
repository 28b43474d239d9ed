#pragma once

#include <cstdint>

namespace llm_kernels::binding {

// Each dtype that torch's stable ABI names: our word for it, torch's, and its size in bytes.
// clang-format off
#define LLM_KERNELS_DTYPES(X)                                                                  \
  X(bfloat16, bfloat16, 2) X(float16, float16, 2) X(float32, float32, 4) X(int32, int32, 4)    \
  X(int64, int64, 8) X(float8_e4m3fn, float8_e4m3fn, 1) X(float8_e4m3fnuz, float8_e4m3fnuz, 1) \
  X(uint32, uint32, 4) X(boolean, bool, 1) X(uint8, uint8, 1) X(int8, int8, 1)                 \
  X(float8_e5m2, float8_e5m2, 1) X(float8_e5m2fnuz, float8_e5m2fnuz, 1) X(int16, int16, 2)     \
  X(uint16, uint16, 2) X(uint64, uint64, 8) X(float64, float64, 8) X(complex32, complex32, 4)  \
  X(complex64, complex64, 8) X(complex128, complex128, 16)
// clang-format on

#define LLM_KERNELS_WORD(word, name, size) word,
enum Dtype : uint8_t { LLM_KERNELS_DTYPES(LLM_KERNELS_WORD) another_dtype };
#undef LLM_KERNELS_WORD

}  // namespace llm_kernels::binding
