// The input of a streamed product: one step of up to 16 tokens in a warp's registers.
#pragma once

#include "linear/stream.h"

namespace llm_kernels {

// It comes through shared memory in parts as large as a step of weights. For 4-bit weights a part is
// a piece of eight tokens; otherwise there is one. An fp8 weight needs codes.
template <class Format>
class HeldInput {
  static constexpr int kEach = Format::kBits == 4 ? 4 : 1;  // chunks of a lane for a piece
  static constexpr int kPartTokens = Format::kBits == 4 ? 8 : 16, kChunks = 128 / kPartTokens;
  static constexpr int kElementBytes = Format::kFp8 ? 1 : 2;

 public:
  static constexpr int kTokens = 16, kParts = kEach;

  struct Part {
    InputVector chunks[kPartTokens][kChunks];
    float scales[kTokens];
  };

  // Starts the copies of a part, with zeros for absent tokens and columns.
  static DEVICE void copy(Part& to, const StreamSource& source, int step, int part) {
    constexpr int kTokensAtOnce = device::kWarp / kChunks;
    const int chunk = lane() % kChunks, row = lane() / kChunks;
    const int token = part % 2 * 8 + row;
    const int byte = step * kStepColumns<Format> * kElementBytes + (part / 2 * kChunks + chunk) * 16;
    const int64_t stride = source.matrix.stride * kElementBytes;
    const char* from = static_cast<const char*>(source.matrix.data) + token * stride + byte;
    const int present = byte < source.columns * kElementBytes ? source.tokens - token : 0;
#pragma unroll
    for (int i = 0; i < kPartTokens; i += kTokensAtOnce) {
      cp_async_in_line(&to.chunks[row + i][swizzled_input<kEach>(row, chunk)], from + i * stride,
                       i < present);
    }
    if (Format::kFp8 && lane() < source.tokens) {
      cp_async_first<4>(&to.scales[lane()], source.scale_of(lane(), step), 4);
    }
  }

  // Once all lanes have waited for their copies.
  DEVICE void take(const Part& from, int part) {
    const auto chunk = [&](int row, int piece, int i) {
      const int own = swizzled_input<kEach>(fragment_row(), fragment_part() * kEach);
      return from.chunks[row + fragment_row()][own ^ (piece * 4 + i)];
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int n = i % 2, piece = i / 2;
      if constexpr (Format::kBits == 4) {
        vectors_[part % 2][part / 2][i] = chunk(0, 0, i);
      } else if constexpr (Format::kPlain) {
        vectors_[n][piece][0] = chunk(8 * n, piece, 0);
      } else {
        const InputVector codes = chunk(8 * n, piece, 0);
        vectors_[n][piece][0] = widened(codes.words[0], codes.words[1]);
        vectors_[n][piece][1] = widened(codes.words[2], codes.words[3]);
        scales_[i / 2][i % 2] = from.scales[i / 2 * 8 + 2 * fragment_part() + i % 2];
      }
    }
  }

  DEVICE InputVector vector(int n, int piece, int i) const { return vectors_[n][piece][i]; }
  DEVICE float scale(int n, int i) const { return scales_[n][i]; }

 private:
  InputVector vectors_[2][kPieces][kChunkVectors<Format>];
  float scales_[2][2];
};

}  // namespace llm_kernels
