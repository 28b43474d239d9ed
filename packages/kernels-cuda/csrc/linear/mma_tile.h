// A tile of a product on mma.sync: its ring of stages in shared memory, the copies that fill a
// stage, and a warp's product over one.
//
// The weights take the 16-row side of the instruction and the tokens the 8-column side, so a
// decoded weight goes from registers straight into the product. Every configuration adds a token's
// products in the same order, 16 columns at a time.
#pragma once

#include "linear/decode.h"
#include "portable/linear/epilogue.h"
#include "ptx/convert.h"
#include "ptx/load.h"
#include "ptx/mma.h"

namespace llm_kernels {

// Rows of kBytes, in chunks of 16 bytes. Those are swizzled so that the same chunk of eight rows
// covers all banks.
template <int kRows, int kBytes>
struct ChunkRows {
  static constexpr int kChunks = kBytes / 16, kPeriod = min(kChunks, 8);
  uint4 chunks[kRows][kChunks];

  DEVICE uint4* at(int row, int chunk) {
    return &chunks[row][chunk ^ (row / (8 / kPeriod) % kPeriod)];
  }
};

template <class Format, class Config>
struct MmaTile {
  using T = typename Format::Operand;
  static constexpr int kRows = Config::kRows, kTokens = Config::kTokens;
  static constexpr int kWarpRows = Config::kWarpRows, kWarpTokens = Config::kWarpTokens;
  static constexpr int kRowWarps = kRows / kWarpRows;
  static constexpr int kThreads = kRowWarps * (kTokens / kWarpTokens) * device::kWarp;

  // A stage's columns.
  static constexpr int kColumns = Format::kPlain ? 64
                                  : Format::kFp8 ? kFp8Block
                                                 : Config::k4BitColumns;
  static constexpr int kRuns = kColumns / kRun;
  static constexpr int kInputBytes = Format::kFp8 ? 1 : 2;
  static constexpr int kEights = kRows / 8;  // eight rows are the least that stay together

  struct NoScales {};
  struct Fp8Scales {
    float blocks[kEights], tokens[kTokens];
  };
  // A run has an entry only if it starts a group or the stage.
  struct Int4Scales {
    uint16_t scales[kRuns][kRows];
    uint32_t zeros[kRuns][kEights];
  };
  struct Mxfp4Scales {
    uint8_t exponents[kRuns][kRows];
  };
  using Scales = std::conditional_t<Format::kBits == 4,
                                    std::conditional_t<Format::kInt4, Int4Scales, Mxfp4Scales>,
                                    std::conditional_t<Format::kFp8, Fp8Scales, NoScales>>;

  struct Stage : Scales {
    ChunkRows<kRows, kColumns * Format::kBits / 8> codes;
    ChunkRows<kTokens, kColumns * kInputBytes> input;
  };

  static DEVICE bool starts_group(const Weight& weight, int run) {
    return Format::kMxfp4 || run == 0 ||
           (run * kRun >> weight.group_shift << weight.group_shift) == run * kRun;
  }

  // The copies of one thread: the same chunk of several rows.
  template <class Rows, int kHeight>
  struct RowCopies {
    static constexpr int kStep = kThreads / Rows::kChunks, kCopies = kHeight / kStep;
    static_assert(kHeight % kStep == 0);
    const char* rows[kCopies];

    static DEVICE int row(int i) { return unsigned(device::thread()) / Rows::kChunks + i * kStep; }

    // What lies past `height` rows, or past a row's `bytes`, is filled with zeros.
    DEVICE void start(Rows& to, int step, int bytes, int height = kHeight) const {
      const int chunk = unsigned(device::thread()) % Rows::kChunks;
      const int offset = (step * Rows::kChunks + chunk) * 16, size = clamp(bytes - offset, 0, 16);
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        cp_async_first<16>(to.at(row(i), chunk), rows[i] + (size ? offset : 0),
                           height == kHeight || row(i) < height ? size : 0);
      }
    }
  };

  // Rows past the end repeat the last, and their sums are dropped. With a gate, the
  // tile's second half is the partners of its first.
  class Loader {
   public:
    DEVICE Loader(const Product& product, Places places, int first_column)
        : product_(product), tokens_(places.count) {
      const Weight& weight = product.weight;
      const int width = int(width_of(weight, product.gate));
      const auto weight_row = [&](int row) {
        const bool second = product.gate != Gate::none && row >= kRows / 2;
        return min(first_column + row - second * (kRows / 2), width - 1) + second * width;
      };
      const auto token_at = [&](int place) {
        return row_at(product.groups.input_rows, places.first + min(place, places.count - 1));
      };
#pragma unroll
      for (int i = 0; i < codes_.kCopies; ++i) {
        codes_.rows[i] = static_cast<const char*>(weight.codes) +
                         places.expert * weight.expert_bytes +
                         weight_row(codes_.row(i)) * weight.row_bytes;
      }
#pragma unroll
      for (int i = 0; i < input_.kCopies; ++i) {
        input_.rows[i] = static_cast<const char*>(product.input.data) +
                         token_at(input_.row(i)) * product.input.stride * kInputBytes;
      }
      const int row = weight_row(own_eight() * 8) / 8 * 8;
      scale_ = places.expert * weight.scale_expert_stride +
               (Format::kFp8 ? row / kFp8Block * weight.scale_row_stride : row);
      other_ = Format::kFp8 ? token_at(device::thread()) * product.input_scales.token_stride
                            : places.expert * weight.zero_expert_stride + row / 8;
    }

    DEVICE void start(Stage& stage, int step) const {
      const int columns = int(product_.weight.columns);
      codes_.start(stage.codes, step,
                   Format::kBits == 4 ? (columns + kRun - 1) / kRun * 16 : columns * kInputBytes);
      input_.start(stage.input, step, columns * kInputBytes, tokens_);
      if constexpr (Format::kFp8) start_fp8_scales(stage, step);
      if constexpr (Format::kBits == 4) start_group_scales(stage, step);
    }

   private:
    static DEVICE int own_eight() { return unsigned(device::thread()) % kEights; }

    DEVICE void start_fp8_scales(Stage& stage, int step) const {
      const Weight& weight = product_.weight;
      const InputScales& input = product_.input_scales;
      const bool blocks = weight.format == WeightFormat::fp8_blocks;
      if (device::thread() < kTokens) {
        cp_async_first<4>(&stage.tokens[device::thread()],
                          input.data + other_ + (blocks ? step : 0) * input.group_stride, 4);
      }
      if (blocks && device::thread() < kEights) {
        const auto* scales = static_cast<const float*>(weight.scales);
        cp_async_first<4>(&stage.blocks[own_eight()],
                          scales + scale_ + step * weight.scale_group_stride, 4);
      }
    }

    DEVICE void start_group_scales(Stage& stage, int step) const {
      const Weight& weight = product_.weight;
      const int run = unsigned(device::thread()) / kEights, eight = own_eight();
      if (run >= kRuns || !starts_group(weight, run)) return;
      const int column = min(step * kColumns + run * kRun, int(weight.columns) - 1);
      const int group = Format::kMxfp4 ? column / kRun : column >> weight.group_shift;
      const int64_t scale = scale_ + group * weight.scale_group_stride;
      if constexpr (Format::kMxfp4) {
        cp_async_first<8>(&stage.exponents[run][eight * 8],
                          static_cast<const uint8_t*>(weight.scales) + scale, 8);
      } else {
        cp_async_first<16>(&stage.scales[run][eight * 8],
                           static_cast<const uint16_t*>(weight.scales) + scale, 16);
        if (!weight.zeros) return;
        cp_async_first<4>(&stage.zeros[run][eight],
                          weight.zeros + other_ + group * weight.zero_group_stride, 4);
      }
    }

    const Product& product_;
    int tokens_;
    RowCopies<decltype(Stage::codes), kRows> codes_;
    RowCopies<decltype(Stage::input), kTokens> input_;
    int64_t scale_,
        other_;  // offsets of this thread's scales, and its zero points or token's scale
  };

  // A warp's kWarpRows by kWarpTokens of the tile.
  class Warp {
    static constexpr int M = kWarpRows / 16, N = kWarpTokens / 8;
    using Sums = float[M][N][4];

   public:
    DEVICE void multiply(Stage& stage, const Weight& weight) {
      if constexpr (Format::kPlain) multiply_plain(stage);
      if constexpr (Format::kFp8) multiply_fp8(stage, weight);
      if constexpr (Format::kBits == 4) multiply_4_bit(stage, weight);
    }

    // Calls visit(row, token, sum) for each of this lane's sums.
    template <class Visit>
    DEVICE void each_sum(Visit visit) const {
      each_element(
          [&](int m, int n, int i) { visit(row(m, i / 2), token(n, i % 2), sums_[m][n][i]); });
    }

   private:
    DEVICE int row(int m, int half) const {
      return first_row_ + m * 16 + half * 8 + fragment_row();
    }
    DEVICE int token(int n, int i) const { return first_token_ + n * 8 + fragment_part() * 2 + i; }

    template <class Visit>
    static DEVICE void each_element(Visit visit) {
#pragma unroll
      for (int i = 0; i < M * N * 4; ++i) visit(i / 4 / N, i / 4 % N, i % 4);
    }

    // Two chunks of 16 rows. Words 0 and 2 are of the upper eight rows.
    DEVICE void load_codes(uint32_t (&words)[M][4], Stage& stage, int chunk) const {
#pragma unroll
      for (int m = 0; m < M; ++m) {
        load_matrices<false>(
            words[m], stage.codes.at(first_row_ + m * 16 + lane() % 16, chunk + lane() / 16));
      }
    }

    // Two chunks of tokens 8 * n and on in words 0 and 1, and of the next eight in words 2 and 3.
    DEVICE void load_input(uint32_t (&words)[4], Stage& stage, int n, int chunk) const {
      const int token = first_token_ + n * 8 + lane() / 16 * 8 + lane() % 8;
      load_matrices<false>(words, stage.input.at(token, chunk + lane() / 8 % 2));
    }

    // 16 columns of a 16-bit input.
    DEVICE void multiply_step(const uint32_t (&weights)[M][4], Stage& stage, int chunk) {
#pragma unroll
      for (int n = 0; n < N; n += 2) {
        uint32_t input[4];
        load_input(input, stage, n, chunk);
#pragma unroll
        for (int m = 0; m < M; ++m) {
          multiply_add<T>(sums_[m][n], weights[m], input[0], input[1]);
          multiply_add<T>(sums_[m][n + 1], weights[m], input[2], input[3]);
        }
      }
    }

    DEVICE void multiply_plain(Stage& stage) {
#pragma unroll
      for (int chunk = 0; chunk < kColumns / 8; chunk += 2) {
        uint32_t weights[M][4];
        load_codes(weights, stage, chunk);
        multiply_step(weights, stage, chunk);
      }
    }

    // A lane gets four neighbouring codes of each operand, and takes them for its two pairs.
    DEVICE void multiply_fp8(Stage& stage, const Weight& weight) {
      Sums unscaled = {};
#pragma unroll 1
      for (int chunk = 0; chunk < kColumns / 16; chunk += 2) {
        uint32_t codes[M][4], weights[2][M][4];
        load_codes(codes, stage, chunk);
#pragma unroll
        for (int i = 0; i < 2 * M * 4; ++i) {
          const int step = i / 4 / M, m = i / 4 % M, word = i % 4;
          weights[step][m][word] = widen_e4m3x2(codes[m][step * 2 + word % 2], word / 2);
        }
#pragma unroll
        for (int n = 0; n < N; n += 2) {
          uint32_t input[4];
          load_input(input, stage, n, chunk);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const uint32_t low = widen_e4m3x2(input[i], 0), high = widen_e4m3x2(input[i], 1);
#pragma unroll
            for (int m = 0; m < M; ++m) {
              multiply_add<T>(unscaled[m][n + i / 2], weights[i % 2][m], low, high);
            }
          }
        }
      }
      const bool blocks = weight.format == WeightFormat::fp8_blocks;
      each_element([&](int m, int n, int i) {
        const float block = blocks ? stage.blocks[first_row_ / 8 + m * 2 + i / 2] : 1;
        sums_[m][n][i] =
            device::fma(unscaled[m][n][i], block * stage.tokens[token(n, i % 2)], sums_[m][n][i]);
      });
    }

    static DEVICE auto decoder_of(const Stage& stage, const Weight& weight, int run, int row) {
      if constexpr (Format::kMxfp4) {
        return Mxfp4Decoder<T>(stage.exponents[run][row]);
      } else {
        const uint32_t scale = stage.scales[run][row];
        const uint32_t zeros = weight.zeros ? stage.zeros[run][row / 8] : kDefaultZeros;
        return Int4Decoder<T>(weight.scales_type == kFloatOf<T> ? scale : converted_scale<T>(scale),
                              zeros >> fragment_row() * 4 & 15);
      }
    }

    // A chunk is a run, and ldmatrix gives each lane its word of it.
    DEVICE void multiply_4_bit(Stage& stage, const Weight& weight) {
      decltype(decoder_of(stage, weight, 0, 0)) decoders[M][2];
      uint32_t codes[M][4];
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (run % 2 == 0) load_codes(codes, stage, run);
        if (starts_group(weight, run)) {
#pragma unroll
          for (int i = 0; i < M * 2; ++i) {
            decoders[i / 2][i % 2] = decoder_of(stage, weight, run, row(i / 2, i % 2));
          }
        }
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          uint32_t weights[M][4];
#pragma unroll
          for (int i = 0; i < M * 4; ++i) {
            const int m = i / 4, half = i % 2, pair = step * 2 + i % 4 / 2;
            weights[m][i % 4] = decoders[m][half].pair(codes[m][run % 2 * 2 + half], pair);
          }
          multiply_step(weights, stage, run * 4 + step * 2);
        }
      }
    }

    int first_row_ = warp() % kRowWarps * kWarpRows,
        first_token_ = warp() / kRowWarps * kWarpTokens;
    Sums sums_ = {};
  };
};

}  // namespace llm_kernels
