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

#ifdef LLM_KERNELS_BINDING
namespace llm_kernels::binding {

inline AdapterPair adapter_pair(const Tensor& a, const Tensor& b) {
  const auto stack = [](const Tensor& t) {
    return AdapterStack{t.data(), used_stride(t, 0), used_stride(t, 1), used_stride(t, 2)};
  };
  return a ? AdapterPair{stack(a), stack(b), int32_t(a.size(2))} : AdapterPair{};
}

template <class Experts>
void run_experts(Experts& c, const Weight& gate_up, const Weight& down) {
  const auto bias = [](const Tensor& t) { return t ? rows_of(t) : ExpertBias{}; };
  const Tensor& weights = c.topk_weights;
  ExpertsArgs args{};
  args.out = rows_of(c.out);
  args.input = rows_of(c.input);
  args.gate_up = gate_up;
  args.down = down;
  args.gate_up_bias = bias(c.gate_up_bias);
  args.down_bias = bias(c.down_bias);
  args.gate = Gate(c.activation);
  args.tokens = c.tokens;
  // An empty map has null data, as one that is left out has. It routes no slot.
  args.k = c.expert_map && c.mapped == 0 ? 0 : c.k;
  args.topk_ids = c.topk_ids.index_table();
  args.topk_weights = weights.data();
  args.weights_token_stride = used_stride(weights, 0);
  args.weights_slot_stride = used_stride(weights, 1);
  args.type = c.input.float_type();
  args.weights_type = weights.float_type();
  args.expert_map = c.expert_map.indices();
  args.mapped = c.mapped;
  if (c.adapters > 0 && (c.gate_a || c.down_a)) {
    args.lora = {adapter_pair(c.gate_a, c.gate_b),
                 adapter_pair(c.up_a, c.up_b),
                 adapter_pair(c.down_a, c.down_b),
                 c.lora_indices.indices(),
                 c.adapters,
                 float(c.lora_scale)};
  }
  c.run(args);
}

inline void bind(MoeExpertsCall& c) {
  run_experts(c, plain_weight(c.gate_up, c.hidden), plain_weight(c.down, c.inner));
}

inline void bind(Fp8ExpertsCall& c) {
  run_experts(c, fp8_weight(c.gate_up, c.gate_up_scales), fp8_weight(c.down, c.down_scales));
}

inline void bind(Int4ExpertsCall& c) {
  run_experts(
      c,
      int4_weight(c.gate_up, c.gate_up_scales, c.gate_up_zeros, c.gate_up_order,
                  c.gate_up_group_shift, c.hidden),
      int4_weight(c.down, c.down_scales, c.down_zeros, c.down_order, c.down_group_shift, c.inner));
}

inline void bind(Mxfp4ExpertsCall& c) {
  run_experts(c, mxfp4_weight(c.gate_up, c.gate_up_scales, c.hidden),
              mxfp4_weight(c.down, c.down_scales, c.inner));
}

}  // namespace llm_kernels::binding
#endif
