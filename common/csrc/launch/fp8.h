#pragma once

#include "launch/types.h"

namespace llm_kernels {

enum class Fp8 : int32_t { e4m3fn, e4m3fnuz };

// e4m3fnuz reaches 240, but engines clamp it at 224, which has the bits of e4m3fn's 448.
constexpr float max_of(Fp8 format) { return format == Fp8::e4m3fn ? 448.0f : 224.0f; }

// The smallest scale that per-token quantisation gives a row.
constexpr float min_scale_of(Fp8 format) { return 1.0f / (max_of(format) * 512.0f); }

// A code is its scaled value clamped to +-max_of(format), NaN going to the top, then rounded to
// nearest even. An amax skips NaN.
struct Fp8Tensors {
  Matrix out, input;
  int64_t rows, columns;
  Float type;
  Fp8 format;
};

// Where 1 / scale is not a normal number, a value and its scale are first multiplied by this if the
// scale is below 1, and else divided by it. A zero then stays as it is, even under a scale of 0.
constexpr float kScaleLift = 0x1p64f;

// Multiplies by 1 / scale[row / block_rows][column / block_columns].
struct Fp8StaticArgs : Fp8Tensors {
  const float* scale;
  int64_t scale_row_stride, scale_column_stride;
  int64_t block_rows, block_columns;
};

// The same, where the last block of each side may be partial.
struct Fp8BlocksArgs : Fp8StaticArgs {};

// Writes scale = amax / max, and multiplies by 1 / scale as above.
struct Fp8PerTensorArgs : Fp8Tensors {
  float* scale;
};

// Writes scale[row] = max(min(amax, *scale_ub) / max, min_scale), and divides by it.
// `columns` may be 0 here: the scales are still written.
struct Fp8PerTokenArgs : Fp8Tensors {
  Strided<float> scale;
  const float* scale_ub;  // may be null
};

constexpr int kFp8Block = 128;  // the rows and columns of a weight that share a scale

// The eps of the ops that quantise in groups and take none.
constexpr float kGroupEps = 1e-10f;

// Each run of `group_size` columns gets scale = max(amax, eps) / max, rounded up to a power of two
// if asked, and is multiplied by 1 / scale. `group_size` divides `columns`; eps is at least 1e-30.
struct Fp8PerGroupArgs : Fp8Tensors {
  float* scales;  // [rows, columns / group_size]
  int64_t scale_row_stride, scale_column_stride;
  int64_t group_size;
  float eps;
  bool power_of_two;
};

void launch(const Fp8StaticArgs& args, Context& context);
void launch(const Fp8BlocksArgs& args, Context& context);
void launch(const Fp8PerTensorArgs& args, Context& context);
void launch(const Fp8PerTokenArgs& args, Context& context);
void launch(const Fp8PerGroupArgs& args, Context& context);

}  // namespace llm_kernels

#ifdef LLM_KERNELS_BINDING
namespace llm_kernels::binding {

inline Fp8 format_of(const Tensor& codes) {
  return codes.dtype() == float8_e4m3fn ? Fp8::e4m3fn : Fp8::e4m3fnuz;
}

inline Fp8Tensors fp8_tensors(const Tensor& out, const Tensor& input) {
  return {out.matrix(), input.matrix(),     out.size(0),
          out.size(1),  input.float_type(), format_of(out)};
}

template <class PerToken>
Fp8PerTokenArgs token_args(const PerToken& c) {
  const Tensor &scale = c.scale, &bound = c.scale_ub;
  return {fp8_tensors(c.out, c.input), scale.strided<float>(), bound.data<const float>()};
}

template <class PerGroup>
Fp8PerGroupArgs group_args(const PerGroup& c) {
  const Tensor& scales = c.scales;
  return {fp8_tensors(c.out, c.input),
          scales.data<float>(),
          scales.stride(0),
          scales.stride(1),
          c.group_size,
          float(c.eps),
          c.power_of_two};
}

inline void bind(Fp8QuantStaticCall& c) {
  Fp8StaticArgs args{
      fp8_tensors(c.out, c.input), c.scale.data<const float>(), 0, 0, c.tokens, c.hidden};
  if (c.scale.numel() > 1) {
    args.scale_row_stride = c.scale.stride(0);
    args.scale_column_stride = c.scale.stride(1);
    args.block_rows /= c.scale.size(0);
    args.block_columns /= c.scale.size(1);
  }
  c.run(args);
}

inline void bind(Fp8QuantBlocksCall& c) {
  c.run(Fp8BlocksArgs{{fp8_tensors(c.out, c.input), c.scale.data<const float>(), c.scale.stride(0),
                       c.scale.stride(1), c.block_rows, c.block_columns}});
}

inline void bind(Fp8QuantPerTensorCall& c) {
  if (c.out.empty()) return c.scale.fill(0);
  c.run(Fp8PerTensorArgs{fp8_tensors(c.out, c.input), c.scale.data<float>()});
}

inline void bind(Fp8QuantPerTokenCall& c) { c.run(token_args(c)); }
inline void bind(PerGroupFp8QuantCall& c) { c.run(group_args(c)); }

}  // namespace llm_kernels::binding
#endif
