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

// Indexed by Isa.
#ifdef __aarch64__
constexpr const char* kNames[] = {"neon"};
#else
constexpr const char* kNames[] = {"baseline", "avx2", "avx512"};
#endif

Isa best_isa() {
#ifdef __x86_64__
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return avx512 ? Isa::avx512 : Isa::avx2;
  }
#endif
  return Isa::baseline;
}

Isa choose_isa() {
  const char* value = std::getenv("LLM_KERNELS_CPU_ISA");
  const std::string wanted = value ? value : "";
  if (wanted.empty()) return best_isa();
  if (wanted == "baseline") return Isa::baseline;
  std::string others;
  for (int i = int(best_isa()); i >= 0; --i) {
    const std::string name = kNames[i];
    if (wanted == name) return Isa(i);
    if (name != "baseline") others += ", '" + name + "'";
  }
  throw std::runtime_error("LLM_KERNELS_CPU_ISA is '" + wanted +
                           "'; on this processor it must be unset" + others + " or 'baseline'");
}

std::string isa() { return kNames[int(chosen_isa())]; }

}  // namespace

Isa chosen_isa() {
  static const Isa chosen = choose_isa();
  return chosen;
}

bool has_bf16_products() {
#ifdef __x86_64__
  return chosen_isa() != Isa::baseline && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

bool has_fast_pairs() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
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
