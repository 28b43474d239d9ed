// The steps of LoRA, for the adapters of experts.
#pragma once

#include "kernels/product.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {

LoraBatches make_batches(const LoraRows& rows, Context& context);

// Computes up to kMaxSlices products, for the tokens that have an adapter.
void multiply_all(const Product* products, int count, const LoraBatches& all, Context& context);

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
