#include "launch/moe.h"

#include <algorithm>

#include "binding/steps.h"

namespace llm_kernels::binding {
namespace {

void check_list(const Tensor& output, int64_t least) {
  output.expect_dtype(Dtype::int32);
  output.expect_dims(1, 1, "[length]");
  output.expect_count(output.numel(), least, INT32_MAX, "elements");
  output.expect_rows();
}

}  // namespace

MoeAlignArgs check_align(const Call& call, const Aligned& out, const Tensor& topk_ids,
                         int64_t experts, int64_t block_size, const Tensor& expert_map,
                         bool keep_unrouted) {
  topk_ids.expect_expert_ids();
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
  check_list(out.sorted_ids, blocks * block_size);
  check_list(out.block_experts, blocks);
  out.padded_count.expect_dtype(Dtype::int32);
  out.padded_count.expect_shape({1});
  if (expert_map) {
    if (keep_unrouted) expert_map.refuse({"be None with keep_unrouted"}, {"a tensor"});
    expert_map.expect_index();
    expert_map.expect_shape({experts});
  }

  MoeAlignArgs args{};
  args.sorted_ids = out.sorted_ids.data<int32_t>();
  args.block_experts = out.block_experts.data<int32_t>();
  args.padded_count = out.padded_count.data<int32_t>();
  args.sorted_size = static_cast<int32_t>(out.sorted_ids.numel());
  args.block_experts_size = static_cast<int32_t>(out.block_experts.numel());
  args.topk_ids = topk_ids.index_table();
  args.k = static_cast<int32_t>(topk_ids.size(-1));
  args.tokens = static_cast<int32_t>(topk_ids.dim() == 2 ? topk_ids.size(0) : 1);
  args.experts = static_cast<int32_t>(experts);
  args.block_size = static_cast<int32_t>(block_size);
  args.expert_map = expert_map.indices();
  args.keep_unrouted = keep_unrouted;
  return args;
}

namespace {

void moe_align_block_size(Call& call) {
  const Aligned out(call);
  const Tensor& topk_ids = call.input("topk_ids");
  const int64_t experts = call.integer();
  const int64_t block_size = call.integer();
  const Tensor& expert_map = call.optional_input("expert_map");
  const bool keep_unrouted = call.flag();

  call.check_devices();
  const MoeAlignArgs args =
      check_align(call, out, topk_ids, experts, block_size, expert_map, keep_unrouted);
  call.check_overlaps();

  if (topk_ids.empty()) return out.fill_for_no_ids();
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
  input.expect_count(k, 0, kMaxExperts, "slots");
  out.expect_dtype_of(input);
  out.expect_matrix(tokens, hidden);
  if (topk_ids) {
    topk_ids.expect_expert_ids();
    topk_ids.expect_shape({tokens, k});
  }
  if (expert_map) {
    if (!topk_ids) expert_map.refuse({"come with topk_ids"}, {"topk_ids=None"});
    expert_map.expect_index();
    expert_map.expect_dims(1, 1, "[experts]");
  }
  call.expect_finite("scale", scale);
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

const Implementation<moe_align_block_size> kAlign("moe_align_block_size");
const Implementation<moe_sum> kSum("moe_sum");

}  // namespace
}  // namespace llm_kernels::binding
