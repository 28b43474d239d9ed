// The files of kernels/ are compiled once per instruction set, each time into that set's namespace,
// where they specialise run() for their args structs.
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

}  // namespace llm_kernels::cpu
