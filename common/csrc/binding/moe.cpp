#include "launch/moe.h"

#include <algorithm>
#include <cfloat>
#include <cstdio>

#include "binding/call.h"

namespace llm_kernels::binding {
namespace {

// uint32 is taken for int32, so that all ones means -1.
void expect_expert_ids(const Tensor& ids) {
  ids.expect_dtype({Dtype::int32, Dtype::int64, Dtype::uint32});
}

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
  expect_expert_ids(ids);
  ids.expect_shape({tokens, k});
  for (const Tensor* per_expert : {&bias, &logit_bias}) {
    if (!*per_expert) continue;
    per_expert->expect_dtype(Dtype::float32);
    per_expert->expect_shape({experts});
  }
  if (source_rows) {
    source_rows.expect_dtype(Dtype::int32);
    source_rows.expect_matrix(tokens, k);
    source_rows.expect_count(source_rows.numel(), 0, INT32_MAX, "elements");
  }
  if (is_padding) {
    is_padding.expect_dtype(Dtype::boolean);
    is_padding.expect_shape({tokens});
  }
  if (!(soft_cap >= 0 && soft_cap <= FLT_MAX)) {
    char got[32];
    std::snprintf(got, sizeof got, "%g", soft_cap);
    refuse(call.op, "soft_cap", {"be finite and not negative"}, {got});
  }
  call.check_overlaps();

  if (tokens == 0) return;
  TopkSoftmaxArgs args{};
  args.weights = weights.matrix();
  args.ids = ids.index_table();
  args.logits = logits.matrix();
  args.tokens = tokens;
  args.experts = static_cast<int32_t>(experts);
  args.k = static_cast<int32_t>(k);
  args.type = logits.float_type();
  args.renormalize = renormalize;
  args.bias = bias.strided<const float>();
  args.soft_cap = static_cast<float>(soft_cap);
  args.logit_bias = logit_bias.strided<const float>();
  args.is_padding = is_padding.strided<const uint8_t>();
  args.source_rows = source_rows.matrix();
  call.run(args);
}

void check_list(const Tensor& output, int64_t least) {
  output.expect_dtype(Dtype::int32);
  output.expect_dims(1, 1, "[length]");
  output.expect_count(output.numel(), least, INT32_MAX, "elements");
  output.expect_rows();
}

void moe_align_block_size(Call& call) {
  const Tensor& sorted_ids = call.output("sorted_ids");
  const Tensor& block_experts = call.output("block_experts");
  const Tensor& padded_count = call.output("padded_count");
  const Tensor& topk_ids = call.input("topk_ids");
  const int64_t experts = call.integer();
  const int64_t block_size = call.integer();
  const Tensor& expert_map = call.optional_input("expert_map");
  const bool keep_unrouted = call.flag();

  call.check_devices();
  expect_expert_ids(topk_ids);
  topk_ids.expect_dims(1, 2, "[tokens, k] or [tokens]");
  call.expect_range("num_experts", experts, 1, kMaxExperts);
  call.expect_range("block_size", block_size, 1, INT32_MAX);
  // A bucket's first id opens a block, and after that it takes `block_size` ids to open another.
  const int64_t n = topk_ids.numel(), used = std::min(n, experts + keep_unrouted);
  const int64_t blocks = used + (n - used) / block_size;
  if (blocks > INT32_MAX / block_size) {
    topk_ids.refuse({"fit ", int64_t{INT32_MAX}, " slots when padded"},
                    {n, " ids in blocks of ", block_size});
  }
  check_list(sorted_ids, blocks * block_size);
  check_list(block_experts, blocks);
  padded_count.expect_dtype(Dtype::int32);
  padded_count.expect_shape({1});
  if (expert_map) {
    if (keep_unrouted) expert_map.refuse({"be None with keep_unrouted"}, {"a tensor"});
    expert_map.expect_index();
    expert_map.expect_shape({experts});
  }
  call.check_overlaps();

  if (n == 0) {
    sorted_ids.fill(0);
    block_experts.fill(-1);
    padded_count.fill(0);
    return;
  }
  MoeAlignArgs args{};
  args.sorted_ids = sorted_ids.data<int32_t>();
  args.block_experts = block_experts.data<int32_t>();
  args.padded_count = padded_count.data<int32_t>();
  args.sorted_size = static_cast<int32_t>(sorted_ids.numel());
  args.block_experts_size = static_cast<int32_t>(block_experts.numel());
  args.topk_ids = topk_ids.index_table();
  args.k = static_cast<int32_t>(topk_ids.size(-1));
  args.tokens = static_cast<int32_t>(n / args.k);
  args.experts = static_cast<int32_t>(experts);
  args.block_size = static_cast<int32_t>(block_size);
  args.expert_map = expert_map.indices();
  args.keep_unrouted = keep_unrouted;
  call.run(args);
}

void moe_sum(Call& call) {
  const Tensor& out = call.output("out");
  const Tensor& input = call.input("input");
  const double scale = call.number();
  const Tensor& topk_ids = call.optional_input("topk_ids");
  const Tensor& expert_map = call.optional_input("expert_map");

  call.check_devices();
  input.expect_float();
  input.expect_dims(3, 3, "[tokens, k, hidden]");
  const int64_t tokens = input.size(0), k = input.size(1), hidden = input.size(2);
  out.expect_dtype_of(input);
  out.expect_matrix(tokens, hidden);
  if (topk_ids) {
    expect_expert_ids(topk_ids);
    topk_ids.expect_shape({tokens, k});
  }
  if (expert_map) {
    if (!topk_ids) expert_map.refuse({"come with topk_ids"}, {"topk_ids=None"});
    expert_map.expect_index();
    expert_map.expect_dims(1, 1, "[experts]");
  }
  call.check_overlaps();

  if (out.empty()) return;
  MoeSumArgs args{};
  args.out = out.matrix();
  args.input = input.data();
  args.token_stride = input.stride(0);
  args.slot_stride = input.stride(1);
  args.column_stride = input.stride(2);
  args.tokens = tokens;
  // An empty map skips every slot, but its null data would read as no map.
  args.k = expert_map && expert_map.empty() ? 0 : k;
  args.hidden = hidden;
  args.type = input.float_type();
  args.scale = static_cast<float>(scale);
  args.topk_ids = topk_ids.index_table();
  args.expert_map = expert_map.indices();
  args.experts = expert_map.numel();
  call.run(args);
}

const Implementation<topk_softmax> kTopk("topk_softmax");
const Implementation<moe_align_block_size> kAlign("moe_align_block_size");
const Implementation<moe_sum> kSum("moe_sum");

}  // namespace
}  // namespace llm_kernels::binding
