// A warp's two tiles of 16 weight rows, on their way from global memory to its matrix unit. With a
// gate the two are partners. They pass in steps of up to 128 columns.
#pragma once

#include "portable/linear/codes.h"
#include "portable/linear/epilogue.h"

namespace llm_kernels {

// Which rows each warp, or team of warps, multiplies.
struct RowBands {
  int width;  // of the result
  bool gated;

  static RowBands of(const Product& product) {
    return {int(width_of(product.weight, product.gate)), product.gate != Gate::none};
  }

  // In the result.
  DEVICE int first_column(int band) const { return band * (gated ? kTileRows : 2 * kTileRows); }

  // Past the result's end, its last row repeats.
  DEVICE int weight_row(int band, int tile, int row) const {
    const int first = first_column(band) + row;
    return gated ? tile * width + min(first, width - 1) : min(first + tile * kTileRows, width - 1);
  }
};

constexpr int kMaxStep = kFp8Block;

// The columns of a step, on a device with warps of `lanes`.
template <class Codes>
constexpr int step_columns(int lanes) {
  return min(min(4, Codes::kColumns / 4) * lanes, kMaxStep);
}

template <class Codes, int kColumns = step_columns<Codes>(device::kWarp)>
class WeightTiles {
 public:
  using T = typename Codes::Operand;
  using Held = HeldTile<T>;
  static constexpr int kStep = kColumns, kProducts = kStep / kTileDepth;
  static constexpr int kLoads = kStep / (Held::kRowLanes * Codes::kColumns);  // for each row

  struct Step {
    Codes codes[2][Held::kLaneRows][kLoads];

    // For the n-th product of the step.
    DEVICE Held tile(int which, int n) const {
      Held tile;
#pragma unroll
      for (int i = 0; i < Held::kPieces; ++i) {
        const int piece = n * Held::kRowPieces + i / Held::kLaneRows;
        tile.pieces[i] =
            codes[which][i % Held::kLaneRows][piece / kLoadPieces].piece(piece % kLoadPieces);
      }
      return tile;
    }
  };

  // Of fp8 codes, for each of the lane's rows.
  struct BlockScales {
    float values[2][Held::kLaneRows];

    // Adds the sums of codes. `of_input` has a scale for each of the lane's tokens.
    DEVICE void add(TileSums (&sums)[2], const TileSums (&unscaled)[2],
                    const float* of_input) const {
#pragma unroll
      for (int n = 0; n < kRows * TileSums::kRowCount; ++n) {
        const int tile = n % 2, row = n % kRows / 2, token = n / kRows;
        const int i = TileSums::index(row, token);
        const float scale = of_input[token] * values[tile][row];
        sums[tile].values[i] = device::fma(unscaled[tile].values[i], scale, sums[tile].values[i]);
      }
    }
  };

  DEVICE WeightTiles(const Weight& weight, int expert, const RowBands& bands, int band)
      : weight_(weight), expert_(expert) {
#pragma unroll
    for (int n = 0; n < kRows; ++n) {
      const int row = bands.weight_row(band, n % 2, Held::place(n / 2).row);
      rows_[n % 2][n / 2] = WeightRow::of(weight, expert, row);
    }
  }

  // The column in a step of a depth of its n-th product. The input must follow this order.
  static DEVICE unsigned column_at(int n, unsigned depth) {
    const int share = depth / 8 % Held::kRowLanes;
    return column_of(share, n * Held::kRowPieces + depth / 8 / Held::kRowLanes) + depth % 8;
  }

  static DEVICE bool has_column(const Weight& weight, unsigned column) {
    return Codes::kUnscaled || column < unsigned(weight.columns);  // those come in whole steps
  }

  // Starts the loads. Columns past the end become zeros.
  DEVICE Step load(unsigned first) const {
    Step step = {};
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const unsigned column = first + column_of(Held::place(0).depth / 8, load * kLoadPieces);
      if (!has_column(weight_, column)) continue;
      typename Codes::Group group(weight_, expert_, column);
      if constexpr (Codes::kBits == 4 && !Codes::kUnscaled) hold(group.scales);
      if constexpr (Codes::kInt4 && !Codes::kUnscaled) hold(group.zeros);
#pragma unroll
      for (int n = 0; n < kRows; ++n) {
        step.codes[n % 2][n / 2][load].load(weight_, group, rows_[n % 2][n / 2], column);
      }
    }
    return step;
  }

  // Comes before a step's tiles, and waits for its scales.
  DEVICE void prepare(Step& step) const {
#pragma unroll
    for (int n = 0; n < kRows * kLoads; ++n) {
      const int tile = n % 2, row = n % kRows / 2;
      step.codes[tile][row][n / kRows].prepare(weight_, rows_[tile][row]);
    }
  }

  DEVICE BlockScales block_scales(unsigned column) const {
    const float* group = GroupScales<float>(weight_, expert_, column).scales;
    BlockScales scales;
#pragma unroll
    for (int n = 0; n < kRows; ++n) {
      const int64_t block = rows_[n % 2][n / 2].index / kFp8Block * weight_.scale_row_stride;
      scales.values[n % 2][n / 2] = weight_.format == WeightFormat::fp8_blocks ? group[block] : 1;
    }
    return scales;
  }

 private:
  static constexpr int kRows = 2 * Held::kLaneRows, kLoadPieces = Codes::kColumns / 8;

  // A lane's 16 bytes are adjacent columns, and it feeds its pieces of a row to the products in
  // order. This is where in a step the `piece`-th of the `share`-th lane of a row lies.
  static DEVICE unsigned column_of(int share, int piece) {
    return (piece / kLoadPieces * Held::kRowLanes + share) * Codes::kColumns +
           piece % kLoadPieces * 8;
  }

  const Weight& weight_;
  unsigned expert_;
  WeightRow rows_[2][Held::kLaneRows];
};

template <class T>
DEVICE void add_products(TileSums (&sums)[2], const HeldTile<T> (&weights)[2],
                         const LoadedTile<T>& input) {
#pragma unroll
  for (int tile = 0; tile < 2; ++tile) {
    sums[tile].add_product(weights[tile], input);
    if constexpr (device::kWarp == 32) device::settle(sums[tile].values);
  }
}

// The input's row for a token of these places. Past their end, the last one repeats.
DEVICE unsigned input_row(const Product& product, const Places& places, int token) {
  return row_at(product.groups.input_rows, places.first + min(token, places.count - 1));
}

// The scale of that row's fp8 codes at a column.
DEVICE float input_scale(const Product& product, unsigned row, unsigned column) {
  const InputScales& scales = product.input_scales;
  const unsigned group = column >> product.weight.group_shift;
  return scales.data[group * scales.group_stride + row * scales.token_stride];
}

}  // namespace llm_kernels
