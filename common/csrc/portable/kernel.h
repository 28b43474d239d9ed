// For outside backends: the basic headers in one, and the names that they were written with.
#pragma once

#include "portable/early_launch.h"

namespace llm_kernels {

template <class T>
constexpr T least(T a, T b) {
  return min(a, b);
}

template <class T>
constexpr T most(T a, T b) {
  return max(a, b);
}

}  // namespace llm_kernels
