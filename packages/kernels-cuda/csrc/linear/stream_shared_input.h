// The input of a streamed product: all of up to 8 tokens in a block's shared memory.
#pragma once

#include "linear/stream.h"
#include "portable/collective.h"
#include "portable/fp8_sinks.h"

namespace llm_kernels {

// For fp8 weights the tokens are quantised here if need be, and their codes are kept as fp16.
template <class Format, int kWarps>
class SharedInput {
  static constexpr int kThreads = kWarps * device::kWarp;
  static constexpr int kStepVectors = kStepColumns<Format> / 8, kEach = kChunkVectors<Format>;

 public:
  static constexpr int kTokens = 8;

  static constexpr int64_t bytes_for(int64_t tokens, int64_t steps) {
    return tokens * steps * kStepVectors * sizeof(InputVector) +
           (Format::kFp8 ? (steps + kWarps) * kTokens * sizeof(float) : 0);
  }

  // `memory` starts on 128 bytes. `blocks` says whether an fp8 weight has them.
  DEVICE SharedInput(void* memory, int tokens, int steps, bool blocks)
      : vectors_(static_cast<InputVector*>(memory)),
        tokens_(tokens),
        steps_(steps),
        blocks_(blocks) {}

  // All threads of the block call start(), commit its copies and wait for them, and then call
  // finish(), which ends in a barrier.
  DEVICE void start(const StreamSource& source) const {
    if (Format::kFp8 && source.quantised) {
      copy<uint8_t>(source);
    } else {
      copy<F16>(source);
    }
    if (!Format::kFp8 || !source.scales.data) return;
    const int token = device::thread() % kTokens, steps = token >= tokens_ ? 0
                                                          : blocks_        ? steps_
                                                                           : 1;
#pragma unroll 1
    for (int step = device::thread() / kTokens; step < steps; step += kThreads / kTokens) {
      cp_async_first<4>(scales(step) + token, source.scale_of(token, step), 4);
    }
  }

  DEVICE void finish(const StreamSource& source) const {
    if constexpr (Format::kFp8) {
      if (source.quantised) {
        widen_codes();
      } else {
        Format::with_data(source.type, [&](auto element) { quantise<decltype(element)>(source); });
      }
    }
    device::barrier();
  }

  // What WeightStream::multiply() asks of one step.
  struct Step {
    const InputVector* vectors;
    int own;
    const float* scales;

    DEVICE InputVector vector(int, int piece, int i) const {
      const int rest = piece * 4 * kEach + i;
      return vectors[(own ^ rest % 8) + rest / 8 * 8];
    }
    DEVICE float scale(int, int i) const { return scales[2 * fragment_part() + i]; }
  };

  // Absent tokens repeat the last.
  DEVICE Step step(int step) const {
    const int token = min(fragment_row(), tokens_ - 1);
    return {vectors_ + (token * steps_ + step) * kStepVectors,
            swizzled_input<kEach>(token, fragment_part() * kEach), scales(step)};
  }

 private:
  DEVICE float* table() const {
    return reinterpret_cast<float*>(vectors_ + tokens_ * steps_ * kStepVectors);
  }

  // Of each token's fp8 codes.
  DEVICE float* scales(int step) const { return table() + (blocks_ ? step : 0) * kTokens; }

  // Columns 8 * i and on.
  DEVICE InputVector* at(int token, int i) const {
    return vectors_ + token * steps_ * kStepVectors + swizzled_input<kEach>(token, i);
  }

  // A thread keeps to the same vectors, so it needs no barrier between its passes.
  template <class Visit>
  DEVICE void each_vector(Visit visit) const {
#pragma unroll 1
    for (int i = device::thread(); i < steps_ * kStepVectors; i += kThreads) visit(i);
  }

  template <class Element>
  DEVICE void copy(const StreamSource& source) const {
    each_vector([&](int i) {
      const bool present = i * 8 < source.columns;
      const Element* from = row_of<Element>(source.matrix, 0) + (present ? i * 8 : 0);
#pragma unroll 1
      for (int token = 0; token < tokens_; ++token, from += source.matrix.stride) {
        cp_async_first<8 * sizeof(Element)>(at(token, i), from, present ? 8 * sizeof(Element) : 0);
      }
    });
  }

  DEVICE void widen_codes() const {
    each_vector([&](int i) {
#pragma unroll 1
      for (int token = 0; token < tokens_; ++token) {
        const uint2 codes = *reinterpret_cast<const uint2*>(at(token, i));
        *at(token, i) = widened(codes.x, codes.y);
      }
    });
  }

  template <class T>
  using Codec = Fp8Codec<T, 8, false>;

  template <class T>
  DEVICE Pack<T, 8> values_at(int token, int i) const {
    return *reinterpret_cast<const Pack<T, 8>*>(at(token, i));
  }

  template <class T, class Scale>
  DEVICE void encode(int token, int i, const Pack<T, 8>& values, Scale scale) const {
    InputVector codes;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      codes.words[j] =
          widen_e4m3x2(round_to_e4m3x2(scale(values[2 * j]), scale(values[2 * j + 1])));
    }
    *at(token, i) = codes;
  }

  template <class T, class Scale>
  DEVICE void encode_token(int token, Scale scale) const {
    each_vector([&](int i) { encode(token, i, values_at<T>(token, i), scale); });
  }

  template <class T>
  DEVICE void quantise(const StreamSource& source) const {
    if (source.scales.data) return quantise_static<T>();
    blocks_ ? quantise_blocks<T>() : quantise_tokens<T>();
  }

  template <class T>
  DEVICE void quantise_static() const {
    device::barrier();
#pragma unroll 1
    for (int token = 0; token < tokens_; ++token) {
      each_vector([&](int i) {
        with_reciprocal(scales(i / kStepVectors)[token],
                        [&](auto times) { encode(token, i, values_at<T>(token, i), times); });
      });
    }
  }

  // Half a warp holds a block's channels.
  template <class T>
  DEVICE void quantise_blocks() const {
    const int vectors = steps_ * kStepVectors;
#pragma unroll 1
    for (int token = 0; token < tokens_; ++token) {
#pragma unroll 1
      for (int i = device::thread(); i - lane() < vectors; i += kThreads) {
        const auto values = i < vectors ? values_at<T>(token, i) : Pack<T, 8>{};
        const uint32_t amax = lanes_max<kStepVectors>(device::bits_of(Codec<T>::amax(values, 0)));
        const float scale = group_scale(device::float_of(amax), kGroupEps, Fp8::e4m3fn, false);
        if (i >= vectors) continue;
        if (i % kStepVectors == 0) scales(i / kStepVectors)[token] = scale;
        encode(token, i, values, Times{1 / scale});
      }
    }
  }

  template <class T>
  DEVICE void quantise_tokens() const {
    auto* maxima = reinterpret_cast<uint32_t (*)[kWarps]>(table() + steps_ * kTokens);
#pragma unroll 1
    for (int token = 0; token < tokens_; ++token) {
      float amax = 0;
      each_vector([&](int i) { amax = Codec<T>::amax(values_at<T>(token, i), amax); });
      const uint32_t bits = device::warp_max(device::bits_of(amax));
      if (lane() == 0) maxima[token][warp()] = bits;
    }
    device::barrier();
#pragma unroll 1
    for (int token = 0; token < tokens_; ++token) {
      const float amax =
          device::float_of(device::warp_max(lane() < kWarps ? maxima[token][lane()] : 0));
      const float scale = device::fmax(amax / max_of(Fp8::e4m3fn), min_scale_of(Fp8::e4m3fn));
      if (device::thread() == 0) scales(0)[token] = scale;
      if (amax < Over::kLimit) {
        encode_token<T>(token, Over{scale, 1 / scale});
      } else {
        encode_token<T>(token, [scale](float value) { return value / scale; });
      }
    }
  }

  InputVector* vectors_;
  int tokens_, steps_;
  bool blocks_;
};

}  // namespace llm_kernels
