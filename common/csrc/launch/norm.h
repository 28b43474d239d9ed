#pragma once

#include "launch/fp8.h"

namespace llm_kernels {

// out = x * rsqrt(mean(x^2) + eps) * weight, rounded once. With a residual, x is input + residual
// rounded to `type`, and replaces the residual. `out` may be `input` itself.
struct RmsNormArgs {
  Rows out, input;
  Rows residual;  // optional
  Outer outer;
  int64_t hidden;
  const void* weight;  // optional [hidden], adjacent, of `type`
  Float type;
  float eps;
};

// The norm, with its result rounded to its type and quantised per token instead of stored.
// `norm.out` and `quant.input` are null, and the rows have one outer dimension.
struct RmsNormFp8Args {
  RmsNormArgs norm;
  Fp8PerTokenArgs quant;
};

// The norm with weight_offset + weight, added in fp32, in place of the weight. That is not null
// here, and is of `weight_type`, which is `type` or f32.
struct OffsetNormArgs : RmsNormArgs {
  Float weight_type;
  float weight_offset;
};

struct OffsetNormFp8Args {
  OffsetNormArgs norm;
  Fp8PerTokenArgs quant;
};

void launch(const OffsetNormArgs& args, Context& context);
void launch(const OffsetNormFp8Args& args, Context& context);
void launch(const RmsNormArgs& args, Context& context);
void launch(const RmsNormFp8Args& args, Context& context);  // only where a backend fuses

}  // namespace llm_kernels
