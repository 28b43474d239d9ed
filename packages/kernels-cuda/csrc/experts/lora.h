// The adapters' deltas for one product of the experts.
#pragma once

#include "experts/adapters.h"
#include "experts/plan.h"

namespace llm_kernels {

constexpr int kRunHeight = 32;  // places that share one reading of an adapter

// Each pair's delta is `width` wide, and they lie side by side in `out`.
struct Deltas {
  AdapterPair pairs[2];
  int32_t pair_count, columns, width;
  Matrix input, out;
  // For gate_up, `input` has a row for each token, and `out` gets one for each place: zeros where
  // there is no adapter. For down, `input` has one for each place, and is added to the slot's.
  bool for_down;
  float scale;
  Float type;

  static Deltas of_gate_up(const ExpertsArgs& args, Matrix out) {
    const int32_t hidden = args.gate_up.columns, inner = args.down.columns;
    return {{args.lora.gate, args.lora.up},
            2,
            hidden,
            inner,
            args.input,
            out,
            false,
            args.lora.scale,
            args.type};
  }

  static Deltas of_down(const ExpertsArgs& args, Matrix gated, Matrix out) {
    const int32_t hidden = args.down.rows, inner = args.down.columns;
    return {{args.lora.down}, 1, inner, hidden, gated, out, true, args.lora.scale, args.type};
  }
};

void launch(const Deltas& deltas, const Routing& routing, const Plan& plan, Context& context);

}  // namespace llm_kernels
