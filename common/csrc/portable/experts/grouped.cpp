#include "portable/experts/grouped.h"

#include "launch/moe_sum.h"
#include "portable/linear/slot_tiles.h"
#include "portable/linear/staging.h"
#include "portable/pack.h"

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

Matrix slot_rows(const ExpertsArgs& args, int64_t columns, Context& context) {
  return scratch_rows(args.tokens * args.k, columns, size_of(args.type), context);
}

// Each of the two products, less its groups.
AnyProduct gate_up_of(const ExpertsArgs& args, Matrix out) {
  AnyProduct product{};
  product.tokens = args.tokens * args.k, product.type = args.type, product.gate = args.gate;
  product.out = out, product.input = args.input, product.input_tokens = args.tokens;
  product.weight = args.gate_up, product.bias = args.gate_up_bias;
  return product;
}

AnyProduct down_of(const ExpertsArgs& args, Matrix gated, Context& context) {
  AnyProduct product{};
  product.tokens = args.tokens * args.k, product.type = args.type, product.gate = Gate::none;
  product.out = slot_rows(args, args.down.rows, context);
  product.input = gated, product.input_tokens = product.tokens;
  product.weight = args.down, product.bias = args.down_bias;
  product.paired = product.groups.settled = true;
  return product;
}

bool try_per_slot(const ExpertsArgs& args, Context& context) {
  if (args.k == 0) return false;
  const Routing routing(args);
  const auto suits = [&](const Weight& weight, Gate gate, const ExpertBias& bias) {
    return portable_tiles().suit(weight, gate, args.type, context) && !weight.order &&
           wide_rows(args.type, bias);
  };
  if (!are_few(args, routing) || routing.adapters > 0 || !wide_rows(args.type, args.input) ||
      !suits(args.gate_up, args.gate, args.gate_up_bias) ||
      !suits(args.down, Gate::none, args.down_bias)) {
    return false;
  }
  auto* experts = static_cast<int32_t*>(context.scratch(routing.slots * sizeof(int32_t)));
  const AnyProduct gate_up = gate_up_of(args, slot_rows(args, args.down.columns, context));
  launch_slot_tiles(with_input_quantised(gate_up, context), {routing, experts}, context);
  const AnyProduct down = down_of(args, gate_up.out, context);
  launch_slot_tiles(with_input_quantised(down, context), {routing, nullptr}, context);
  launch_sum(args, down.out, experts, context);
  return true;
}

}  // namespace

void launch_grouped(const ExpertsArgs& args, const TiledKernels& products,
                    const DeltaKernels& adapters, Context& context) {
  if (args.k == 0) return launch_sum(args, {}, nullptr, context);
  const Routing routing(args);
  const ExpertsLora& lora = args.lora;
  const int32_t hidden = int32_t(args.down.rows), inner = int32_t(args.down.columns);
  const int tile_height =
      products.tile_tokens(args.gate_up, double(routing.slots) / routing.choices(), context);
  const Plan plan = launch_plan(routing, tile_height, adapters.run_height(routing), context);

  const auto group = [&](AnyProduct& product, int32_t* counter) {
    Groups& groups = product.groups;
    groups.tiles = plan.tiles.tiles, groups.tile_count = plan.tiles.count;
    groups.max_tiles = plan.tiles.capacity, groups.tile_tokens = tile_height;
    groups.counter = counter, product.paired = true;
  };

  const Matrix gated = slot_rows(args, inner, context);
  AnyProduct gate_up = gate_up_of(args, gated);
  group(gate_up, plan.zeros);
  gate_up.groups.input_rows = plan.tokens;
  if (targets(lora, lora.gate)) {
    // The gate waits for the adapters' deltas.
    gate_up.out = slot_rows(args, 2 * inner, context), gate_up.gate = Gate::none;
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

  AnyProduct down = down_of(args, gated, context);
  group(down, plan.zeros + 1);
  down.groups.out_rows = plan.slots;
  launch(down, products, context);
  if (targets(lora, lora.down)) {
    const Deltas deltas{{lora.down}, inner,      hidden,     gated,    down.out,
                        down.out,    Gate::none, lora.scale, args.type};
    adapters.expand(deltas, plan, adapters.shrink(deltas, plan, context), context);
  }
  launch_sum(args, down.out, plan.experts, context);
}

void launch(const ExpertsArgs& args, Context& context) {
  if (try_per_slot(args, context)) return;
  launch_grouped(args, portable_tiles(), portable_deltas(), context);
}

}  // namespace llm_kernels
