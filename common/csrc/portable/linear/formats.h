// The weight formats as types, for the kernels that multiply in 16 bits.
#pragma once

#include "launch/linear.h"
#include "portable/pack.h"

namespace llm_kernels {

// `Operand` is what the matrix unit multiplies. fp8 codes are widened to fp16 whatever the data's
// type, and their two kinds of scales share a kernel.
template <WeightFormat kWhich, class T>
struct Format {
  using Operand = T;
  static constexpr bool kPlain = kWhich == WeightFormat::plain, kFp8 = kWhich == WeightFormat::fp8;
  static constexpr bool kInt4 = kWhich == WeightFormat::int4;
  static constexpr bool kMxfp4 = kWhich == WeightFormat::mxfp4;
  static constexpr int kBits = kPlain ? 16 : kFp8 ? 8 : 4;  // of a code

  // Calls visit(Type{}) for the data's type.
  template <class Visit>
  static DEVICE void with_data(Float type, Visit visit) {
    if constexpr (kFp8) {
      type == Float::f16 ? visit(F16{}) : visit(Bf16{});
    } else {
      visit(T{});
    }
  }
};

template <class Visit>
void with_format(const Weight& weight, Float type, Visit&& visit) {
  if (weight.is_fp8()) return visit(Format<WeightFormat::fp8, F16>{});
  with_half_type(type, [&](auto element) {
    using T = decltype(element);
    if (weight.format == WeightFormat::plain) return visit(Format<WeightFormat::plain, T>{});
    if (weight.format == WeightFormat::int4) return visit(Format<WeightFormat::int4, T>{});
    visit(Format<WeightFormat::mxfp4, T>{});
  });
}

template <class T>
constexpr Float kFloatOf = std::is_same_v<T, F16> ? Float::f16 : Float::bf16;

// Eight zero points of a weight that has none of its own.
constexpr uint32_t kDefaultZeros = 0x88888888;

// The columns of a product's result.
constexpr int64_t width_of(const Weight& weight, Gate gate) {
  return gate == Gate::none ? weight.rows : weight.rows / 2;
}

}  // namespace llm_kernels
