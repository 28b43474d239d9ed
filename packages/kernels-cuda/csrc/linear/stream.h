// Streams weights through a warp, for a few tokens.
//
// A warp takes a tile of 16 rows, 128 bytes of each at a time: a step. It copies steps into stages
// of its own with cp.async, so it meets no other warp on the way. Loads into registers would not
// run ahead as far, since a warp that waits for one of them waits for all.
//
// Each quad of lanes then multiplies two neighbouring rows, and each lane whole chunks of 16 bytes:
// the tensor cores do not care which columns make up a product, if the input is read to match.
#pragma once

#include "linear/decode.h"
#include "linear/kernels.h"
#include "portable/linear/formats.h"
#include "ptx/convert.h"
#include "ptx/load.h"
#include "ptx/mma.h"

namespace llm_kernels {

constexpr int kTileRows = 16;

// A lane takes a chunk from each of a step's two pieces.
constexpr int kStepBytes = 128, kPieces = 2;

template <class Format>
constexpr int kStepColumns = kStepBytes * 8 / Format::kBits;

// Eight columns of a token, in the type that the tensor cores multiply.
using InputVector = Pack<F16, 8>;

// Of those, for a chunk of codes.
template <class Format>
constexpr int kChunkVectors = 16 / Format::kBits;

// Where a token's 16 bytes number `i` lie in shared memory, so that the quads of two tokens read
// all banks when each lane reads kEach of them. They stay within their 128 bytes, since cp.async is
// several times slower if it has to scatter a line.
template <int kEach>
DEVICE int swizzled_input(unsigned token, unsigned i) {
  return i ^ (kEach == 4 ? token % 2 * 2 + i / 8 % 2 : token % 2 * (kEach == 1 ? 4 : 1));
}

// The input in global memory.
struct StreamSource {
  Matrix matrix;  // its rows start on 16 bytes
  int columns, tokens;
  InputScales scales;  // with a group stride of 0 unless the weight has blocks
  Float type;
  bool quantised;

  DEVICE const float* scale_of(int token, int step) const {
    return scales.data + token * scales.token_stride + step * scales.group_stride;
  }
};

// Eight fp8 codes.
DEVICE InputVector widened(uint32_t low, uint32_t high) {
  return {
      {widen_e4m3x2(low, 0), widen_e4m3x2(low, 1), widen_e4m3x2(high, 0), widen_e4m3x2(high, 1)}};
}

// Offsets into the weight have 32 bits.
inline bool suits_stream(const Weight& weight, Gate gate, Float type) {
  const int64_t groups = ((weight.columns - 1) >> weight.group_shift) + 1;
  const int64_t most_scales = max(weight.scale_group_stride, weight.zero_group_stride) * groups +
                              weight.scale_row_stride * weight.rows;
  return suits_tiles(weight, gate, type) && !weight.order && weight.rows >= kTileRows &&
         weight.columns % (weight.is_fp8() ? 16 : 8) == 0 && weight.columns < 1 << 24 &&
         weight.rows * weight.row_bytes + 2 * weight.columns <= UINT32_MAX && most_scales < 1 << 29;
}

// Where an int4 group holds a whole piece, its scale goes on the fp32 sums and not on each weight.
// Scales of another type take the general way, which rounds them.
constexpr bool has_long_groups(const Weight& weight, Float type) {
  return weight.group_shift >= 7 && weight.scales_type == type;
}

template <class Format, int kTokens, bool kLongGroups = false>
class WeightStream {
  using T = typename Format::Operand;
  using Codes = Pack<F16, 8>;
  static constexpr int N = kTokens / 8;
  static constexpr int kScaleBytes = Format::kFp8 ? 4 : Format::kInt4 ? 2 : 1;

  // Sets of scales in a step, each for both halves of the tile.
  static constexpr int kSets = Format::kBits > 4 ? 1 : kLongGroups ? kPieces : 8;
  static constexpr int kHalfBytes = Format::kFp8 ? 4 : 8 * kScaleBytes;

 public:
  // [n][i] is of token 8 * n + 2 * fragment_part() + i % 2, and row 2 * fragment_row() + i / 2.
  // They have yet to be multiplied by kFactor, and by an fp8 row's scale.
  using Sums = float[N][4];
  static constexpr float kFactor = kLongGroups ? Int4Steps<T>::kPerStep : 1;

  struct alignas(128) Stage {
    Codes codes[kTileRows][8];
    uint8_t scales[kSets * 2][kHalfBytes];
    uint8_t zeros[kSets * 2][4];
  };

  // What a lane copies of a step: a chunk of every fourth row, and perhaps a set's half.
  struct Copies {
    const void *codes[4], *scales, *zeros;
    bool present;
  };

  // A lane's share of a stage.
  struct Step {
    Codes codes[kPieces][2];
    uint32_t scales[kPieces], zeros[kPieces];
  };

  // A tile's second eight rows start `apart` from its first.
  WeightStream(const Weight& weight, int apart)
      : apart_(apart),
        row_bytes_(uint32_t(weight.row_bytes)),
        last_(int(ceil_div(weight.columns * Format::kBits, 128) - 1)),
        steps_(last_ / 8 + 1),
        run_shift_(Format::kInt4  ? weight.group_shift - 5
                   : Format::kFp8 ? 3
                                  : 0),
        scales_(static_cast<const char*>(weight.scales)),
        zeros_(reinterpret_cast<const char*>(weight.zeros)),
        scale_group_bytes_(uint32_t(weight.scale_group_stride * kScaleBytes)),
        other_bytes_(
            uint32_t(4 * (Format::kFp8 ? weight.scale_row_stride : weight.zero_group_stride))),
        blocks_(weight.format == WeightFormat::fp8_blocks),
        converts_(weight.scales_type != kFloatOf<T>) {
    for (int i = 0; i < 4; ++i) {
      codes_[i] =
          static_cast<const char*>(weight.codes) + (i % 2 * 4 + i / 2 * apart) * weight.row_bytes;
    }
  }

  constexpr int apart() const { return apart_; }
  constexpr int steps() const { return steps_; }
  constexpr bool has_blocks() const { return Format::kFp8 && blocks_; }

  // `row` is a multiple of 8. Past a row's end, codes are zero and scales repeat.
  DEVICE Copies copies(uint32_t row, int step) const {
    const uint32_t own = unsigned(lane()) / 8 * row_bytes_ + lane() % 8 * 16;
    const uint32_t code = step * kStepBytes + (row * row_bytes_ + own);
    const uint32_t group = min(step * 8 + lane() / 2 * (8 / kSets), last_) >> run_shift_;
    const uint32_t half = row + lane() % 2 * apart_;
    const uint32_t scale = Format::kFp8 ? half / kFp8Block * other_bytes_ : half * kScaleBytes;
    return {{codes_[0] + code, codes_[1] + code, codes_[2] + code, codes_[3] + code},
            scales_ + (group * scale_group_bytes_ + scale),
            zeros_ + (group * other_bytes_ + half / 2),
            step * 8 + lane() % 8 <= last_};
  }

  // Leaves the commit to the caller.
  DEVICE void start(Stage& to, const Copies& copies) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      cp_async_once(&to.codes[lane() / 8][lane() % 8 ^ swizzle(lane() / 8)], i * 4 * kStepBytes,
                    copies.codes[i], copies.present);
    }
    if constexpr (!Format::kPlain) {
      cp_async_once_if<kHalfBytes>(copies_scales(), &to.scales[0][0] + lane() * kHalfBytes,
                                   copies.scales);
    }
    if constexpr (Format::kInt4) {
      cp_async_once_if<4>(copies_scales() && has_zeros(), &to.zeros[0][0] + lane() * 4,
                          copies.zeros);
    }
  }

  // Brings the same into L2. Unlike a copy, this may precede the wait for the previous kernel.
  DEVICE void prefetch(const Copies& copies) const {
    const void *even = lane() & 2 ? copies.codes[2] : copies.codes[0],
               *odd = lane() & 2 ? copies.codes[3] : copies.codes[1];
    if (copies.present) prefetch_l2(lane() % 2 ? odd : even);
    if (copies_scales()) prefetch_l2(copies.scales);
    if (copies_scales() && has_zeros()) prefetch_l2(copies.zeros);
  }

  // Once each lane has waited for its copies. The stage is then free for another step.
  DEVICE Step take(const Stage& stage) const {
    const int quad = fragment_row();
    Step step;
    device::sync_warp();
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const int chunk = piece * 4 + fragment_part();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        step.codes[piece][i] = stage.codes[2 * quad + i][chunk ^ swizzle(2 * quad)];
      }
      if constexpr (Format::kBits == 4) {
        using Pair = std::conditional_t<Format::kInt4, uint32_t, uint16_t>;
        const int set = kLongGroups ? piece : chunk;
        step.scales[piece] = reinterpret_cast<const Pair*>(stage.scales)[set * 8 + quad];
        step.zeros[piece] = has_zeros() ? (&stage.zeros[0][0])[set * 8 + quad] : kDefaultZeros;
      }
    }
    if constexpr (Format::kFp8) {
      step.scales[0] =
          blocks_ ? reinterpret_cast<const uint32_t*>(stage.scales)[quad / 4] : device::bits_of(1);
    }
    device::sync_warp();
    return step;
  }

  // input.vector(n, piece, i) is vector i for this lane's chunk, of token 8 * n + fragment_row().
  // For fp8, input.scale(n, i) is that of the token of Sums' [n][i].
  template <class Input>
  DEVICE void multiply(Sums& sums, const Step& loaded, const Input& input) const {
    Sums unscaled[kPieces] = {};
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      // Multiplies by the piece's vector i. weights(row, w) is the pair for that vector's word w.
      const auto times_vector = [&](Sums& into, int i, auto weights) {
        const uint32_t low[] = {weights(0, 0), weights(1, 0), weights(0, 1), weights(1, 1)};
        const uint32_t high[] = {weights(0, 2), weights(1, 2), weights(0, 3), weights(1, 3)};
#pragma unroll
        for (int n = 0; n < N; ++n) {
          const InputVector vector = input.vector(n, piece, i);
          multiply_add<T>(into[n], low, vector.words[0], vector.words[1]);
          multiply_add<T>(into[n], high, vector.words[2], vector.words[3]);
        }
      };
      const auto& codes = loaded.codes[piece];
      if constexpr (Format::kPlain) {
        times_vector(sums, 0, [&](int row, int w) { return codes[row].words[w]; });
      } else if constexpr (Format::kFp8) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          times_vector(unscaled[0], i, [&](int row, int w) {
            return widen_e4m3x2(codes[row].words[2 * i + w / 2], w % 2);
          });
        }
      } else {
        const uint32_t scales = own_scales(loaded.scales[piece]), zeros = loaded.zeros[piece];
        const decltype(decoder_of(0, 0, 0)) decoders[] = {decoder_of(scales, zeros, 0),
                                                          decoder_of(scales, zeros, 1)};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          times_vector(kLongGroups ? unscaled[piece] : sums, i,
                       [&](int row, int w) { return decoders[row].pair(codes[row].words[w], i); });
        }
        if constexpr (kLongGroups) {
          add_scaled(sums, unscaled[piece],
                     [&](int, int i) { return Pack<T, 2>{{scales}}[i / 2]; });
        }
      }
    }
    if constexpr (Format::kFp8) {
      add_scaled(sums, unscaled[0], [&](int n, int i) {
        return device::float_of(loaded.scales[0]) * input.scale(n, i % 2);
      });
    }
  }

 private:
  // Neighbouring quads read opposite halves of the banks.
  static DEVICE int swizzle(int row) { return (row & 2) * 2; }

  DEVICE bool has_zeros() const { return Format::kInt4 && zeros_; }

  // A lane for each set and half.
  DEVICE bool copies_scales() const {
    return (Format::kBits == 4 || has_blocks()) && lane() < kSets * 2;
  }

  DEVICE uint32_t own_scales(uint32_t pair) const {
    if (!Format::kInt4 || kLongGroups || !converts_) return pair;
    using Other = std::conditional_t<std::is_same_v<T, F16>, Bf16, F16>;
    return Pack<T, 2>::of([&](int i) { return Pack<Other, 2>{{pair}}[i]; }).words[0];
  }

  static DEVICE auto decoder_of(uint32_t scales, uint32_t zeros, int row) {
    if constexpr (Format::kMxfp4) {
      return Mxfp4Decoder<T>(scales >> 8 * row & 255);
    } else if constexpr (kLongGroups) {
      return Int4Steps<T>(zeros >> 4 * row & 15);
    } else {
      return Int4Decoder<T>(scales >> 16 * row, zeros >> 4 * row & 15);
    }
  }

  template <class Scale>
  static DEVICE void add_scaled(Sums& sums, const Sums& unscaled, Scale scale) {
#pragma unroll
    for (int i = 0; i < N * 4; ++i) {
      float& sum = sums[i / 4][i % 4];
      sum = device::fma(unscaled[i / 4][i % 4], scale(i / 4, i % 4), sum);
    }
  }

  const char* codes_[4];  // rows 0, 4, 8 and 12 of the first tile
  uint32_t apart_, row_bytes_;
  int last_, steps_;  // the last chunk of a row, and its steps
  int run_shift_;     // from a chunk to its group
  const char* scales_;
  const char* zeros_;
  uint32_t scale_group_bytes_;
  uint32_t other_bytes_;  // the stride of int4's zero points, or of fp8's rows of blocks
  bool blocks_, converts_;
};

}  // namespace llm_kernels
