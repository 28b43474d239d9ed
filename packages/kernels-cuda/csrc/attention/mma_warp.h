// One warp's part of attention on mma.sync: 16 rows, whose queries and sums stay in its registers.
#pragma once

#include "attention/softmax.h"
#include "ptx/convert.h"
#include "sm90/tile.h"

namespace llm_kernels::attention {

// The warps of a team use the same keys, and divide the rows or the channels, as Config says.
//
// T is the type of the products. An fp8 cache is widened to fp16, which takes one instruction for
// two codes, and each query is then scaled into the range of fp16.
template <class T, bool kFp8, class Config>
struct MmaWarp {
  static constexpr int kRowWarps = Config::kRowWarps;
  static constexpr int kChannelWarps = Config::kChannelWarps, kItem = kFp8 ? 1 : 2;
  static constexpr int kKeys = max(Config::kTeamKeys, kFp8 ? 32 : 16);
  static constexpr int kWarpSize = Config::kSize / kChannelWarps;
  static constexpr int kWarpValueSize = Config::kValueSize / kChannelWarps;
  static constexpr bool kLatent = Config::kSize != Config::kValueSize;

  template <int kChannels>
  using Lines = SwizzledTile<uint8_t, kKeys>[ceil_div(kChannels * kItem, kSwizzleBytes)];
  struct SeparateStage {
    Lines<Config::kSize> keys;
    Lines<Config::kValueSize> values;
  };
  union LatentStage {
    Lines<Config::kSize> keys, values;
  };
  using Stage = std::conditional_t<kLatent, LatentStage, SeparateStage>;

  struct Role {
    int member;  // of the team

    DEVICE int channels() const { return unsigned(member) % kChannelWarps; }
    DEVICE int first_row() const { return unsigned(member) / kChannelWarps * 16; }
    DEVICE int row(int half) const { return first_row() + 8 * half + fragment_row(); }
  };

  // The warp's queries as left operands, and the factors that turn their products into logits.
  struct Queries {
    uint32_t operands[kWarpSize / 16][4] = {};
    float factors[2];

    // Of 16 channels, a lane's keys hold two pairs: adjacent in fp8, and else 8 apart.
    DEVICE void load(const Batch& batch, const Work& work, Role role) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (role.first_row() + 8 * half >= work.rows) break;
        const uint32_t offset = work.offset(batch, batch.queries, role.row(half));
        const int first = 2 * role.channels() * kWarpSize + fragment_part() * (kFp8 ? 8 : 4);
        const char* query = batch.queries.data + uint64_t{offset} * batch.queries.unit + first;
        const int bytes = offset == RowMap::kNone ? 0 : batch.queries.row_bytes - first;
#pragma unroll
        for (int i = 0; i < kWarpSize / 8; ++i) {
          const int byte = i / 2 * 32 + i % 2 * (kFp8 ? 4 : 16);
          if (byte < bytes)
            operands[i / 2][i % 2 * 2 + half] = *reinterpret_cast<const uint32_t*>(query + byte);
        }
      }
      factors[0] = factors[1] = score_factor(batch.args, work.kv_head);
    }

    DEVICE void convert_from_bf16() {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        QueryRange range;
#pragma unroll
        for (int i = 0; i < kWarpSize / 8; ++i) range.include(operands[i / 2][i % 2 * 2 + half]);
        range.exponent = lanes_max<4>(range.exponent);
        factors[half] *= range.factor();
#pragma unroll
        for (int i = 0; i < kWarpSize / 8; ++i) {
          uint32_t& word = operands[i / 2][i % 2 * 2 + half];
          word = range.to_f16(word);
        }
      }
    }
  };

  template <int kLines>
  static DEVICE const void* chunk_of(SwizzledTile<uint8_t, kKeys> (&lines)[kLines], int key,
                                     unsigned chunk) {
    return &lines[chunk / 8].at(key, chunk % 8 * 16);
  }

  // The four sums of a product with 8 columns.
  template <int N>
  static DEVICE float (&octet(float (&sums)[N], int n))[4] {
    return reinterpret_cast<float (&)[4]>(sums[4 * n]);
  }

  static DEVICE void score(Stage& stage, Role role, const Queries& queries,
                           float (&scores)[kKeys / 2]) {
#pragma unroll
    for (int k = 0; k < kWarpSize / 16; ++k) {
      const int chunk = (role.channels() * kWarpSize / 16 + k) * kItem;
#pragma unroll
      for (int first = 0; first < kKeys; first += 32 / kItem) {
        uint32_t words[4];
        if constexpr (kFp8) {
          load_matrices<false>(words, chunk_of(stage.keys, first + lane(), chunk));
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            multiply_add<T>(octet(scores, first / 8 + i), queries.operands[k],
                            widen_e4m3x2(words[i]), widen_e4m3x2(words[i] >> 16));
          }
        } else {
          load_matrices<false>(words, chunk_of(stage.keys, first + lane() / 16 * 8 + lane() % 8,
                                               chunk + lane() / 8 % 2));
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            multiply_add<T>(octet(scores, first / 8 + i), queries.operands[k], words[2 * i],
                            words[2 * i + 1]);
          }
        }
      }
    }
  }

  // In fp8, of 16 channels one octet of the sums has the even ones and the next the odd ones.
  static DEVICE void add_values(Stage& stage, Role role, const uint32_t (&weights)[kKeys / 16][4],
                                float (&sums)[kWarpValueSize / 2]) {
    constexpr int kChunks = kWarpValueSize * kItem / 16;
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
#pragma unroll
      for (int first = 0; first < kChunks; first += 2) {
        uint32_t words[4];
        load_matrices<true>(words, chunk_of(stage.values, 16 * k + lane() % 16,
                                            role.channels() * kChunks + first + lane() / 16));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if constexpr (kFp8) {
            const uint32_t low = __byte_perm(words[2 * i], 0, 0x3120);
            const uint32_t high = __byte_perm(words[2 * i + 1], 0, 0x3120);
#pragma unroll
            for (int odd = 0; odd < 2; ++odd) {
              multiply_add<T>(octet(sums, 2 * (first + i) + odd), weights[k],
                              widen_e4m3x2(low >> 16 * odd), widen_e4m3x2(high >> 16 * odd));
            }
          } else {
            multiply_add<T>(octet(sums, first + i), weights[k], words[2 * i], words[2 * i + 1]);
          }
        }
      }
    }
  }

  // Stores the sums of one of the lane's rows.
  static DEVICE void store_sums(float* row, Role role, const float (&sums)[kWarpValueSize / 2],
                                int half) {
    constexpr int kRun = kFp8 ? 4 : 2;  // adjacent channels that a lane has
    row += role.channels() * kWarpValueSize + kRun * fragment_part();
#pragma unroll
    for (int n = 0; n < kWarpValueSize / 8; n += kRun / 2) {
      const float* own = sums + 4 * n + 2 * half;
      reinterpret_cast<Pack<float, kRun>&>(row[8 * n]) =
          Pack<float, kRun>::of([&](int i) { return own[kFp8 ? i % 2 * 4 + i / 2 : i]; });
    }
  }
};

}  // namespace llm_kernels::attention
