// From 16 bytes of a weight's row to the pieces of a matrix tile.
#pragma once

#include "portable/early_launch.h"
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

// An expert's scales and zero points in one group of columns, for all rows or blocks of rows.
template <class Scale>
struct GroupScales {
  const Scale* scales;
  const uint32_t* zeros;  // only if the weight has them

  DEVICE GroupScales(const Weight& weight, unsigned expert, unsigned column) {
    const unsigned group = column >> weight.group_shift;
    scales = static_cast<const Scale*>(weight.scales) + expert * weight.scale_expert_stride +
             group * weight.scale_group_stride;
    zeros = weight.zeros + expert * weight.zero_expert_stride + group * weight.zero_group_stride;
  }
};

struct WeightRow {
  const char* codes;
  unsigned index;

  static DEVICE WeightRow of(const Weight& weight, int expert, int index) {
    const char* codes = static_cast<const char*>(weight.codes) + expert * weight.expert_bytes +
                        index * weight.row_bytes;
    hold(codes);  // or each turn would work it out again
    return {codes, unsigned(index)};
  }

  // The 16 bytes that start at `column`.
  template <class Format>
  DEVICE Pack<float, 4> load(unsigned column) const {
    return Pack<float, 4>::load(reinterpret_cast<const float*>(codes + column / 8 * Format::kBits));
  }
};

// Each kind of Codes loads kColumns columns of a row, with their scale if it applies to the values.
// After prepare(), which waits for the loads, piece(i) gives columns 8 * i and the next seven. They
// are finite numbers past the row's end, and zeros if nothing was loaded.
//
// input_pair(bytes, i) gives columns 2 * i and the next of the input that such a weight multiplies.
template <WeightFormat kWhich, class T>
struct CodesOf : Format<kWhich, T> {
  using Group = GroupScales<std::conditional_t<kWhich == WeightFormat::int4, F16, uint8_t>>;
  static constexpr bool kUnscaled = false;  // whether they are those of unscaled_int4.h

  DEVICE void prepare(const Weight&, const WeightRow&) {}

  template <class Bytes>
  static DEVICE uint32_t input_pair(const Bytes& bytes, int i) {
    return bytes.words[i];
  }
};

template <class T>
struct PlainCodes : CodesOf<WeightFormat::plain, T> {
  static constexpr int kColumns = 8;
  Pack<float, 4> codes;

  DEVICE void load(const Weight&, const GroupScales<uint8_t>&, const WeightRow& row,
                   unsigned column) {
    codes = row.load<PlainCodes>(column);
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

  DEVICE void load(const Weight& weight, const Group&, const WeightRow& row, unsigned column) {
    codes = row.load<Fp8Codes>(column);
    whole = column + 8 < unsigned(weight.columns);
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

// In an fp32's fraction, a byte's upper nibble adds its value to 16, and its lower nibble to 256.
// So two pieces share their shifts.
DEVICE float plus_base(uint32_t word, bool upper) {
  return device::float_of(
      device::and_or(word, upper ? 15 << 19 : 15 << 15, device::bits_of(upper ? 16.f : 256.f)));
}

// A row's scale and zero point in one group, as loaded.
struct Int4Scale {
  Pack<F16, 1> bits;
  uint32_t zeros;

  DEVICE void load(const Weight& weight, const GroupScales<F16>& group, unsigned row) {
    bits = Pack<F16, 1>::load(group.scales + row);
    zeros = weight.zeros ? group.zeros[row / 8] : kDefaultZeros;
  }

  template <class T>
  DEVICE float value(const Weight& weight) const {
    const float given =
        weight.scales_type == Float::f16 ? bits[0] : Pack<Bf16, 1>{{bits.words[0]}}[0];
    return Pack<T, 1>::round({given})[0];
  }

  // In the lowest nibble.
  DEVICE uint32_t zero(unsigned row) const { return zeros >> row % 8 * 4; }
};

// Every step but the last rounding is exact.
template <class T>
struct Int4Codes : CodesOf<WeightFormat::int4, T> {
  static constexpr int kColumns = kRun;
  Pack<float, 4> codes;
  Int4Scale given;
  float scale, offsets[2];

  DEVICE void load(const Weight& weight, const GroupScales<F16>& group, const WeightRow& row,
                   unsigned column) {
    codes = row.load<Int4Codes>(column);
    given.load(weight, group, row.index);
  }

  DEVICE void prepare(const Weight& weight, const WeightRow& row) {
    scale = given.value<T>(weight);
    offsets[0] = -plus_base(given.zero(row.index) << 15, false) * scale;
    offsets[1] = device::fma(256 - 16, scale, offsets[0]);
  }

  DEVICE Pack<T, 8> piece(int i) const {
    return Pack<T, 8>::of([&](int n) {
      const uint32_t word = codes.words[n / 2];
      const int shift = 15 - (i / 2 * 8 + n % 2 * 16);
      return device::fma(plus_base(shift > 0 ? word << shift : word >> -shift, i % 2), scale,
                         offsets[i % 2]);
    });
  }
};

template <class T>
struct Mxfp4Codes : CodesOf<WeightFormat::mxfp4, T> {
  static constexpr int kColumns = kRun;
  Pack<float, 4> codes;
  uint32_t exponent;

  DEVICE void load(const Weight&, const GroupScales<uint8_t>& group, const WeightRow& row,
                   unsigned column) {
    codes = row.load<Mxfp4Codes>(column);
    exponent = group.scales[row.index];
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
