#include "binding/steps.h"
#include "launch/moe.h"

namespace llm_kernels::binding {
namespace {

Strided<const float> check_bias(const Tensor& bias, int64_t experts) {
  if (bias) {
    bias.expect_dtype(Dtype::float32);
    bias.expect_shape({experts});
  }
  return bias.strided<const float>();
}

// Gives plain top-k of a softmax.
TopkArgs check_choice(const Call& call, const Tensor& weights, const Tensor& ids,
                      const Tensor& logits, bool renormalize, const Tensor& bias) {
  logits.expect_float();
  logits.expect_dims(2, 2, "[tokens, experts]");
  const int64_t tokens = logits.size(0), experts = logits.size(1);
  logits.expect_count(experts, 1, kMaxExperts, "experts");
  logits.expect_rows();
  weights.expect_dtype(Dtype::float32);
  weights.expect_dims(2, 2, "[tokens, k]");
  const int64_t k = weights.size(1);
  call.expect_range("k", k, 1, experts);
  weights.expect_matrix(tokens, k);
  ids.expect_expert_ids();
  ids.expect_shape({tokens, k});

  TopkArgs args{};
  args.bias = check_bias(bias, experts);
  args.weights = weights.matrix();
  args.ids = ids.index_table();
  args.logits = logits.matrix();
  args.tokens = tokens;
  args.experts = static_cast<int32_t>(experts);
  args.k = static_cast<int32_t>(k);
  args.type = logits.float_type();
  args.scoring = Scoring::softmax;
  args.groups = args.kept_groups = 1;
  args.renormalize = renormalize;
  args.scale = 1;
  return args;
}

void check_extras(TopkArgs& args, const Tensor& source_rows, const Tensor& is_padding) {
  if (source_rows) {
    source_rows.expect_dtype(Dtype::int32);
    source_rows.expect_matrix(args.tokens, args.k);
    source_rows.expect_count(source_rows.numel(), 0, INT32_MAX, "elements");
  }
  if (is_padding) {
    is_padding.expect_dtype(Dtype::boolean);
    is_padding.expect_shape({args.tokens});
  }
  args.source_rows = source_rows.matrix();
  args.is_padding = is_padding.strided<const uint8_t>();
}

}  // namespace

TopkArgs Grouped::check(const Call& call, const Tensor& weights, const Tensor& ids) const {
  TopkArgs args = check_choice(call, weights, ids, logits, renormalize, bias);
  call.expect_range("scoring", scoring, 0, static_cast<int64_t>(Scoring::given));
  call.expect_range("num_groups", groups, 1, kMaxGroups);
  const int64_t least = bias && groups > 1 ? 2 : 1;
  if (args.experts % groups != 0 || args.experts / groups < least) {
    logits.refuse_shape(
        {"split into num_groups (", groups, ") equal groups of ", least, " or more"});
  }
  call.expect_range("kept_groups", kept_groups, 1, groups);
  call.expect_range("k", args.k, 1, args.experts / groups * kept_groups);
  call.expect_finite("scale", scale);

  args.scoring = static_cast<Scoring>(scoring);
  args.scale = static_cast<float>(scale);
  if (kept_groups < groups) {  // keeping them all is plain top-k
    args.groups = static_cast<int32_t>(groups);
    args.kept_groups = static_cast<int32_t>(kept_groups);
  }
  return args;
}

namespace {

void topk_softmax(Call& call) {
  const Tensor& weights = call.output("weights");
  const Tensor& ids = call.output("ids");
  const Tensor& logits = call.input("logits");
  const bool renormalize = call.flag();
  const Tensor& bias = call.optional_input("bias");
  const Tensor& source_rows = call.optional_output("source_rows");
  const Tensor& is_padding = call.optional_input("is_padding");
  const Tensor& logit_bias = call.optional_input("logit_bias");
  const double soft_cap = call.number();

  call.check_devices();
  TopkArgs args = check_choice(call, weights, ids, logits, renormalize, bias);
  args.logit_bias = check_bias(logit_bias, args.experts);
  check_extras(args, source_rows, is_padding);
  call.expect_finite("soft_cap", soft_cap, 0);
  call.check_overlaps();

  if (args.tokens == 0) return;
  args.soft_cap = static_cast<float>(soft_cap);
  call.run(args);
}

void topk_sigmoid(Call& call) {
  const Tensor& weights = call.output("weights");
  const Tensor& ids = call.output("ids");
  const Tensor& logits = call.input("logits");
  const bool renormalize = call.flag();
  const Tensor& bias = call.optional_input("bias");
  const double scale = call.number();
  const Tensor& source_rows = call.optional_output("source_rows");
  const Tensor& is_padding = call.optional_input("is_padding");

  call.check_devices();
  TopkArgs args = check_choice(call, weights, ids, logits, renormalize, bias);
  check_extras(args, source_rows, is_padding);
  call.expect_finite("scale", scale);
  call.check_overlaps();

  if (args.tokens == 0) return;
  args.scoring = Scoring::sigmoid;
  args.scale = static_cast<float>(scale);
  call.run(args);
}

void grouped_topk(Call& call) {
  const Tensor& weights = call.output("weights");
  const Tensor& ids = call.output("ids");
  const Grouped grouped(call);
  const Tensor& is_padding = call.optional_input("is_padding");

  call.check_devices();
  TopkArgs args = grouped.check(call, weights, ids);
  check_extras(args, call.absent(), is_padding);
  call.check_overlaps();

  if (args.tokens == 0) return;
  call.run(args);
}

const Implementation<topk_softmax> kSoftmax("topk_softmax");
const Implementation<topk_sigmoid> kSigmoid("topk_sigmoid");
const Implementation<grouped_topk> kGrouped("grouped_topk");

}  // namespace
}  // namespace llm_kernels::binding
