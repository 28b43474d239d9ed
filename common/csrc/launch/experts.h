#pragma once

#include "launch/experts_lora.h"
#include "launch/linear.h"

namespace llm_kernels {

// One product's [experts, rows] of the data's type. Left out, it has null data.
using ExpertBias = Matrix;

// Each slot of a token goes through its expert: gate_up with the gate, then down, each as in
// LinearArgs and rounded to `type`. The slots are then weighted and summed in fp32, in order. A
// slot adds nothing, whatever its weight, if its id is negative or past the map, or if its expert
// is negative or past the weights.
struct ExpertsArgs {
  Matrix out, input;     // [tokens, hidden] of `type`
  Weight gate_up, down;  // [2 * inner, hidden] and [hidden, inner], in one format
  ExpertBias gate_up_bias, down_bias;
  Gate gate;
  int64_t tokens, k;         // k may be 0
  IndexTable topk_ids;       // [tokens, k]
  const void* topk_weights;  // [tokens, k] of `weights_type`
  int64_t weights_token_stride, weights_slot_stride;
  Float type, weights_type;
  Indices expert_map;  // optional [mapped]
  int64_t mapped;
  ExpertsLora lora;
};

void launch(const ExpertsArgs& args, Context& context);

}  // namespace llm_kernels
