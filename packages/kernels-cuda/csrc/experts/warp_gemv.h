// A warp multiplies 16 rows of a weight by one token, 256 bytes of each row at a time: a span.
//
// A span goes straight into registers. A quad of lanes has two neighbouring rows, and a lane has a
// chunk of 16 bytes from each of the span's four pieces. One token leaves seven columns of the
// tensor cores' right operand free, so each column holds another eighth of the token's channels:
// column 2 * p + h has half h of the chunks of piece p. A lane thus loads its own few channels
// once, with no shared memory, and lane p of a quad ends up with the sums of piece p and applies
// its scale.
#pragma once

#include "linear/decode.h"
#include "portable/collective.h"
#include "portable/fp8_sinks.h"
#include "portable/linear/formats.h"
#include "ptx/convert.h"
#include "ptx/load.h"
#include "ptx/mma.h"

namespace llm_kernels {

// A Weight with the strides of one expert in 32 bits. All count bytes.
struct GemvWeight {
  static constexpr int kSpanChunks = 16;

  const char *codes, *scales, *zeros;
  int64_t expert_codes, expert_scales, expert_zeros;
  uint32_t row_codes, row_scales, group_scales, group_zeros;
  int columns, last_chunk;
  int group_shift;         // from a chunk to its group
  bool per_row, converts;  // whether fp8 has no blocks, and int4's scales another type

  GemvWeight(const Weight& weight, Float type)
      : codes(static_cast<const char*>(weight.codes)),
        scales(static_cast<const char*>(weight.scales)),
        zeros(reinterpret_cast<const char*>(weight.zeros)),
        expert_codes(weight.expert_bytes),
        expert_zeros(weight.zero_expert_stride * 4),
        row_codes(uint32_t(weight.row_bytes)),
        group_zeros(uint32_t(weight.zero_group_stride * 4)),
        columns(int(weight.columns)),
        per_row(weight.format == WeightFormat::fp8),
        converts(weight.scales_type != type) {
    const bool int4 = weight.format == WeightFormat::int4;
    const int scale_bytes = weight.is_fp8() ? 4 : int4 ? 2 : 1;
    expert_scales = weight.scale_expert_stride * scale_bytes;
    row_scales = uint32_t(weight.scale_row_stride * scale_bytes);
    group_scales = per_row ? 0 : uint32_t(weight.scale_group_stride * scale_bytes);
    last_chunk = (columns - 1) / (weight.is_4_bit() ? kRun : weight.is_fp8() ? 16 : 8);
    group_shift = weight.is_fp8() ? 3 : int4 ? weight.group_shift - 5 : 0;
  }

  constexpr int spans() const { return last_chunk / kSpanChunks + 1; }

  // Whether an int4 group holds whole pieces, so that its scale can go on their sums.
  bool has_long_groups() const { return group_shift >= 2 && !converts; }
};

template <class Format, bool kLongGroups>
class WarpGemv {
  using T = typename Format::Operand;
  static constexpr int kPieces = 4, kSpanChunks = GemvWeight::kSpanChunks;
  static constexpr int kChannels = 64 / Format::kBits;  // that a lane has of a span
  static constexpr bool kScalesWeights = Format::kBits == 4 && !kLongGroups;

 public:
  using Channels = Pack<T, kChannels>;

  struct Span {
    Pack<F16, 8> codes[kPieces][2];
    // Of both rows: for each of the lane's chunks if kScalesWeights, else for its piece. An fp8
    // weight has a float for each row instead.
    uint32_t scales[kScalesWeights ? kPieces : 2], zeros[kScalesWeights ? kPieces : 1];
  };

  // The lane's quad takes `row`, which is even, and the next. The token starts on 16 bytes. All of
  // this is worked out while the expert's number is on its way.
  DEVICE WarpGemv(const GemvWeight& weight, uint32_t row, const void* token)
      : weight_(weight),
        codes_(weight.codes + (uint64_t{row} * weight.row_codes + fragment_part() * 16)),
        token_(static_cast<const T*>(token) + first_channel()),
        row_(row) {
    hold(codes_);
  }

  DEVICE void choose(uint32_t expert) {
    codes_ += expert * weight_.expert_codes;
    scales_ = weight_.scales + expert * weight_.expert_scales;
    zeros_ = weight_.zeros + expert * weight_.expert_zeros;
    hold(codes_);
  }

  DEVICE void load(Span& to, int span) const {
    const char* first = codes_ + uint32_t(span) * kSpanChunks * 16;
    const char* rows[] = {first, first + weight_.row_codes};
    hold(rows[0], rows[1]);
    const int room = weight_.last_chunk - span * kSpanChunks - fragment_part();
#pragma unroll
    for (int i = 0; i < 2 * kPieces; ++i) {
      const int piece = i / 4 * 2 + i % 2, row = i / 2 % 2;  // a line's two halves in turn
      const auto* from = reinterpret_cast<const F16*>(rows[row] + piece * 64);
      to.codes[piece][row] = {};
      if (piece * 4 <= room) to.codes[piece][row] = load_once(from);
    }
    if constexpr (Format::kFp8) {
      const char* scale =
          scales_ + (group_of(span, fragment_part(), 0) * weight_.group_scales +
                     (weight_.per_row ? row_ : uint32_t(row_) / kFp8Block) * weight_.row_scales);
      to.scales[0] = read<uint32_t>(scale);
      to.scales[1] = read<uint32_t>(scale + (weight_.per_row ? weight_.row_scales : 0));
    } else if constexpr (Format::kBits == 4) {
#pragma unroll
      for (int i = 0; i < (kScalesWeights ? kPieces : 1); ++i) {
        const uint32_t group = kScalesWeights ? group_of(span, i, fragment_part())
                                              : group_of(span, fragment_part(), 0);
        using Pair = std::conditional_t<Format::kInt4, uint32_t, uint16_t>;
        to.scales[i] = read<Pair>(
            scales_ + (group * weight_.group_scales + row_ * uint32_t(sizeof(Pair) / 2)));
        to.zeros[i] = uint8_t(kDefaultZeros);
        if (has_zeros())
          to.zeros[i] = read<uint8_t>(zeros_ + (group * weight_.group_zeros + (row_ >> 1)));
      }
    }
  }

  // The lane's channels, and zeros past the token's end. With fp8 weights they have the data's
  // type, which need not be T.
  DEVICE Channels channels(int span) const {
    const int first = span * kChannels * device::kWarp;
    const T* from = token_ + uint32_t(first);
    constexpr int N = min(kChannels, 8);
    Channels all;
#pragma unroll
    for (int i = 0; i < kChannels; i += N) {
      const auto some =
          Pack<T, N>::load_or_zeros(from + i, first_channel() < weight_.columns - first - i);
#pragma unroll
      for (int w = 0; w < N / 2; ++w) all.words[i / 2 + w] = some.words[w];
    }
    return all;
  }

  // Of the lane's channels, for fp8 weights.
  static DEVICE float amax(const Channels& channels, Float type) {
    float values[kChannels];
    return unpack(channels, type, values);
  }

  // Turns the channels into fp8 codes, held as fp16, and returns the scale of the lane's piece.
  // `token_amax` matters only if the weight has no blocks.
  DEVICE float quantise(Channels& channels, Float type, float token_amax) const {
    float values[kChannels];
    const float own_amax = unpack(channels, type, values);
    const auto encode = [&](auto scaled) {
#pragma unroll
      for (int w = 0; w < kChannels / 2; ++w) {
        channels.words[w] =
            widen_e4m3x2(round_to_e4m3x2(scaled(values[2 * w]), scaled(values[2 * w + 1])));
      }
    };
    if (weight_.per_row) {
      const float scale = device::fmax(token_amax / max_of(Fp8::e4m3fn), min_scale_of(Fp8::e4m3fn));
      // A power of two brings the quotient's terms within what Over takes.
      const float shrink = token_amax < Over::kLimit ? 1 : 1 / Over::kLimit;
      const Over over{scale * shrink, 1 / (scale * shrink)};
      encode([&](float value) { return over(value * shrink); });
      return scale;
    }
    // Half a warp holds a block's channels, which are two pieces.
    const float block_amax = device::float_of(lanes_max<16>(device::bits_of(own_amax)));
    const float scale = group_scale(block_amax, kGroupEps, Fp8::e4m3fn, false);
    encode(Times{1 / scale});
    return device::float_of(device::shuffle(device::bits_of(scale), fragment_part() * 8));
  }

  // Adds the lane's piece to its sums of the two rows. Only fp8 has a `token_scale`.
  DEVICE void multiply(float (&sums)[2], const Span& loaded, int span, const Channels& x,
                       float token_scale) const {
    float own[2] = {};
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (piece == 2 && span * kSpanChunks + 8 > weight_.last_chunk) break;
      const auto pair = pairs_of(loaded, piece);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float all[4] = {};
#pragma unroll
        for (int w = 0; w < kChannels / 2; w += 2) {
          const int i = half * kChannels / 2 + w;
          multiply_add<T>(all, {pair(0, i), pair(1, i), pair(0, i + 1), pair(1, i + 1)}, x.words[w],
                          x.words[w + 1]);
        }
        if (fragment_part() == piece) own[0] += all[half], own[1] += all[2 + half];
      }
    }

    float scales[2] = {1, 1};
    if constexpr (Format::kFp8) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        scales[row] = device::float_of(loaded.scales[row]) * token_scale;
      }
    } else if constexpr (kLongGroups) {
      // The codes were taken from 8. Any other zero point costs a multiple of the channels' sum.
      const float x_sum = has_zeros() ? piece_sum(x) : 0;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        own[row] *= Int4Steps<T>::kPerStep;
        if (has_zeros()) own[row] += float(8 - int(loaded.zeros[0] >> 4 * row & 15)) * x_sum;
        scales[row] = Pack<T, 2>{{loaded.scales[0]}}[row];
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) sums[row] = device::fma(own[row], scales[row], sums[row]);
  }

  // The sum of the quad's row lane() % 2.
  static DEVICE float total(const float (&sums)[2]) {
    const float half = fold_lanes(sums[0], sums[1], 1);
    return half + shuffle_xor(half, 2);
  }

 private:
  template <class Word>
  static DEVICE uint32_t read(const char* from) {
    return *reinterpret_cast<const Word*>(from);
  }

  static DEVICE int first_channel() {
    return (fragment_row() / 2 * 8 + fragment_part() * 2 + fragment_row() % 2) * kChannels;
  }

  DEVICE bool has_zeros() const { return Format::kInt4 && weight_.zeros; }

  // Past a row's end, the last group repeats.
  DEVICE uint32_t group_of(int span, int piece, int part) const {
    return min(span * kSpanChunks + piece * 4 + part, weight_.last_chunk) >> weight_.group_shift;
  }

  // Returns the amax.
  static DEVICE float unpack(const Channels& channels, Float type, float (&values)[kChannels]) {
    Format::with_data(type, [&](auto element) {
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        values[i] = Pack<decltype(element), 2>{{channels.words[i / 2]}}[i % 2];
      }
    });
    float amax = 0;
#pragma unroll
    for (const float value : values) amax = device::fmax(amax, device::fabs(value));
    return amax;
  }

  static DEVICE float piece_sum(const Channels& x) {
    constexpr uint32_t kOnes = std::is_same_v<T, F16> ? 0x3C003C00 : 0x3F803F80;
    float all[4] = {};
#pragma unroll
    for (int w = 0; w < kChannels / 2; w += 2) {
      multiply_add<T>(all, {kOnes, kOnes, kOnes, kOnes}, x.words[w], x.words[w + 1]);
    }
    return all[0] + all[1];
  }

  DEVICE auto decoder_of(const Span& loaded, int piece, int row) const {
    if constexpr (kLongGroups) {
      return Int4Steps<T>(8);
    } else if constexpr (Format::kMxfp4) {
      return Mxfp4Decoder<T>(loaded.scales[piece] >> 8 * row & 255);
    } else {
      const uint32_t scale = loaded.scales[piece] >> 16 * row;
      return Int4Decoder<T>(weight_.converts ? converted_scale<T>(scale) : scale,
                            loaded.zeros[piece] >> 4 * row & 15);
    }
  }

  // A function that gives columns 2 * i and the next of the lane's chunk of a row.
  DEVICE auto pairs_of(const Span& loaded, int piece) const {
    const auto* codes = loaded.codes[piece];
    if constexpr (Format::kPlain) {
      return [=](int row, int i) { return codes[row].words[i]; };
    } else if constexpr (Format::kFp8) {
      return [=](int row, int i) {
        const uint32_t word = codes[row].words[i / 2];
        return widen_e4m3x2(word, i % 2);
      };
    } else {
      const auto upper = decoder_of(loaded, piece, 0), lower = decoder_of(loaded, piece, 1);
      return [=](int row, int i) {
        return (row ? lower : upper).pair(codes[row].words[i % 4], i / 4);
      };
    }
  }

  const GemvWeight& weight_;
  const char *codes_, *scales_, *zeros_;
  const T* token_;
  int32_t row_;
};

}  // namespace llm_kernels
