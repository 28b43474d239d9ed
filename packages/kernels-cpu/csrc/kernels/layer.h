// The steps of a linear layer, which the experts share.
#pragma once

#include "launch/linear.h"
#include "lora_batches.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {

// The experts that a layer's rows of output go through. They are grouped as LoRA's tokens are, with
// the expert for the adapter.
struct Routes {
  LoraBatches batches;
  int64_t k;  // row r of the output comes from row r / k of the input
};

// A row whose expert is outside [0, experts) is neither read nor written.
Routes route(const Indices& ids, int64_t tokens, int64_t k, int64_t experts, Context& context);

// Computes tokens * routes.k rows of `layer` without its gate. Each expert's bias lies
// `bias_stride` after the one before.
void multiply_layer(LinearArgs layer, int64_t bias_stride, const Routes& routes, Context& context);

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
