#include "launch/lora.h"

#include <algorithm>

#include "binding/call.h"

namespace llm_kernels::binding {
namespace {

enum class Step { shrink, expand };

// Each low-rank row of add_lora's scratch starts on a multiple of this many floats, so that kernels
// can take their widest loads.
constexpr int64_t kRankAlignment = 8;

int64_t rank_of(const Tensor& weights, Step step) {
  return weights.size(step == Step::shrink ? -2 : -1);
}

int64_t width_of(const Tensor& weights, Step step) {
  return weights.size(step == Step::shrink ? -1 : -2);
}

void check_weights(const Tensor& weights, Step step) {
  weights.expect_float();
  if (weights.dim() != 3 && (weights.dim() != 4 || weights.size(1) != 1)) {
    const char* matrix = step == Step::shrink ? "rank, hidden" : "width, rank";
    weights.refuse_shape({"have shape [adapters, ", matrix, "] or [adapters, 1, ", matrix, "]"});
  }
  const int64_t rank = rank_of(weights, step);
  if (rank < 1 || rank > kMaxRank) {
    weights.refuse_shape({"have a rank from 1 to ", int64_t{kMaxRank}});
  }
  weights.expect_rows();
}

LoraRows check_rows(const Tensor& input, const Tensor& weights, const Tensor& seq_lens,
                    const Tensor& indices) {
  const int64_t tokens = input.size(0);
  input.expect_count(tokens, 0, INT32_MAX, "tokens");
  weights.expect_count(weights.size(0), 0, INT32_MAX, "adapters");
  const bool segmented = static_cast<bool>(seq_lens);
  if (segmented) {
    seq_lens.expect_index();
    seq_lens.expect_dims(1, 1, "[segments]");
    seq_lens.expect_count(seq_lens.numel(), 0, INT32_MAX, "segments");
  }
  indices.expect_index();
  indices.expect_shape({segmented ? seq_lens.numel() : tokens});
  return {tokens,           weights.size(0), indices.indices(), seq_lens.indices(),
          seq_lens.numel(), segmented};
}

void check_shrink_input(const Tensor& input, const Tensor& weights) {
  input.expect_dtype_of(weights);
  input.expect_dims(2, 2, "[tokens, hidden]");
  input.expect_matrix(input.size(0), width_of(weights, Step::shrink));
}

void check_expand_out(const Call& call, Tensor& out, const Tensor& weights, int64_t tokens,
                      int64_t offset, int64_t width) {
  out.expect_dtype_of(weights);
  out.expect_dims(2, 2, "[tokens, columns]");
  const int64_t columns = out.size(1);
  out.expect_matrix(tokens, columns);
  if (width > columns) out.refuse_shape({"have at least ", width, " columns"});
  call.expect_range("offset", offset, 0, columns - width);
  out.use_columns(offset, width);
}

LoraSlice slice_of(const Tensor& weights, Step step, Matrix low_rank, Matrix full) {
  const auto rank = static_cast<int32_t>(rank_of(weights, step));
  const int64_t width = width_of(weights, step);
  return {weights.data(), weights.stride(0), weights.stride(-2), low_rank, full, width, rank};
}

template <bool segmented>
void shrink(Call& call) {
  const Tensor& input = call.input("input");
  const Tensor& weights = call.input("weights");
  const Tensor& out = call.output("out");
  const Tensor& seq_lens = segmented ? call.input("seq_lens") : call.absent();
  const Tensor& indices = call.input("indices");
  const double scale = call.number();

  call.check_devices();
  check_weights(weights, Step::shrink);
  check_shrink_input(input, weights);
  out.expect_dtype({weights.dtype(), Dtype::float32});
  out.expect_matrix(input.size(0), rank_of(weights, Step::shrink));
  const LoraRows rows = check_rows(input, weights, seq_lens, indices);
  call.expect_finite("scale", scale);
  call.check_overlaps();

  if (rows.tokens == 0) return;
  const LoraSlice slice = slice_of(weights, Step::shrink, out.matrix(), input.matrix());
  call.run(ShrinkArgs{{rows, {slice}, 1, weights.float_type(), out.float_type()},
                      static_cast<float>(scale)});
}

template <bool segmented>
void expand(Call& call) {
  const Tensor& input = call.input("input");
  const Tensor& weights = call.input("weights");
  Tensor& out = call.output("out");
  const Tensor& seq_lens = segmented ? call.input("seq_lens") : call.absent();
  const Tensor& indices = call.input("indices");
  const int64_t offset = call.integer();
  const bool accumulate = call.flag();

  call.check_devices();
  check_weights(weights, Step::expand);
  const int64_t width = width_of(weights, Step::expand);
  input.expect_dtype({weights.dtype(), Dtype::float32});
  input.expect_dims(2, 2, "[tokens, rank]");
  input.expect_matrix(input.size(0), rank_of(weights, Step::expand));
  check_expand_out(call, out, weights, input.size(0), offset, width);
  const LoraRows rows = check_rows(input, weights, seq_lens, indices);
  call.check_overlaps();

  if (rows.tokens == 0 || width == 0) return;
  const LoraSlice slice = slice_of(weights, Step::expand, input.matrix(), out.matrix(offset));
  call.run(ExpandArgs{{rows, {slice}, 1, weights.float_type(), input.float_type()}, accumulate});
}

// Returns the width of all the pairs together.
int64_t check_pairs(const Call& call, const Tensor& input, TensorList a, TensorList b) {
  if (a.count == 0) refuse(call.op, "a", {"hold at least one tensor"}, {"an empty list"});
  if (b.count != a.count) {
    refuse(call.op, "b", {"hold as many tensors as a (", a.count, ")"}, {b.count});
  }
  int64_t total_width = 0;
  for (int64_t i = 0; i < a.count; ++i) {
    check_weights(a[i], Step::shrink);
    check_shrink_input(input, a[i]);
    check_weights(b[i], Step::expand);
    b[i].expect_dtype_of(a[i]);
    const int64_t rank = rank_of(a[i], Step::shrink);
    if (rank_of(b[i], Step::expand) != rank) {
      b[i].refuse_shape({"have the rank of ", a[i].name(), " (", rank, ")"});
    }
    for (const Tensor* weights : {&a[i], &b[i]}) {
      if (weights->size(0) != a[0].size(0)) {
        weights->refuse_shape({"have as many adapters as a[0] (", a[0].size(0), ")"});
      }
    }
    total_width += std::min(width_of(b[i], Step::expand), INT64_MAX - total_width);
  }
  return total_width;
}

int64_t padded_rank(const Tensor& a) {
  return (rank_of(a, Step::shrink) + kRankAlignment - 1) / kRankAlignment * kRankAlignment;
}

void add_lora(Call& call) {
  Tensor& out = call.output("out");
  const Tensor& input = call.input("input");
  const TensorList a = call.inputs("a");
  const TensorList b = call.inputs("b");
  const Tensor& indices = call.input("indices");
  const Tensor& seq_lens = call.optional_input("seq_lens");
  const double scale = call.number();
  int64_t offset = call.integer();

  call.check_devices();
  const int64_t total_width = check_pairs(call, input, a, b);
  check_expand_out(call, out, b[0], input.size(0), offset, total_width);
  const LoraRows rows = check_rows(input, a[0], seq_lens, indices);
  call.expect_finite("scale", scale);
  call.check_overlaps();

  if (rows.tokens == 0 || total_width == 0) return;
  // One allocation holds every pair's low-rank tensor, one after another.
  int64_t total_rank = 0;
  for (int64_t i = 0; i < a.count; ++i) total_rank += padded_rank(a[i]);
  auto* scratch = static_cast<float*>(call.scratch(rows.tokens * total_rank * sizeof(float)));

  const LoraTensors no_slices{rows, {}, 0, input.float_type(), Float::f32};
  for (int64_t i = 0; i < a.count;) {
    AddLoraArgs args{{no_slices, static_cast<float>(scale)}, {no_slices, true}};
    int32_t count = 0;
    for (; i < a.count && count < kMaxSlices; ++i) {
      const int64_t width = width_of(b[i], Step::expand);
      if (width == 0) continue;
      const Matrix low_rank{scratch, padded_rank(a[i])};
      args.shrink.slices[count] = slice_of(a[i], Step::shrink, low_rank, input.matrix());
      args.expand.slices[count++] = slice_of(b[i], Step::expand, low_rank, out.matrix(offset));
      scratch += rows.tokens * low_rank.stride;
      offset += width;
    }
    args.shrink.slice_count = args.expand.slice_count = count;
    if (count > 0) call.run(args);
  }
}

const Implementation<shrink<false>> kBgmvShrink("bgmv_shrink");
const Implementation<shrink<true>> kSgmvShrink("sgmv_shrink");
const Implementation<expand<false>> kBgmvExpand("bgmv_expand");
const Implementation<expand<true>> kSgmvExpand("sgmv_expand");
const Implementation<add_lora> kAddLora("add_lora");

}  // namespace
}  // namespace llm_kernels::binding
