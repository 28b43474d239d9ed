#pragma once

#include "launch/fp8.h"

namespace llm_kernels {

enum class WeightFormat : int32_t { plain, fp8, fp8_blocks, int4, mxfp4 };

constexpr bool is_fp8(WeightFormat format) {
  return format == WeightFormat::fp8 || format == WeightFormat::fp8_blocks;
}

constexpr bool is_4_bit(WeightFormat format) {
  return format == WeightFormat::int4 || format == WeightFormat::mxfp4;
}

// 4-bit codes come in runs of 32 columns, which are four words. Nibble n of word w is column
// 8 * (n % 4) + 2 * w + n / 4, so a shift and a mask give two neighbours in a word's halves, and a
// word is one lane's share of two steps of a tensor core. A partial last run is padded.
constexpr int kRun = 32;

// A [rows, columns] matrix for each of `experts`. Both sizes are multiples of 8, unless it is
// plain.
//
//   format      codes            scales                                 value
//   plain       the data's type  none                                   code
//   fp8         of `fp8`         fp32, one for each row                 code * scale
//   fp8_blocks  of `fp8`         fp32, one for each block               code * scale
//   int4        runs, unsigned   `scales_type`, for each group and row  (code - zero) * scale
//   mxfp4       runs, e2m1       uint8, for each run and row            code * 2^(scale - 127)
struct Weight {
  WeightFormat format;
  int64_t experts, rows, columns;

  const void* codes;
  int64_t expert_bytes, row_bytes;  // strides

  // With blocks, a step of the row stride is a block. With 4-bit codes that stride is 1.
  const void* scales;
  int64_t scale_expert_stride, scale_row_stride, scale_group_stride;
  Float scales_type;
  int32_t group_shift;  // column c is in group c >> group_shift: 5 or more, and 31 for one group

  // Optional, for int4. Nibble n of word w is the zero point of row 8 * w + n. The default is 8.
  const uint32_t* zeros;
  int64_t zero_expert_stride, zero_group_stride;

  // Optional, for int4 in act-order: column c multiplies the input's channel order[c]. One that is
  // out of range multiplies 0.
  const int32_t* order;
  int64_t order_expert_stride;

  Fp8 fp8;

  constexpr bool is_fp8() const { return llm_kernels::is_fp8(format); }
  constexpr bool is_4_bit() const { return llm_kernels::is_4_bit(format); }
};

// With a gate, the weight's first half gives g and its second half u, each rounded to the data's
// type, and the result is half as wide. The first three give the bits of GatedArgs. gpt-oss's form
// is c * sigmoid(kOaiAlpha * c) * (clamp(u, +-kOaiLimit) + 1) for c = min(g, kOaiLimit), in fp32.
enum class Gate : int32_t { silu, gelu, gelu_tanh, swigluoai, none };

constexpr float kOaiAlpha = 1.702f, kOaiLimit = 7.0f;

// The scale of a token's fp8 codes, for each kFp8Block channels if the weight has blocks.
struct InputScales {
  const float* data;
  int64_t token_stride, group_stride;  // either may be 0
};

// out = gate(input * weight^T + bias), with fp32 sums.
//
// An fp8 weight multiplies fp8 codes. Unless the input is such codes, it is quantised to the bytes
// of Fp8StaticArgs if it has scales, else to those of Fp8PerGroupArgs for blocks, else to those of
// Fp8PerTokenArgs. An int4 weight's scales count as rounded to `type`, and so may its values.
struct LinearArgs {
  Matrix out;    // [tokens, rows], or half as wide with a gate
  Matrix input;  // [tokens, columns], of `type` unless `quantised`
  bool quantised;
  InputScales input_scales;  // optional unless `quantised`
  Weight weight;             // of one expert; it may have no columns
  const void* bias;          // optional [rows] of `type`, adjacent
  Gate gate;
  int64_t tokens;
  Float type;
};

void launch(const LinearArgs& args, Context& context);

// The vendor's own library, through torch, for a plain weight and no gate. The binding defines it.
void torch_linear(const LinearArgs& args, Context& context);

}  // namespace llm_kernels

#ifdef LLM_KERNELS_BINDING
#include "binding/torch_linear.h"

void llm_kernels::torch_linear(const LinearArgs& args, Context& context) {
  const Weight& weight = args.weight;
  const Matrix codes{const_cast<void*>(weight.codes), weight.row_bytes / size_of(args.type)};
  binding::call_aten_linear(static_cast<binding::Call&>(context), args.type, args.out, args.input,
                            codes, args.bias, args.tokens, weight.rows, weight.columns);
}

namespace llm_kernels::binding {

// The tensors of a weight all have a leading dimension of experts, or none has.
inline Weight plain_weight(const Tensor& codes, int64_t columns) {
  const bool stacked = codes.dim() == 3;
  Weight weight{};
  weight.experts = stacked ? codes.size(0) : 1;
  weight.rows = codes.size(-2);
  weight.columns = columns;
  weight.codes = codes.data();
  weight.expert_bytes = stacked ? used_stride(codes, 0) * codes.item_size() : 0;
  weight.row_bytes = used_stride(codes, -2) * codes.item_size();
  weight.group_shift = 31;
  return weight;
}

inline Weight scaled_weight(WeightFormat format, const Tensor& codes, const Tensor& scales,
                            int64_t columns) {
  Weight weight = plain_weight(codes, columns);
  weight.format = format;
  weight.scales = scales.data();
  weight.scale_expert_stride = codes.dim() == 3 ? used_stride(scales, 0) : 0;
  weight.scales_type = scales.float_type();
  return weight;
}

inline Weight fp8_weight(const Tensor& codes, const Tensor& scales) {
  const bool blocks = scales.dim() == codes.dim();
  Weight weight = scaled_weight(blocks ? WeightFormat::fp8_blocks : WeightFormat::fp8, codes,
                                scales, codes.size(-1));
  weight.scale_row_stride = used_stride(scales, blocks ? -2 : -1);
  weight.scale_group_stride = blocks ? used_stride(scales, -1) : 0;
  if (blocks) weight.group_shift = __builtin_ctz(kFp8Block);
  weight.fp8 = format_of(codes);
  return weight;
}

inline Weight mxfp4_weight(const Tensor& codes, const Tensor& scales, int64_t columns) {
  Weight weight = scaled_weight(WeightFormat::mxfp4, codes, scales, columns);
  weight.scale_row_stride = 1;
  weight.scale_group_stride = used_stride(scales, -2);
  weight.group_shift = __builtin_ctz(kRun);
  return weight;
}

inline Weight int4_weight(const Tensor& codes, const Tensor& scales, const Tensor& zeros,
                          const Tensor& order, int64_t group_shift, int64_t columns) {
  const bool stacked = codes.dim() == 3;
  Weight weight = mxfp4_weight(codes, scales, columns);
  weight.format = WeightFormat::int4;
  weight.group_shift = int32_t(group_shift);
  if (zeros) {
    weight.zeros = zeros.data<const uint32_t>();
    weight.zero_expert_stride = stacked ? used_stride(zeros, 0) : 0;
    weight.zero_group_stride = used_stride(zeros, -2);
  }
  if (order) {
    weight.order = order.data<const int32_t>();
    weight.order_expert_stride = stacked ? used_stride(order, 0) : 0;
  }
  return weight;
}

// A single row has no stride that counts, so it gets one that suits every kernel.
inline Matrix rows_of(const Tensor& tensor) {
  constexpr int64_t kStep = 16;
  const bool single = tensor.size(0) == 1 || tensor.empty();
  return {tensor.data(), single ? (tensor.size(1) + kStep - 1) / kStep * kStep : tensor.stride(0)};
}

template <class Linear>
LinearArgs linear_args(const Linear& c, const Weight& weight) {
  const Tensor &out = c.out, &input = c.input, &bias = c.bias;
  return {rows_of(out),       rows_of(input), input.item_size() == 1,
          InputScales{},      weight,         bias.data(),
          Gate(c.activation), c.tokens,       out.float_type()};
}

inline void bind(LinearCall& c) { c.run(linear_args(c, plain_weight(c.weight, c.columns))); }

inline void bind(Fp8LinearCall& c) {
  LinearArgs args = linear_args(c, fp8_weight(c.weight, c.scales));
  const Tensor& scale = c.input_scale;
  args.input_scales.data = scale.data<const float>();
  if (scale.numel() > 1) {
    args.input_scales.token_stride = used_stride(scale, 0);
    args.input_scales.group_stride = scale.dim() == 2 ? used_stride(scale, 1) : 0;
  }
  c.run(args);
}

inline void bind(Int4LinearCall& c) {
  c.run(
      linear_args(c, int4_weight(c.weight, c.scales, c.zeros, c.order, c.group_shift, c.columns)));
}

inline void bind(Mxfp4LinearCall& c) {
  c.run(linear_args(c, mxfp4_weight(c.weight, c.scales, c.columns)));
}

}  // namespace llm_kernels::binding
#endif
