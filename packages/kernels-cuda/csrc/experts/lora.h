// The adapters' deltas for one product of the experts.
#pragma once

#include "experts/plan.h"

namespace llm_kernels {

constexpr int kRunHeight = 32;  // places that share one reading of an adapter

// Each pair's delta is `width` wide, and they lie side by side in `out`.
struct Deltas {
  AdapterPair pairs[2];
  int32_t pair_count, columns, width;
  Matrix input, out;
  // Whether `input` has a row for each token and `out` for each place, as for gate_up. If not,
  // `input` has one for each place and `out` for each slot.
  bool gathers;
  bool accumulates;  // if not, a row with no adapter gets zeros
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
            true,
            false,
            args.lora.scale,
            args.type};
  }

  static Deltas of_down(const ExpertsArgs& args, Matrix gated, Matrix out, bool accumulates) {
    const int32_t hidden = args.down.rows, inner = args.down.columns;
    return {{args.lora.down}, 1,        inner, hidden, gated, out, false, accumulates,
            args.lora.scale,  args.type};
  }
};

inline bool targets(const ExpertsLora& lora, const AdapterPair& pair) {
  return lora.adapters > 0 && pair.rank > 0;
}

// With no plan, each slot is its own place.
void launch(const Deltas& deltas, const Routing& routing, const Plan* plan, Context& context);

}  // namespace llm_kernels
