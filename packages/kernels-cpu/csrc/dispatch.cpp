// Chooses an instruction set once.
#include "dispatch.h"

#include <torch/csrc/stable/library.h>

#include <cstdlib>
#include <stdexcept>
#include <string>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace llm_kernels::cpu {
namespace {

bool has_avx2() {
#ifdef __x86_64__
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return false;
#endif
}

bool choose_avx2() {
  const char* value = std::getenv("LLM_KERNELS_CPU_ISA");
  const std::string wanted = value ? value : "";
  if (wanted == "baseline") return false;
  const bool avx2 = has_avx2();
  if (wanted.empty() || (avx2 && wanted == "avx2")) return avx2;
  throw std::runtime_error("LLM_KERNELS_CPU_ISA is '" + wanted +
                           "'; on this processor it must be unset" + (avx2 ? ", 'avx2'" : "") +
                           " or 'baseline'");
}

std::string isa() { return uses_avx2() ? "avx2" : "baseline"; }

}  // namespace

bool uses_avx2() {
  static const bool chosen = choose_avx2();
  return chosen;
}

bool has_bf16_products() {
#ifdef __x86_64__
  return uses_avx2() && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

// The library exports no symbol, so the Python package asks through an op.
STABLE_TORCH_LIBRARY(kernels_cpu, m) {
  m.def("isa() -> str");
  m.impl("isa", TORCH_BOX(&isa));
}

}  // namespace llm_kernels::cpu
