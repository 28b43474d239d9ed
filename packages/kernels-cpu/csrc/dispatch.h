// The files of kernels/ are compiled once per instruction set, each time into that set's namespace,
// where they specialise run() for their args structs. A fusion has one where that saves a
// temporary, since there is no launch to save here.
//
// They may call no inline function or template from outside that namespace, std::min included: the
// linker keeps one copy of such a function, and could hand the AVX2 one to the baseline.
// cmake/CheckSymbols.cmake fails the build on any such copy. Code that needs the standard library
// lives beside this file and is compiled once, for the baseline.
#pragma once

#include "launch/types.h"

namespace llm_kernels::cpu {

namespace baseline {
template <class Args>
void run(const Args& args, Context& context);
}

namespace avx2 {
template <class Args>
void run(const Args& args, Context& context);
}

namespace avx512 {
template <class Args>
void run(const Args& args, Context& context);
}

// Each includes those before it. On aarch64 the baseline is NEON, and the only one.
enum class Isa { baseline, avx2, avx512 };

Isa chosen_isa();

// Whether torch can multiply bf16 matrices with instructions made for that. On the baseline, never.
bool has_bf16_products();

// Whether AVX512-BF16's dot product is known to beat fp32 multiply-adds. On Zen 4 it is twice as
// fast. It has not been timed on Intel's cores, which have AMX for that work.
bool has_fast_pairs();

template <class Args>
static void dispatch(const Args& args, Context& context) {
#ifdef __x86_64__
  if (chosen_isa() == Isa::avx512) return avx512::run(args, context);
  if (chosen_isa() == Isa::avx2) return avx2::run(args, context);
#endif
  baseline::run(args, context);
}

}  // namespace llm_kernels::cpu

// Ends a file of kernels/, once for each struct that it has a run() for.
#ifdef LLM_KERNELS_BASELINE
#define LLM_KERNELS_LAUNCH(Args) \
  void llm_kernels::launch(const Args& args, Context& context) { cpu::dispatch(args, context); }
#else
#define LLM_KERNELS_LAUNCH(Args)
#endif
