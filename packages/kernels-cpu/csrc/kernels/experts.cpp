// The slots are grouped by expert, and go through two layers by way of scratch memory: 3 * inner +
// hidden elements for each slot.
#include "launch/experts.h"

#include "dispatch.h"
#include "kernels/activation.h"
#include "kernels/layer.h"
#include "kernels/lora.h"
#include "launch/moe_sum.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {
namespace {

constexpr int64_t kNone = -1;

// Lists value(token, slot) for all slots of all tokens.
template <class Value>
Indices for_slots(const ExpertsArgs& args, Context& context, Value value) {
  auto* list = static_cast<int64_t*>(context.scratch(args.tokens * args.k * sizeof(int64_t)));
  for (int64_t token = 0; token < args.tokens; ++token) {
    for (int64_t slot = 0; slot < args.k; ++slot) list[token * args.k + slot] = value(token, slot);
  }
  return {list, 1, true};
}

Indices list_experts(const ExpertsArgs& args, Context& context) {
  return for_slots(args, context, [&](int64_t token, int64_t slot) {
    int64_t id = index_at(args.topk_ids, token, slot);
    if (args.expert_map.data) {
      id = in_range(id, args.mapped) ? index_at(args.expert_map, id) : kNone;
    }
    return in_range(id, args.down.experts) ? id : kNone;
  });
}

// Adds LoRA's deltas. Each pair of an adapter and an expert counts as one adapter of add_lora.
class Adapters {
 public:
  Adapters(const ExpertsArgs& args, const Indices& experts, Context& context)
      : args_(args), context_(context) {
    const ExpertsLora& lora = args.lora;
    if (lora.adapters == 0) return;
    const Indices pairs = for_slots(args, context, [&](int64_t token, int64_t slot) {
      const int64_t adapter = index_at(lora.indices, token);
      const int64_t expert = index_at(experts, token * args.k + slot);
      if (expert == kNone || !in_range(adapter, lora.adapters)) return kNone;
      return adapter * args.down.experts + expert;
    });
    batches_ = make_batches(
        {args.tokens * args.k, lora.adapters * args.down.experts, pairs, {}, 0, false}, context);
  }

  // Adds to `width` columns from `column`. `slots` rows of the output share a row of the input.
  void add(const AdapterPair& pair, const LinearArgs& layer, int64_t slots, int64_t column,
           int64_t width) const {
    if (batches_.count == 0 || pair.rank == 0) return;
    const Matrix low_rank =
        scratch_matrix(args_.tokens * args_.k, pair.rank, sizeof(float), context_);

    Product shrink = product_of(pair.a, pair.rank, layer.weight.columns);
    shrink.input = layer.input;
    shrink.slots = slots;
    shrink.out = low_rank;
    shrink.out_type = Float::f32;
    shrink.scale = args_.lora.scale;

    Product expand = product_of(pair.b, width, pair.rank);
    expand.input = low_rank;
    expand.input_type = Float::f32;
    expand.out = {row_of<char>(layer.out, 0) + column * size_of(layer.type), layer.out.stride};
    expand.accumulate = true;

    multiply_all(&shrink, 1, batches_, context_);
    multiply_all(&expand, 1, batches_, context_);
  }

 private:
  Product product_of(const AdapterStack& stack, int64_t columns, int64_t depth) const {
    Product product = {};
    product.weights = stack.data;
    product.adapter_stride = stack.adapter_stride;
    product.expert_stride = stack.expert_stride;
    product.row_stride = stack.row_stride;
    product.experts = args_.down.experts;
    product.columns = columns;
    product.depth = depth;
    product.input_type = product.weight_type = product.out_type = args_.type;
    product.scale = 1;
    return product;
  }

  const ExpertsArgs& args_;
  Context& context_;
  LoraBatches batches_ = {};
};

// Returns each slot's result, as [tokens * k, hidden].
Matrix run_slots(const ExpertsArgs& args, const Indices& experts, Context& context) {
  const int64_t slots = args.tokens * args.k, inner = args.down.columns, hidden = args.down.rows;
  const int64_t size = size_of(args.type);
  const auto run_layer = [&](const Matrix& input, int64_t tokens, const Weight& weight,
                             const ExpertBias& bias, const Routes& routes) {
    const Matrix out = scratch_matrix(slots, weight.rows, size, context);
    const LinearArgs layer = {out,       input,      false,  {},       weight,
                              bias.data, Gate::none, tokens, args.type};
    multiply_layer(layer, bias.stride, routes, context);
    return layer;
  };
  const Routes routes = route(experts, args.tokens, args.k, args.down.experts, context);
  const Adapters adapters(args, experts, context);

  const LinearArgs gate_up =
      run_layer(args.input, args.tokens, args.gate_up, args.gate_up_bias, routes);
  adapters.add(args.lora.gate, gate_up, args.k, 0, inner);
  adapters.add(args.lora.up, gate_up, args.k, inner, inner);

  // A slot with no expert was not written, and the gate and the quantiser pass over all slots.
  for (int64_t slot = 0; slot < slots; ++slot) {
    if (index_at(experts, slot) != kNone) continue;
    const int64_t bytes = 2 * inner * size;
    __builtin_memset(static_cast<char*>(gate_up.out.data) + slot * bytes, 0, bytes);
  }
  const Matrix gated = scratch_matrix(slots, inner, size, context);
  apply_gate(args.gate, gated, gate_up.out, slots, inner, args.type);

  const LinearArgs down = run_layer(gated, slots, args.down, args.down_bias, {routes.batches, 1});
  adapters.add(args.lora.down, down, 1, 0, hidden);
  return down.out;
}

}  // namespace

template <>
void run(const ExpertsArgs& args, Context& context) {
  const Indices experts = list_experts(args, context);
  WeightedSumArgs sum = {{},
                         args.topk_weights,
                         args.weights_token_stride,
                         args.weights_slot_stride,
                         args.weights_type};
  sum.out = args.out;
  sum.tokens = args.tokens;
  sum.k = args.k;
  sum.hidden = args.down.rows;
  sum.type = args.type;
  sum.scale = 1;
  if (args.k > 0) {
    sum.input = run_slots(args, experts, context).data;
    sum.token_stride = args.k * sum.hidden;
    sum.slot_stride = sum.hidden;
    sum.column_stride = 1;
    sum.topk_ids = {experts.data, args.k, 1, experts.wide};
  }
  launch(sum, context);
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA

LLM_KERNELS_LAUNCH(ExpertsArgs)
