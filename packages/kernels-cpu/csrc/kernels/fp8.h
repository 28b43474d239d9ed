// The steps of dynamic quantisation, for the fusions that end in one.
#pragma once

#include "launch/fp8.h"
#include "threads.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {

void quantise_token(const Fp8PerTokenArgs& args, int64_t row);

// The tile's columns count groups.
void quantise_groups(const Fp8PerGroupArgs& args, const Tile& tile);

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
