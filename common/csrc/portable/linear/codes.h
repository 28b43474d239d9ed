// From 16 bytes of a weight's row to the pieces of a matrix tile.
#pragma once

#include "portable/linear/formats.h"
#include "portable/matrix_tile.h"

namespace llm_kernels {

// The values of the e2m1 codes in the low nibbles of a word's halves. In an fp16's fields, a code's
// bits stand for its value over 2^14.
DEVICE Pack<F16, 2> e2m1_values(uint32_t codes) {
  return {
      {device::multiply_f16x2((codes << 9 & 0x0E000E00) | (codes << 12 & 0x80008000), 0x74007400)}};
}

DEVICE float e8m0_value(uint32_t exponent) {
  return exponent == 255 ? NAN : device::float_of(max(exponent << 23, 1u << 22));
}

// Where one expert's weight starts.
struct ExpertWeight {
  const Weight& weight;
  int expert;

  // The 16 bytes of `row` that start at `column`, or zeros past the row's end.
  template <class Format>
  DEVICE Pack<float, 4> codes(int row, int column) const {
    const char* from = static_cast<const char*>(weight.codes) + expert * weight.expert_bytes +
                       row * weight.row_bytes + column / 8 * Format::kBits;
    return Pack<float, 4>::load_or_zeros(reinterpret_cast<const float*>(from),
                                         column < weight.columns);
  }

  // `row` counts blocks if the scales are those of blocks.
  template <class Scale>
  DEVICE const Scale* scale(int64_t row, int column) const {
    return static_cast<const Scale*>(weight.scales) + expert * weight.scale_expert_stride +
           (column >> weight.group_shift) * weight.scale_group_stride + row;
  }
};

// Each kind of Codes loads kColumns columns of a row, with their scale if it applies to the values.
// piece(i) gives columns 8 * i and the next seven, which are finite numbers past the row's end.
// input_pair(bytes, i) gives columns 2 * i and the next of the input that such a weight multiplies.
template <WeightFormat kWhich, class T>
struct CodesOf : Format<kWhich, T> {
  template <class Bytes>
  static DEVICE uint32_t input_pair(const Bytes& bytes, int i) {
    return bytes.words[i];
  }
};

template <class T>
struct PlainCodes : CodesOf<WeightFormat::plain, T> {
  static constexpr int kColumns = 8;
  Pack<float, 4> codes;

  DEVICE void load(const ExpertWeight& from, int row, int column) {
    codes = from.codes<PlainCodes>(row, column);
  }

  DEVICE Pack<T, 8> piece(int) const {
    return {{codes.words[0], codes.words[1], codes.words[2], codes.words[3]}};
  }
};

template <Fp8 kFormat>
struct Fp8Codes : CodesOf<WeightFormat::fp8, F16> {
  static constexpr int kColumns = 16;
  Pack<float, 4> codes;
  bool whole;  // a row may end halfway

  DEVICE void load(const ExpertWeight& from, int row, int column) {
    codes = from.codes<Fp8Codes>(row, column);
    whole = column + 8 < from.weight.columns;
  }

  template <class Bytes>
  static DEVICE uint32_t input_pair(const Bytes& bytes, int i) {
    return widen_fp8x2<kFormat>(bytes.words[i / 2], i % 2);
  }

  DEVICE Pack<F16, 8> piece(int i) const {
    const bool present = i == 0 || whole;
    const Pack<F16, 4> bytes{
        {present ? codes.words[2 * i] : 0, present ? codes.words[2 * i + 1] : 0}};
    return {
        {input_pair(bytes, 0), input_pair(bytes, 1), input_pair(bytes, 2), input_pair(bytes, 3)}};
  }
};

// 4-bit values are worked out in fp32, since few GPUs have arithmetic in bf16. By the order of a
// run, a piece is nibbles i and i + 4 of each word.

template <class T>
struct Int4Codes : CodesOf<WeightFormat::int4, T> {
  static constexpr int kColumns = kRun;
  Pack<float, 4> codes;
  Pack<F16, 1> scale_bits;
  uint32_t zeros, zero_shift;
  bool f16_scale;

  DEVICE void load(const ExpertWeight& from, int row, int column) {
    const Weight& weight = from.weight;
    const bool present = column < weight.columns;
    codes = from.codes<Int4Codes>(row, column);
    scale_bits = Pack<F16, 1>::load_or_zeros(from.scale<F16>(row, column), present);
    f16_scale = weight.scales_type == Float::f16;
    zeros = kDefaultZeros, zero_shift = row % 8 * 4;
    if (present && weight.zeros) {
      zeros = weight.zeros[from.expert * weight.zero_expert_stride +
                           (column >> weight.group_shift) * weight.zero_group_stride + row / 8];
    }
  }

  // In an fp32's fraction, a byte's upper nibble adds its value to 16, and its lower nibble to 256.
  // So two pieces share their shifts. Every step but the last rounding is exact.
  DEVICE Pack<T, 8> piece(int i) const {
    const float given = f16_scale ? scale_bits[0] : Pack<Bf16, 1>{{scale_bits.words[0]}}[0];
    const float scale = Pack<T, 1>::round({given})[0], base = i % 2 ? 16 : 256;
    const auto plus_base = [&](uint32_t word) {
      return device::float_of(
          device::and_or(word, i % 2 ? 15 << 19 : 15 << 15, device::bits_of(base)));
    };
    const float offset = -plus_base(zeros >> zero_shift << (i % 2 ? 19 : 15)) * scale;
    return Pack<T, 8>::of([&](int n) {
      const uint32_t word = codes.words[n / 2];
      const int shift = 15 - (i / 2 * 8 + n % 2 * 16);
      return device::fma(plus_base(shift > 0 ? word << shift : word >> -shift), scale, offset);
    });
  }
};

template <class T>
struct Mxfp4Codes : CodesOf<WeightFormat::mxfp4, T> {
  static constexpr int kColumns = kRun;
  Pack<float, 4> codes;
  uint32_t exponent;

  DEVICE void load(const ExpertWeight& from, int row, int column) {
    codes = from.codes<Mxfp4Codes>(row, column);
    exponent = column < from.weight.columns ? *from.scale<uint8_t>(row, column) : 0;
  }

  DEVICE Pack<T, 8> piece(int i) const {
    const float scale = e8m0_value(exponent);
    return Pack<T, 8>::of(
        [&](int n) { return e2m1_values(codes.words[n / 2] >> 4 * i)[n % 2] * scale; });
  }
};

// Calls visit(Codes{}) for a 16-bit `type`.
template <class Visit>
void with_codes(const Weight& weight, Float type, Visit&& visit) {
  with_format(weight, type, [&](auto format) {
    using Chosen = decltype(format);
    using T = typename Chosen::Operand;
    if constexpr (Chosen::kFp8) {
      weight.fp8 == Fp8::e4m3fn ? visit(Fp8Codes<Fp8::e4m3fn>{}) : visit(Fp8Codes<Fp8::e4m3fnuz>{});
    } else if constexpr (Chosen::kPlain) {
      visit(PlainCodes<T>{});
    } else {
      visit(std::conditional_t<Chosen::kInt4, Int4Codes<T>, Mxfp4Codes<T>>{});
    }
  });
}

}  // namespace llm_kernels
