#pragma once

#include "launch/fp8.h"

namespace llm_kernels {

// Where mean(x^2) + eps is below kMinMeanSquare, the squares are summed again with x times
// kNormLift, and where it is infinite, with x over kNormLift. The row's factor may not fit fp32
// either, so x then takes a part of it first: kNormLift, or kNormDrop, which loses no bit that the
// result has.
constexpr float kMinMeanSquare = 0x1p-100f, kNormLift = 0x1p96f, kNormDrop = 0x1p-16f;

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

// Either norm, quantised in groups. `norm.out` and `quant.input` are null.
struct NormGroupFp8Args {
  OffsetNormArgs norm;
  Fp8PerGroupArgs quant;

  // Whether the norm is that of RmsNormArgs, which may have no weight.
  constexpr bool is_plain() const {
    return !norm.weight || (norm.weight_offset == 0 && norm.weight_type == norm.type);
  }
};

void launch(const NormGroupFp8Args& args, Context& context);
void launch(const OffsetNormArgs& args, Context& context);
void launch(const OffsetNormFp8Args& args, Context& context);
void launch(const RmsNormArgs& args, Context& context);
void launch(const RmsNormFp8Args& args, Context& context);

}  // namespace llm_kernels

#ifdef LLM_KERNELS_BINDING
namespace llm_kernels::binding {

template <class Norm>
RmsNormArgs norm_args(const Norm& c, const Tensor& out, const Tensor& residual) {
  const MergedRows merged{&c.input, &out, &residual};
  return {merged.rows_of(out),
          merged.rows_of(c.input),
          merged.rows_of(residual),
          merged.outer(),
          c.hidden,
          c.weight.data(),
          c.input.float_type(),
          float(c.eps)};
}

template <class Norm>
OffsetNormArgs offset_args(const Norm& c, const Tensor& out, const Tensor& residual) {
  return {norm_args(c, out, residual), c.weight.float_type(), float(c.weight_offset)};
}

template <class Args, class Fusion, class NormArgs>
void run_norm_fp8(Fusion& c, const NormArgs& norm) {
  Fp8PerTokenArgs quant = token_args(c);
  if (c.out.empty()) return c.scale.fill(min_scale_of(quant.format));
  quant.input = {};
  c.run(Args{norm, quant});
}

inline void bind(RmsNormCall& c) { c.run(norm_args(c, c.out, kNone)); }
inline void bind(FusedAddRmsNormCall& c) { c.run(norm_args(c, c.input, c.residual)); }
inline void bind(OffsetRmsNormCall& c) { c.run(offset_args(c, c.out, kNone)); }
inline void bind(OffsetAddRmsNormCall& c) { c.run(offset_args(c, c.input, c.residual)); }

inline void bind(FusedAddRmsNormFp8QuantCall& c) {
  run_norm_fp8<RmsNormFp8Args>(c, norm_args(c, kNone, c.residual));
}

inline void bind(OffsetNormFp8QuantCall& c) {
  run_norm_fp8<OffsetNormFp8Args>(c, offset_args(c, kNone, c.residual));
}

inline void bind(NormGroupFp8QuantCall& c) {
  const Float weight_type = (c.weight.data() ? c.weight : c.input).float_type();
  NormGroupFp8Args args{{norm_args(c, kNone, c.residual), weight_type, float(c.weight_offset)},
                        group_args(c)};
  args.quant.input = {}, args.quant.eps = kGroupEps;
  c.run(args);
}

}  // namespace llm_kernels::binding
#endif
