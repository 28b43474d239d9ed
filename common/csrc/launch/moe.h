#pragma once

#include "launch/types.h"

namespace llm_kernels {

constexpr int kMaxExperts = 4096;

constexpr int kMaxGroups = 32;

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

// The three outputs are contiguous and are written to their ends. All sizes fit int32.
struct MoeAlignArgs {
  int32_t* sorted_ids;
  int32_t* block_experts;
  int32_t* padded_count;
  int32_t sorted_size, block_experts_size;
  IndexTable topk_ids;  // [tokens, k]
  int32_t tokens, k, experts, block_size;
  Indices expert_map;  // optional [experts]; an entry outside [0, experts) drops its tokens
  bool keep_unrouted;  // the id -1 gets leading blocks labelled -1; never with an expert_map
};

// Top-k, then alignment of the ids that it wrote.
struct MoeRouteArgs {
  TopkArgs topk;  // without the options of the drop-in modules
  MoeAlignArgs align;
};

struct MoeSumArgs {
  Matrix out;         // [tokens, hidden]
  const void* input;  // [tokens, k, hidden]
  int64_t token_stride, slot_stride, column_stride;
  int64_t tokens, k, hidden;  // k may be 0
  Float type;
  float scale;
  IndexTable topk_ids;  // optional [tokens, k]; a slot with a negative id is not read
  Indices expert_map;   // optional [experts]; nor is one past the map, or mapped below 0
  int64_t experts;
};

// Each slot is multiplied by its weight, in fp32. The weight of a slot that is not read has no
// effect.
struct WeightedSumArgs : MoeSumArgs {
  const void* weights;  // [tokens, k] of `weights_type`
  int64_t weights_token_stride, weights_slot_stride;
  Float weights_type;
};

void launch(const WeightedSumArgs& args, Context& context);
void launch(const TopkArgs& args, Context& context);
void launch(const MoeAlignArgs& args, Context& context);
void launch(const MoeRouteArgs& args, Context& context);  // only where a backend fuses
void launch(const MoeSumArgs& args, Context& context);

}  // namespace llm_kernels
