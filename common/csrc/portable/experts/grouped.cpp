#include "portable/experts/grouped.h"

#include "launch/moe_sum.h"
#include "portable/linear/staging.h"

namespace llm_kernels {
namespace {

// `experts` has -1 for each slot that is not to be read.
void launch_sum(const ExpertsArgs& args, Matrix slots, int32_t* experts, Context& context) {
  WeightedSumArgs sum{};
  sum.out = args.out, sum.input = slots.data;
  sum.token_stride = args.k * slots.stride, sum.slot_stride = slots.stride, sum.column_stride = 1;
  sum.tokens = args.tokens, sum.k = args.k, sum.hidden = args.down.rows;
  sum.type = args.type, sum.scale = 1;
  sum.topk_ids = {experts, args.k, 1, false};
  sum.weights = args.topk_weights, sum.weights_type = args.weights_type;
  sum.weights_token_stride = args.weights_token_stride;
  sum.weights_slot_stride = args.weights_slot_stride;
  launch(sum, context);
}

}  // namespace

void launch_grouped(const ExpertsArgs& args, const TiledKernels& products,
                    const DeltaKernels& adapters, Context& context) {
  if (args.k == 0) return launch_sum(args, {}, nullptr, context);
  const Routing routing(args);
  const ExpertsLora& lora = args.lora;
  const int32_t hidden = int32_t(args.down.rows), inner = int32_t(args.down.columns);
  const auto slot_rows = [&](int64_t columns) {
    return scratch_rows(routing.slots, columns, size_of(args.type), context);
  };
  const int tile_height =
      products.tile_tokens(args.gate_up, double(routing.slots) / routing.choices(), context);
  const Plan plan = launch_plan(routing, tile_height, adapters.run_height(routing), context);

  AnyProduct product{};
  product.tokens = routing.slots, product.type = args.type, product.gate = Gate::none;
  product.groups = {plan.tiles.tiles, plan.tiles.count, plan.tiles.capacity, tile_height};
  product.paired = true;

  // With adapters, the gate waits for their deltas.
  const Matrix gated = slot_rows(inner);
  const bool adapted = targets(lora, lora.gate);
  AnyProduct gate_up = product;
  gate_up.out = adapted ? slot_rows(2 * inner) : gated;
  gate_up.input = args.input, gate_up.input_tokens = args.tokens;
  gate_up.weight = args.gate_up, gate_up.bias = args.gate_up_bias;
  if (!adapted) gate_up.gate = args.gate;
  gate_up.groups.input_rows = plan.tokens, gate_up.groups.counter = plan.zeros;
  if (adapted) {
    // Behind the product, this shrink took up to 1.7 times as long on an H200.
    const Deltas deltas{
        {lora.gate, lora.up}, hidden,   inner, args.input, gate_up.out, gated, args.gate,
        lora.scale,           args.type};
    const Matrix low_rank = adapters.shrink(deltas, plan, context);
    gate_up.groups.settled = low_rank.data;
    launch(gate_up, products, context);
    adapters.expand(deltas, plan, low_rank, context);
  } else {
    launch(gate_up, products, context);
  }

  AnyProduct down = product;
  down.out = slot_rows(hidden);
  down.input = gated, down.input_tokens = routing.slots;
  down.weight = args.down, down.bias = args.down_bias;
  down.groups.out_rows = plan.slots, down.groups.counter = plan.zeros + 1;
  down.groups.settled = true;
  launch(down, products, context);
  if (targets(lora, lora.down)) {
    const Deltas deltas{{lora.down}, inner,      hidden,     gated,    down.out,
                        down.out,    Gate::none, lora.scale, args.type};
    adapters.expand(deltas, plan, adapters.shrink(deltas, plan, context), context);
  }
  launch_sum(args, down.out, plan.experts, context);
}

void launch(const ExpertsArgs& args, Context& context) {
  launch_grouped(args, portable_tiles(), portable_deltas(), context);
}

}  // namespace llm_kernels
