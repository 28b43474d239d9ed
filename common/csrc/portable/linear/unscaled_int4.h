// int4 for few tokens, with the scales and zero points applied to sums and not to each weight.
//
// A shift and a mask make two codes into the 16-bit floats 16 + code. A product with ones gives
// each token's total in the step, by which the 16 and the zero point are then taken out in fp32.
#pragma once

#include "portable/linear/weight_tiles.h"

namespace llm_kernels {

// Whether every step is whole, and lies in one group.
constexpr bool may_stay_unscaled(const Weight& weight) {
  return weight.format == WeightFormat::int4 && weight.columns % kMaxStep == 0 &&
         weight.group_shift >= ceil_log2(kMaxStep);
}

template <class T>
struct UnscaledInt4Codes : CodesOf<WeightFormat::int4, T> {
  static constexpr int kColumns = kRun;
  static constexpr bool kUnscaled = true;
  static constexpr int kFractionBits = std::is_same_v<T, F16> ? 10 : 7;
  static constexpr uint32_t kOnes = std::is_same_v<T, F16> ? 0x3C003C00 : 0x3F803F80;
  static constexpr uint32_t kSixteens = kOnes + (0x00040004 << kFractionBits);
  Pack<float, 4> codes;

  DEVICE void load(const Weight&, const GroupScales<F16>&, const WeightRow& row, unsigned column) {
    codes = row.load<UnscaledInt4Codes>(column);
  }

  // A code becomes the top of the fraction.
  DEVICE Pack<T, 8> piece(int i) const {
    const int shift = kFractionBits - 4 - 4 * i;
    const auto pair = [&](int w) {
      return device::and_or(shift > 0 ? codes.words[w] << shift : codes.words[w] >> -shift,
                            0x000F000F << (kFractionBits - 4), kSixteens);
    };
    return {{pair(0), pair(1), pair(2), pair(3)}};
  }

  static DEVICE HeldTile<T> ones() {
    return tile_of<HeldTile<T>>([](int, int) { return Pack<T, 8>{{kOnes, kOnes, kOnes, kOnes}}; });
  }
};

// A band's scales and zero points at a column. The lanes take the band's rows in turn.
template <class T>
class BandScales {
 public:
  // Starts the loads.
  DEVICE BandScales(const Weight& weight, int expert, const RowBands& bands, int band,
                    unsigned column)
      : weight_(weight) {
    const GroupScales<F16> group(weight, expert, column);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      rows_[i] = bands.weight_row(band, (i + lane() / kTileRows) % 2, lane() % kTileRows);
      scales_[i].load(weight, group, rows_[i]);
    }
  }

  DEVICE void add(TileSums (&sums)[2], const TileSums (&unscaled)[2],
                  const TileSums& totals) const {
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      const Int4Scale& own = scales_[tile % kOwn];
      const uint32_t own_scale = device::bits_of(own.value<T>(weight_));
      const uint32_t own_offset =
          device::bits_of(plus_base(own.zero(rows_[tile % kOwn]) << 19, true));
#pragma unroll
      for (int row = 0; row < HeldTile<T>::kLaneRows; ++row) {
        const int owner = (tile * kTileRows + HeldTile<T>::place(row).row) % device::kWarp;
        const float scale = device::float_of(device::shuffle(own_scale, owner));
        const float offset = device::float_of(device::shuffle(own_offset, owner));
#pragma unroll
        for (int token = 0; token < TileSums::kRowCount; ++token) {
          const int i = TileSums::index(row, token);
          const float total = totals.values[TileSums::index(0, token)];  // the same in every row
          const float steps = device::fma(-offset, total, unscaled[tile].values[i]);
          sums[tile].values[i] = device::fma(steps, scale, sums[tile].values[i]);
        }
      }
    }
  }

 private:
  static constexpr int kOwn = max(2 * kTileRows / device::kWarp, 1);

  const Weight& weight_;
  unsigned rows_[kOwn];
  Int4Scale scales_[kOwn];
};

}  // namespace llm_kernels
