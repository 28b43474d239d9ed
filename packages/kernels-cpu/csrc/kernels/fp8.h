// The steps of quantisation, for the ops that end in one.
#pragma once

#include "launch/fp8.h"
#include "threads.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {

// Part of a row, under a given scale.
void quantise_over(const Fp8Tensors& args, int64_t row, int64_t column, int64_t size, float scale);

void quantise_token(const Fp8PerTokenArgs& args, int64_t row);

// The tile's columns count groups. A row's last group may be partial.
void quantise_groups(const Fp8PerGroupArgs& args, const Tile& tile);

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
