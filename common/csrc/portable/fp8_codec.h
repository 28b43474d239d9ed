// Reading floats and writing fp8 codes, for every kernel that quantises.
#pragma once

#include "launch/fp8.h"
#include "portable/pack.h"

namespace llm_kernels {

// One code by integer arithmetic. e4m3fnuz's exponent bias is one more than e4m3fn's, so its code
// for x is e4m3fn's code for 2x, except that it has no negative zero.
DEVICE uint32_t encode_fp8(float value, Fp8 format) {
  constexpr float kMax = max_of(Fp8::e4m3fn), kMinNormal = 0x1p-6f;
  constexpr float kSubnormalGrid = 0x1p14f;  // its last place is the step between subnormals
  const bool fnuz = format == Fp8::e4m3fnuz;
  const float clamped = device::fmax(device::fmin(fnuz ? 2 * value : value, kMax), -kMax);
  const float size = device::fabs(clamped);
  const uint32_t bits = device::bits_of(size);
  const uint32_t code =
      size < kMinNormal ? device::bits_of(size + kSubnormalGrid) - device::bits_of(kSubnormalGrid)
                        : ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
  return fnuz && code == 0 ? 0 : code | (device::bits_of(clamped) >> 24 & 0x80);
}

// The codes in the upper bytes of a word's halves, as two fp16 numbers: their values over 256, or
// over 128 for e4m3fnuz.
template <Fp8 kFormat>
DEVICE uint32_t in_f16_fields(uint32_t spread) {
  const uint32_t magnitudes = spread >> 1 & 0x3F803F80, signs = spread & 0x80008000;
  if constexpr (kFormat == Fp8::e4m3fn) {
    // Only NaN's code carries out of its seven bits when one is added, which fills the exponent.
    return signs | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
  } else {
    const uint32_t negative_zeros = signs >> 1 & ~(magnitudes + 0x3F803F80);
    return signs | magnitudes | (negative_zeros >> 7) * 0xFF;
  }
}

// Moves items of N elements from `input` to `out`. With kNative the device converts.
template <class T, int N, bool kNative>
struct Fp8Codec {
  static constexpr int kElements = N;
  using Element = T;
  using Item = Pack<T, N>;
  template <int kOther>
  using Of = Fp8Codec<T, kOther, kNative>;

  Matrix out, input;
  Fp8 format;

  // Where a thread's first item lies. It counts its others from there.
  struct Cursor {
    const T* from;
    uint8_t* to;
  };

  DEVICE Cursor at(int64_t row, int64_t item) const {
    return {row_of<T>(input, row) + item * N, row_of<uint8_t>(out, row) + item * N};
  }

  static DEVICE Item load(const Cursor& cursor, int64_t item, bool present) {
    return Item::load_or_zeros(cursor.from + item * N, present);
  }

  static DEVICE float amax(const Item& item, float so_far) {
#pragma unroll
    for (int i = 0; i < N; ++i) so_far = device::fmax(so_far, device::fabs(item[i]));
    return so_far;
  }

  template <class Scale>
  DEVICE void store(uint8_t* first, int64_t item, const Item& values, Scale scale) const {
    uint8_t* to = first + item * N;
    if constexpr (N == 1) {
      *to = uint8_t(encode_fp8(scale(values[0]), format));
    } else {
      struct alignas(N) Codes {
        uint32_t words[N / 4];
      } codes;
#pragma unroll
      for (int i = 0; i < N; i += 4) {
        codes.words[i / 4] = encode(scale(values[i]), scale(values[i + 1])) |
                             encode(scale(values[i + 2]), scale(values[i + 3])) << 16;
      }
      *reinterpret_cast<Codes*>(to) = codes;
    }
  }

  DEVICE uint32_t encode(float low, float high) const {
    if constexpr (kNative) {
      return device::round_to_fp8x2(low, high);
    } else {
      return encode_fp8(low, format) | encode_fp8(high, format) << 8;
    }
  }
};

// For rows of any alignment, where the order of elements is free.
template <class T>
struct ApartCodec : Fp8Codec<T, 1, false> {
  using Item = Pack<T, kWide<T>>;
  using Narrow = Fp8Codec<T, 1, false>;
  Apart<T, kWide<T>> apart;

  DEVICE Item load(const typename Narrow::Cursor& cursor, int64_t item, bool present) const {
    return apart.load(cursor.from + item, present);
  }

  static DEVICE float amax(const Item& item, float so_far) {
    return Narrow::template Of<kWide<T>>::amax(item, so_far);
  }

  template <class Scale>
  DEVICE void store(uint8_t* first, int64_t item, const Item& values, Scale scale) const {
#pragma unroll
    for (int i = 0; i < kWide<T>; ++i) {
      Narrow::store(first, item + apart.offset(i), values.template part<1>(i), scale);
    }
  }
};

struct Times {
  float factor;
  DEVICE float operator()(float value) const { return value * factor; }
};

// For a scale whose reciprocal is out of range.
struct LiftedTimes {
  float lift, factor;
  DEVICE float operator()(float value) const { return value == 0 ? value : value * lift * factor; }
};

// Calls store(a function that multiplies by 1 / scale).
template <class Store>
DEVICE void with_reciprocal(float scale, Store store) {
  const float size = device::fabs(scale);
  if (size > 0x1p-128f && size <= 0x1p126f) return store(Times{1 / scale});
  const float lift = size < 1 ? kScaleLift : 1 / kScaleLift;
  store(LiftedTimes{lift, 1 / (scale * lift)});
}

// The correctly rounded quotient in three instructions: the rounded reciprocal's guess, mended by
// its exact remainder. Values and the divisor must lie below kLimit, and the divisor well above the
// subnormals. The signs are arranged so that -0 stays -0.
struct Over {
  static constexpr float kLimit = 0x1p64f;
  float divisor, reciprocal;

  DEVICE float operator()(float value) const {
    const float guess = value * reciprocal;
    return device::fma(-device::fma(guess, divisor, -value), reciprocal, guess);
  }
};

// Adjacent rows make one long row, which needs no alignment of its own.
inline Fp8Tensors flattened(Fp8Tensors tensors) {
  const bool adjacent =
      tensors.input.stride == tensors.columns && tensors.out.stride == tensors.columns;
  if (adjacent || tensors.rows == 1) {
    tensors.columns *= tensors.rows;
    tensors.rows = 1;
    tensors.input.stride = tensors.out.stride = 0;
  }
  return tensors;
}

// Room for a fusion's unquantised result, where its layout needs the narrow codec.
inline Matrix scratch_input(const Fp8Tensors& tensors, Context& context) {
  return {context.scratch(tensors.rows * tensors.columns * size_of(tensors.type)), tensors.columns};
}

// Calls visit(codec) with the widest codec whose items divide `run` adjacent columns.
template <class Visit>
void with_codec(const Fp8Tensors& tensors, int64_t run, const Context& context, Visit&& visit) {
  const bool wide = wide_rows(tensors.type, tensors.input, run) &&
                    aligned(16 / size_of(tensors.type), 1, tensors.out.data, tensors.out.stride);
  const bool native = device::traits(context).converts(tensors.format);
  with_pack(tensors.type, wide, [&](auto element, auto count) {
    using T = decltype(element);
    constexpr int N = decltype(count)::value;
    if (native) {
      visit(Fp8Codec<T, N, (N > 1 && device::kMayConvertFp8)>{tensors.out, tensors.input,
                                                              tensors.format});
    } else {
      visit(Fp8Codec<T, N, false>{tensors.out, tensors.input, tensors.format});
    }
  });
}

}  // namespace llm_kernels
