// Widens fp8 codes by way of fp16, whose bits can hold a code's, subnormal ones included.
#pragma once

#include "launch/fp8.h"
#include "simd/simd.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {

// Its loads give a code's value over `factor`, which a caller can fold into its scale.
class Fp8Decoder {
 public:
  explicit Fp8Decoder(Fp8 format)
      : factor(format == Fp8::e4m3fn ? 0x1p8f : 0x1p7f),
        nan_mask_(format == Fp8::e4m3fn ? 0x7f : 0xff),
        nan_code_(format == Fp8::e4m3fn ? 0x7f : 0x80) {}

  const float factor;

  template <class Count>
  F32 load_one(const uint8_t* from, Count count) const {
    const U16 codes = __builtin_convertvector(load_bits<U8>(from, count), U16);
    return from_f16(to_f16_bits(codes | codes >> 7 << 8));
  }

  void load_two(const uint8_t* from, F32* to) const {
    from_f16(to_f16_bits(load_signed_bytes(from)), to);
  }

 private:
  // Bit 8 of each code repeats its sign.
  template <class Vector>
  Vector to_f16_bits(Vector codes) const {
    return (codes << 7 & 0xbf80) | Vector((codes & nan_mask_) == nan_code_);
  }

  uint16_t nan_mask_, nan_code_;
};

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
