#pragma once

#include "launch/moe_align.h"

namespace llm_kernels {

constexpr int kMaxGroups = 32;

// Below this logit a sigmoid is about to underflow, and without a bias ranks by the logit.
constexpr float kMinSigmoidLogit = -80;

// If the chosen p sum to less than kMinScoreSum and one has underflowed, a softmax or sigmoid is
// renormalised from its logits. Given scores whose sum overflows are first multiplied by
// kScoreDrop.
constexpr float kMinScoreSum = 0x1p-16f, kScoreDrop = 0.5f / kMaxExperts;

enum class Scoring : int32_t {
  softmax,  // all 0 in a row where it is not finite
  sigmoid,  // 0 for a NaN
  given,    // the logits are scores already; 0 for one that is not finite
};

// p = scoring(soft_cap * tanh(logits / soft_cap) + logit_bias). Experts are ranked by p + bias, a
// NaN ranking as -inf. Renormalising divides by the sum of the chosen p where that sum is
// positive; the weights are then multiplied by `scale`.
//
// Experts form `groups` equal runs, and only those in the best `kept_groups` can be chosen; there
// are at least k of them. A group scores its best rank, or with a bias the sum of its best two (it
// then has at least two experts). A NaN group scores -inf, and a tie goes to the lowest group.
struct TopkArgs {
  Matrix weights;  // [tokens, k] of fp32
  IndexTable ids;  // [tokens, k]
  Matrix logits;   // [tokens, experts] of `type`
  int64_t tokens;
  int32_t experts, k;
  Float type;
  Scoring scoring;
  int32_t groups, kept_groups;  // 1 and 1 for plain top-k
  bool renormalize;
  float scale;
  Strided<const float> bias;  // optional

  // Options of the drop-in modules.
  float soft_cap;                     // 0 for none
  Strided<const float> logit_bias;    // optional
  Strided<const uint8_t> is_padding;  // optional: such a row's ids are -1, its weights as usual
  Matrix source_rows;                 // optional int32 [tokens, k]: gets slot * tokens + token
};

// Top-k, then alignment of the ids that it wrote.
struct MoeRouteArgs {
  TopkArgs topk;  // without the options of the drop-in modules
  MoeAlignArgs align;
};

void launch(const TopkArgs& args, Context& context);
void launch(const MoeRouteArgs& args, Context& context);

}  // namespace llm_kernels

#ifdef LLM_KERNELS_BINDING
namespace llm_kernels::binding {

template <class Topk>
TopkArgs topk_args(const Topk& c, Scoring scoring, double scale, const Tensor& is_padding) {
  const Tensor& bias = c.bias;
  return {c.weights.matrix(),
          c.ids.index_table(),
          c.logits.matrix(),
          c.tokens,
          int32_t(c.experts),
          int32_t(c.k),
          c.logits.float_type(),
          scoring,
          1,
          1,
          c.renormalize,
          float(scale),
          bias.strided<const float>(),
          0,
          {},
          is_padding.strided<const uint8_t>(),
          {}};
}

template <class Grouped>
TopkArgs grouped_args(const Grouped& c, const Tensor& is_padding) {
  TopkArgs args = topk_args(c, Scoring(c.scoring), c.scale, is_padding);
  if (c.kept_groups < c.num_groups) {  // keeping them all is plain top-k
    args.groups = int32_t(c.num_groups);
    args.kept_groups = int32_t(c.kept_groups);
  }
  return args;
}

inline void bind(TopkSoftmaxCall& c) {
  TopkArgs args = topk_args(c, Scoring::softmax, 1, c.is_padding);
  args.soft_cap = float(c.soft_cap);
  args.logit_bias = c.logit_bias.strided<const float>();
  args.source_rows = c.source_rows.matrix();
  c.run(args);
}

inline void bind(TopkSigmoidCall& c) {
  TopkArgs args = topk_args(c, Scoring::sigmoid, c.scale, c.is_padding);
  args.source_rows = c.source_rows.matrix();
  c.run(args);
}

inline void bind(GroupedTopkCall& c) { c.run(grouped_args(c, c.is_padding)); }

inline void bind(MoeRouteCall& c) {
  if (c.ids.empty()) return fill_for_no_ids(c);
  c.run(MoeRouteArgs{grouped_args(c, kNone), align_args(c, c.ids, c.experts, false)});
}

}  // namespace llm_kernels::binding
#endif
