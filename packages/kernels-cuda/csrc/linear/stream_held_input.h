// The input of a streamed product: one step of a few tokens in a warp's registers.
#pragma once

#include "linear/stream.h"

namespace llm_kernels {

// An fp8 weight needs codes.
template <class Format, int kTokens>
class HeldInput {
  static constexpr int kElementBytes = Format::kFp8 ? 1 : 2;
  static constexpr int kChunks = kStepColumns<Format> * kElementBytes / 16;  // of a token
  static constexpr int kEach = kChunks / 8;  // of a lane, for a piece

 public:
  // A step's way through shared memory.
  struct alignas(128) Buffer {
    InputVector chunks[kTokens * kChunks + (Format::kFp8 ? kTokens / 4 : 0)];

    DEVICE float* scales() { return reinterpret_cast<float*>(chunks + kTokens * kChunks); }
  };

  // Starts the copies, with zeros for absent tokens and columns.
  static DEVICE void start(Buffer& to, const StreamSource& source, int step) {
    constexpr int kTokensAtOnce = device::kWarp / kChunks;
    const int chunk = lane() % kChunks, first = lane() / kChunks;
    const int byte = (step * kChunks + chunk) * 16;
    const int64_t stride = source.matrix.stride * kElementBytes;
    const char* from = static_cast<const char*>(source.matrix.data) + first * stride + byte;
    const int present = byte < source.columns * kElementBytes ? source.tokens - first : 0;
#pragma unroll
    for (int i = 0; i < kTokens; i += kTokensAtOnce, from += kTokensAtOnce * stride) {
      cp_async_in_line(&to.chunks[(first + i) * kChunks + swizzled_input<kEach>(first + i, chunk)],
                       from, i < present);
    }
    if (Format::kFp8 && lane() < source.tokens) {
      cp_async_first<4>(to.scales() + lane(), source.scale_of(lane(), step), 4);
    }
  }

  // Once each lane has waited for its copies. The buffer is then free for another step.
  DEVICE explicit HeldInput(Buffer& from) {
    const int own = swizzled_input<kEach>(fragment_row(), fragment_part() * kEach);
    device::sync_warp();
#pragma unroll
    for (int j = 0; j < kTokens / 8 * kPieces * kEach; ++j) {
      const int n = j / kEach / kPieces, piece = j / kEach % kPieces, i = j % kEach;
      const int rest = piece * 4 * kEach + i;
      const InputVector chunk =
          from.chunks[(8 * n + fragment_row()) * kChunks + (own ^ rest % 8) + rest / 8 * 8];
      if constexpr (Format::kFp8) {
        vectors_[n][piece][0] = widened(chunk.words[0], chunk.words[1]);
        vectors_[n][piece][1] = widened(chunk.words[2], chunk.words[3]);
        scales_[j / 2][j % 2] = from.scales()[j / 2 * 8 + 2 * fragment_part() + j % 2];
      } else {
        vectors_[n][piece][i] = chunk;
      }
    }
    device::sync_warp();
  }

  DEVICE InputVector vector(int n, int piece, int i) const { return vectors_[n][piece][i]; }
  DEVICE float scale(int n, int i) const { return scales_[n][i]; }

 private:
  InputVector vectors_[kTokens / 8][kPieces][kChunkVectors<Format>];
  float scales_[kTokens / 8][2];
};

}  // namespace llm_kernels
