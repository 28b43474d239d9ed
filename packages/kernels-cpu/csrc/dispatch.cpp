// Chooses an instruction set once, and sends each launch() to it.
#include "dispatch.h"

#include <torch/csrc/stable/library.h>

#include <cstdlib>
#include <stdexcept>
#include <string>

#include "launch/activation.h"
#include "launch/awq.h"
#include "launch/fp8.h"
#include "launch/lora.h"
#include "launch/moe.h"
#include "launch/norm.h"
#include "launch/rotary.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace llm_kernels {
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

bool uses_avx2() {
  static const bool chosen = choose_avx2();
  return chosen;
}

std::string isa() { return uses_avx2() ? "avx2" : "baseline"; }

template <class Args>
void dispatch(const Args& args, Context& context) {
#ifdef __x86_64__
  if (uses_avx2()) return cpu::avx2::run(args, context);
#endif
  cpu::baseline::run(args, context);
}

}  // namespace

void launch(const Fp8StaticArgs& args, Context& context) { dispatch(args, context); }
void launch(const Fp8PerTensorArgs& args, Context& context) { dispatch(args, context); }
void launch(const Fp8PerTokenArgs& args, Context& context) { dispatch(args, context); }
void launch(const Fp8PerGroupArgs& args, Context& context) { dispatch(args, context); }
void launch(const RmsNormArgs& args, Context& context) { dispatch(args, context); }
void launch(const GatedArgs& args, Context& context) { dispatch(args, context); }
void launch(const AwqArgs& args, Context& context) { dispatch(args, context); }
void launch(const RotaryArgs& args, Context& context) { dispatch(args, context); }
void launch(const TopkArgs& args, Context& context) { dispatch(args, context); }
void launch(const MoeSumArgs& args, Context& context) { dispatch(args, context); }
void launch(const ShrinkArgs& args, Context& context) { dispatch(args, context); }
void launch(const ExpandArgs& args, Context& context) { dispatch(args, context); }
void launch(const AddLoraArgs& args, Context& context) { dispatch(args, context); }

// The library exports no symbol, so the Python package asks through an op.
STABLE_TORCH_LIBRARY(kernels_cpu, m) {
  m.def("isa() -> str");
  m.impl("isa", TORCH_BOX(&isa));
}

}  // namespace llm_kernels
