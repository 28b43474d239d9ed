// The input of a streamed product: a few tokens in a block's shared memory, in 16 bits, in the order
// in which the lanes read them.
#pragma once

#include "linear/formats.h"
#include "portable/collective.h"
#include "portable/fp8_sinks.h"
#include "ptx/convert.h"
#include "ptx/load.h"

namespace llm_kernels {

// A step is 128 bytes of a weight's row, and a lane takes 16 bytes from each of its two pieces.
constexpr int kStepBytes = 128, kPieces = 2, kPieceBytes = kStepBytes / kPieces;

template <class Format>
constexpr int kStepColumns = kStepBytes * 8 / Format::kBits;

// The whole warps that stage one input: a block, unless its warps have several inputs.
struct InputTeam {
  int member, size;
};

// For fp8 weights the tokens are quantised here if need be, and their codes are kept as fp16.
// kTokens is the most that there may be: 8 or 16.
template <class Format, int kTokens>
class StreamInput {
 public:
  using Vector = Pack<F16, 8>;
  static constexpr int kLaneVectors = 16 / Format::kBits;  // for a lane's share of a piece
  static constexpr int kStepVectors = kStepColumns<Format> / 8;

  // What a block copies from. `row_of_token` below gives each token's row in `matrix` and `scales`.
  struct Source {
    Matrix matrix;  // its rows start on 16 bytes
    InputScales scales;
    int columns;  // a multiple of 8
    Float type;
    bool quantised;
  };

  static constexpr int bytes_for(int tokens, int steps) {
    return tokens * token_vectors(steps) * sizeof(Vector) +
           (Format::kFp8 ? (steps + kMaxWarps) * kTokens * sizeof(float) : 0);
  }

  // `memory` has bytes_for() on 16 bytes. `blocks` says whether an fp8 weight has them.
  DEVICE StreamInput(void* memory, int tokens, int steps, bool blocks,
                     InputTeam team = {device::thread(), device::threads()})
      : vectors_(static_cast<Vector*>(memory)), tokens_(tokens), steps_(steps), blocks_(blocks), team_(team) {}

  // All threads of the block call start(), commit its copies and wait for them, and then call
  // finish(), which ends in a barrier.
  template <class RowOfToken>
  DEVICE void start(const Source& source, RowOfToken row_of_token) const {
    const bool codes = Format::kFp8 && source.quantised;
#pragma unroll 1
    for (int token = 0; token < tokens_; ++token) {
      const int64_t row = row_of_token(token);
      each_vector([&](int i) {
        const bool present = i * 8 < source.columns;
        const int column = present ? i * 8 : 0;
        if (codes) {
          cp_async_first<8>(at(token, i), row_of<uint8_t>(source.matrix, row) + column, present * 8);
        } else {
          cp_async_in_line(at(token, i), row_of<F16>(source.matrix, row) + column, present);
        }
      });
      if (!Format::kFp8 || !source.scales.data) continue;
      const float* given = source.scales.data + row * source.scales.token_stride;
#pragma unroll 1
      for (int step = team_.member; step < (blocks_ ? steps_ : 1); step += team_.size) {
        cp_async_first<4>(scales(step) + token, given + step * source.scales.group_stride, 4);
      }
    }
  }

  DEVICE void finish(const Source& source) const {
    if constexpr (Format::kFp8) {
      if (source.quantised) {
        widen_codes();
      } else {
        Format::with_data(source.type, [&](auto element) { quantise<decltype(element)>(source); });
      }
    }
    device::barrier();
  }

  // Where a lane's vectors of a token start. Those of a step follow each other four apart.
  DEVICE const Vector* lane_vectors(int token) const {
    return vectors_ + min(token, tokens_ - 1) * token_vectors(steps_) + lane() % 4;
  }

  // Of each token's fp8 codes.
  DEVICE float* scales(int step) const { return table() + (blocks_ ? step : 0) * kTokens; }

 private:
  static constexpr int kMaxWarps = 32;

  // Neighbouring tokens lie in opposite halves of the banks.
  static constexpr int token_vectors(int steps) { return steps * kStepVectors + 4; }

  DEVICE float* table() const {
    return reinterpret_cast<float*>(vectors_ + tokens_ * token_vectors(steps_));
  }

  // Columns 8 * i and on. Within a piece, the four lanes' vectors are interleaved.
  DEVICE Vector* at(int token, unsigned i) const {
    const unsigned in_piece = i % (4 * kLaneVectors);
    return vectors_ + token * token_vectors(steps_) + (i - in_piece) +
           in_piece % kLaneVectors * 4 + in_piece / kLaneVectors;
  }

  // A thread keeps to the same vectors, so it needs no barrier between its passes.
  template <class Visit>
  DEVICE void each_vector(Visit visit) const {
#pragma unroll 1
    for (int i = team_.member; i < steps_ * kStepVectors; i += team_.size) visit(i);
  }

  DEVICE void widen_codes() const {
#pragma unroll 1
    for (int token = 0; token < tokens_; ++token) {
      each_vector([&](int i) {
        const Vector codes = *at(token, i);
        *at(token, i) = {{widen_e4m3x2(codes.words[0]), widen_e4m3x2(codes.words[0] >> 16),
                          widen_e4m3x2(codes.words[1]), widen_e4m3x2(codes.words[1] >> 16)}};
      });
    }
  }

  template <class T>
  using Codec = Fp8Codec<T, 8, false>;

  template <class T>
  DEVICE Pack<T, 8> values_at(int token, int i) const {
    return *reinterpret_cast<const Pack<T, 8>*>(at(token, i));
  }

  template <class T, class Scale>
  DEVICE void encode(int token, int i, const Pack<T, 8>& values, Scale scale) const {
    Vector codes;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      codes.words[j] = widen_e4m3x2(round_to_e4m3x2(scale(values[2 * j]), scale(values[2 * j + 1])));
    }
    *at(token, i) = codes;
  }

  template <class T, class Scale>
  DEVICE void encode_token(int token, Scale scale) const {
    each_vector([&](int i) { encode(token, i, values_at<T>(token, i), scale); });
  }

  template <class T>
  DEVICE void quantise(const Source& source) const {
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
      for (int i = team_.member; i - lane() < vectors; i += team_.size) {
        const auto values = i < vectors ? values_at<T>(token, i) : Pack<T, 8>{};
        const uint32_t amax = lanes_max<kStepVectors>(device::bits_of(Codec<T>::amax(values, 0)));
        const float scale = group_scale(device::float_of(amax), kInputEps, Fp8::e4m3fn, false);
        if (i >= vectors) continue;
        if (i % kStepVectors == 0) scales(i / kStepVectors)[token] = scale;
        encode(token, i, values, Times{1 / scale});
      }
    }
  }

  template <class T>
  DEVICE void quantise_tokens() const {
    auto* maxima = reinterpret_cast<uint32_t(*)[kMaxWarps]>(table() + steps_ * kTokens);
#pragma unroll 1
    for (int token = 0; token < tokens_; ++token) {
      float amax = 0;
      each_vector([&](int i) { amax = Codec<T>::amax(values_at<T>(token, i), amax); });
      const uint32_t bits = device::warp_max(device::bits_of(amax));
      if (lane() == 0) maxima[token][unsigned(team_.member) / device::kWarp] = bits;
    }
    device::barrier();
#pragma unroll 1
    for (int token = 0; token < tokens_; ++token) {
      const float amax =
          device::float_of(device::warp_max(lane() * device::kWarp < team_.size ? maxima[token][lane()] : 0));
      const float scale = device::fmax(amax / max_of(Fp8::e4m3fn), min_scale_of(Fp8::e4m3fn));
      if (team_.member == 0) scales(0)[token] = scale;
      if (amax < Over::kLimit) {
        encode_token<T>(token, Over{scale, 1 / scale});
      } else {
        encode_token<T>(token, [scale](float value) { return value / scale; });
      }
    }
  }

  Vector* vectors_;
  int tokens_, steps_;
  bool blocks_;
  InputTeam team_;
};

}  // namespace llm_kernels
