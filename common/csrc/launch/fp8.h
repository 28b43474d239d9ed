#pragma once

#include "launch/types.h"

namespace llm_kernels {

enum class Fp8 : int32_t { e4m3fn, e4m3fnuz };

// e4m3fnuz reaches 240, but engines clamp it at 224, which has the bits of e4m3fn's 448.
constexpr float max_of(Fp8 format) { return format == Fp8::e4m3fn ? 448.0f : 224.0f; }

// The least scale that per-token quantisation gives a row.
constexpr float min_scale_of(Fp8 format) { return 1.0f / (max_of(format) * 512.0f); }

// A code is its scaled value clamped to +-max_of(format), NaN going to the top, then rounded to
// nearest even. An amax skips NaN.
struct Fp8Tensors {
  Matrix out, input;
  int64_t rows, columns;
  Float type;
  Fp8 format;
};

// Multiplies by 1 / scale[row / block_rows][column / block_columns].
struct Fp8StaticArgs : Fp8Tensors {
  const float* scale;
  int64_t scale_row_stride, scale_column_stride;
  int64_t block_rows, block_columns;
};

// Writes scale = amax / max, and multiplies by 1 / scale, or by 0 if the scale is 0.
struct Fp8PerTensorArgs : Fp8Tensors {
  float* scale;
};

// Writes scale[row] = max(min(amax, *scale_ub) / max, min_scale), and divides by it.
// `columns` may be 0 here: the scales are still written.
struct Fp8PerTokenArgs : Fp8Tensors {
  Strided<float> scale;
  const float* scale_ub;  // may be null
};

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
void launch(const Fp8PerTensorArgs& args, Context& context);
void launch(const Fp8PerTokenArgs& args, Context& context);
void launch(const Fp8PerGroupArgs& args, Context& context);

}  // namespace llm_kernels
