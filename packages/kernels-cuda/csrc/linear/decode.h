// Turns a word of 4-bit codes into four pairs of 16-bit weights. Pair j of word w of a run is
// columns 8 * j + 2 * w and the next. A decoder serves one row within one group.
#pragma once

#include "launch/linear.h"
#include "ptx/arithmetic.h"

namespace llm_kernels {

DEVICE uint32_t both_halves(uint32_t low_half) { return __byte_perm(low_half, 0, 0x1010); }

// Gives (code - zero) / kPerStep exactly. A code goes into the last bits of a power of two, which
// is then taken off with the zero point. The upper nibble of a byte needs no shift in bf16 either:
// alone it is code * 2^-129, subnormal or not.
template <class T>
class Int4Steps {
  static constexpr bool kF16 = std::is_same_v<T, F16>;
  static constexpr uint32_t kLowBase = kF16 ? 0x64006400 : 0x42004200;  // 1024 or 32
  static constexpr uint32_t kHighBase = 0x54005400, kSigns = 0x80008000;

 public:
  static constexpr float kPerStep = kF16 ? 1 : 4;

  Int4Steps() = default;

  // `zero` is from 0 to 15.
  DEVICE explicit Int4Steps(uint32_t zero)
      : low_offset_(zero * 0x00010001 + (kLowBase | kSigns)),
        high_offset_(kF16 ? zero * 0x00100010 + (kHighBase | kSigns)
                          : add_pair<T>(low_offset_, kLowBase)) {}

  DEVICE uint32_t pair(uint32_t word, int j) const {
    word >>= j / 2 * 8;
    if (j % 2 == 0) return add_pair<T>(and_or(word, 0x000F000F, kLowBase), low_offset_);
    return kF16 ? add_pair<T>(and_or(word, 0x00F000F0, kHighBase), high_offset_)
                : fma_pair<T>(word & 0x00F000F0, 0x7F007F00, high_offset_);
  }

 private:
  uint32_t low_offset_, high_offset_;
};

// Only the product with the scale rounds.
template <class T>
class Int4Decoder {
 public:
  Int4Decoder() = default;

  // `scale` has the bits of a T in its low half.
  DEVICE Int4Decoder(uint32_t scale, uint32_t zero) : steps_(zero), scale_(both_halves(scale)) {
    constexpr uint32_t kFours = 0x40804080;
    if constexpr (Int4Steps<T>::kPerStep == 4) scale_ = multiply_pair<T>(scale_, kFours);
  }

  DEVICE uint32_t pair(uint32_t word, int j) const {
    return multiply_pair<T>(steps_.pair(word, j), scale_);
  }

 private:
  Int4Steps<T> steps_;
  uint32_t scale_;
};

// The bits of a 16-bit scale of the other type, rounded to T.
template <class T>
DEVICE uint32_t converted_scale(uint32_t bits) {
  using Other = std::conditional_t<std::is_same_v<T, F16>, Bf16, F16>;
  return Pack<T, 1>::round({Pack<Other, 1>{{uint16_t(bits)}}[0]}).words[0];
}

// A code's exponent and fraction go to the low end of T's exponent field, where they stand for its
// value over 2^126 or 2^14.
template <class T>
class Mxfp4Decoder {
  static constexpr bool kF16 = std::is_same_v<T, F16>;

 public:
  Mxfp4Decoder() = default;

  // `exponent` is the scale's byte. 255 stands for NaN, and 0 for a subnormal number.
  DEVICE explicit Mxfp4Decoder(uint32_t exponent) {
    const uint32_t bits = exponent == 255 ? 0x7FC0 : max(exponent << 7, 0x40u);
    scale_ = both_halves(kF16 ? converted_scale<T>(bits) : bits);
  }

  DEVICE uint32_t pair(uint32_t word, int j) const {
    uint32_t tiny;
    if constexpr (kF16) {
      word >>= 4 * j;
      tiny = and_or(word << 9, 0x0E000E00, word << 12 & 0x80008000);
    } else {
      // One product copies a code to bits 6 and 12 of its half.
      const uint32_t codes = word >> j / 2 * 8 & 0x000F000F << j % 2 * 4;
      tiny = codes * (0x1040 >> j % 2 * 4) & 0x81C081C0;
    }
    return multiply_pair<T>(multiply_pair<T>(tiny, kF16 ? 0x74007400 : 0x7E807E80), scale_);
  }

 private:
  uint32_t scale_;
};

}  // namespace llm_kernels
