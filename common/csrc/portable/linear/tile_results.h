// From the sums in a warp's registers, through shared memory, to runs of the result's columns.
#pragma once

#include "portable/linear/weight_tiles.h"

namespace llm_kernels {

// A warp's sums for one tile of tokens, in shared memory. The padding spreads the tokens over the
// banks.
struct WarpSums {
  alignas(16) float values[kTileRows][2 * kTileRows + 4];

  DEVICE void put(const TileSums (&sums)[2]) {
#pragma unroll
    for (int n = 0; n < 2 * TileSums::kCount; ++n) {
      const SumPlace place = TileSums::place(n / 2);
      values[place.loaded_row][n % 2 * kTileRows + place.held_row] = sums[n % 2].values[n / 2];
    }
  }

  // `half` is 1 for a gate's second rows.
  DEVICE Pack<float, 4> quad(int token, int half, int row) const {
    return Pack<float, 4>::load(&values[token][half * kTileRows + row]);
  }
};

// Shares out the results of a tile of tokens in the block's `count` bands, four columns at a time:
// visit(band in the block, token, row in the band, column).
template <class Visit>
DEVICE void for_quads(const RowBands& bands, int first_band, int count, int tokens, Visit visit) {
  const int quad_log = bands.gated ? 2 : 3;
#pragma unroll 1
  for (unsigned item = device::thread(); item < count * kTileRows << quad_log;
       item += device::threads()) {
    const int row = (item & ((1 << quad_log) - 1)) * 4, token = (item >> quad_log) % kTileRows;
    const int band = (item >> quad_log) / kTileRows;
    const int column = bands.first_column(first_band + band) + row;
    if (token < tokens && column < bands.width) visit(band, token, row, column);
  }
}

}  // namespace llm_kernels
