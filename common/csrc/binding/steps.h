// What the ops that are steps of a fusion share with it. Each check returns the step's args struct.
// A struct made from a Call takes its members from the stack, in the order they are declared.
#pragma once

#include "binding/call.h"
#include "launch/moe.h"
#include "launch/norm.h"

namespace llm_kernels::binding {

// An `out` that is left out gives null rows.
RmsNormArgs check_norm(const Call& call, const Tensor& out, const Tensor& input,
                       const Tensor& residual, const Tensor& weight, double eps);

// Checks the input of a gated activation, and returns the width of the result.
int64_t gated_width(const Tensor& input);

void check_fp8_input(const Tensor& input);

Fp8PerTokenArgs check_per_token(const Tensor& out, const Tensor& scale, const Tensor& input,
                                const Tensor& scale_ub);

struct PerGroup {
  explicit PerGroup(Call& call)
      : out(call.output("out")),
        scales(call.output("scales")),
        input(call.input("input")),
        group_size(call.integer()),
        eps(call.number()),
        power_of_two(call.flag()) {}

  // For an input that has passed check_fp8_input(), and gives `columns` values in a row.
  Fp8PerGroupArgs check(const Call& call, int64_t columns) const;

  const Tensor &out, &scales, &input;
  int64_t group_size;
  double eps;
  bool power_of_two;
};

struct Grouped {
  explicit Grouped(Call& call)
      : logits(call.input("logits")),
        renormalize(call.flag()),
        bias(call.optional_input("bias")),
        scale(call.number()),
        scoring(call.integer()),
        groups(call.integer()),
        kept_groups(call.integer()) {}

  TopkArgs check(const Call& call, const Tensor& weights, const Tensor& ids) const;

  const Tensor& logits;
  bool renormalize;
  const Tensor& bias;
  double scale;
  int64_t scoring, groups, kept_groups;
};

struct Aligned {
  explicit Aligned(Call& call)
      : sorted_ids(call.output("sorted_ids")),
        block_experts(call.output("block_experts")),
        padded_count(call.output("padded_count")) {}

  void fill_for_no_ids() const {
    sorted_ids.fill(0);
    block_experts.fill(-1);
    padded_count.fill(0);
  }

  const Tensor &sorted_ids, &block_experts, &padded_count;
};

MoeAlignArgs check_align(const Call& call, const Aligned& out, const Tensor& topk_ids,
                         int64_t experts, int64_t block_size, const Tensor& expert_map,
                         bool keep_unrouted);

}  // namespace llm_kernels::binding
