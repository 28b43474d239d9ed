// The launches of a layer of experts: the plan, gate_up, down and the sum.
#include "experts/lora.h"
#include "experts/streamed.h"
#include "launch/moe_sum.h"
#include "linear/staging.h"
#include "portable/pack.h"

namespace llm_kernels {
namespace {

// `experts` has -1 for each slot that is not to be read.
void launch_sum(const ExpertsArgs& args, Matrix slots, int32_t* experts, Context& context) {
  const int64_t k = args.k;
  const MoeSumArgs sum{
      args.out,  slots.data, k * slots.stride,      slots.stride, 1, args.tokens, k, args.down.rows,
      args.type, 1.0f,       {experts, k, 1, false}};
  launch(WeightedSumArgs{sum, args.topk_weights, args.weights_token_stride,
                         args.weights_slot_stride, args.weights_type},
         context);
}

void launch_grouped(const ExpertsArgs& args, const Routing& routing, Context& context) {
  const int64_t slots = routing.slots, hidden = args.down.rows, inner = args.down.columns;
  const int tile_height = tile_tokens_for(
      args.gate_up, double(slots) / (args.expert_map.data ? args.mapped : routing.experts),
      context);
  const Plan plan = launch_plan(routing, tile_height, kRunHeight, context);

  AnyProduct product{};
  product.tokens = slots;
  product.type = args.type;
  product.groups = {plan.tiles.tiles, plan.tiles.count, plan.tiles.capacity, tile_height};
  product.paired = true;

  const Matrix gated = scratch_rows(slots, inner, size_of(args.type), context);
  AnyProduct gate_up = product;
  gate_up.out = gated, gate_up.input = args.input, gate_up.input_tokens = args.tokens;
  gate_up.weight = args.gate_up, gate_up.bias = args.gate_up_bias, gate_up.gate = args.gate;
  gate_up.groups.input_rows = plan.tokens, gate_up.groups.counter = plan.zeros;
  if (targets(args.lora, args.lora.gate)) {
    gate_up.addend = scratch_rows(slots, 2 * inner, size_of(args.type), context);
    launch(Deltas::of_gate_up(args, gate_up.addend), routing, plan, context);
    gate_up.groups.settled = true;
  }
  launch(gate_up, context);

  AnyProduct down = product;
  down.out = scratch_rows(slots, hidden, size_of(args.type), context);
  down.input = gated, down.input_tokens = slots;
  down.weight = args.down, down.bias = args.down_bias, down.gate = Gate::none;
  down.groups.out_rows = plan.slots, down.groups.counter = plan.zeros + 1;
  down.groups.settled = true;
  launch(down, context);
  if (targets(args.lora, args.lora.down)) {
    launch(Deltas::of_down(args, gated, down.out), routing, plan, context);
  }
  launch_sum(args, down.out, plan.experts, context);
}

}  // namespace

void launch(const ExpertsArgs& args, Context& context) {
  if (args.k == 0) return launch_sum(args, {}, nullptr, context);
  const Routing routing(args);
  if (!try_streamed(args, routing, context)) launch_grouped(args, routing, context);
}

}  // namespace llm_kernels
