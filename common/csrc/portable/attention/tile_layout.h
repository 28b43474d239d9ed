// What attention derives from the places that the device names in a matrix tile.
//
// Both products hold the rows of queries and load what comes from the cache. So a lane's sums lie
// in only one or two rows, and a row's softmax takes few shuffles.
#pragma once

#include "portable/collective.h"
#include "portable/matrix_tile.h"

namespace llm_kernels::attention {

// A lane has kRowSums sums in each of kOwnRows rows. Its scores are those of adjacent keys.
constexpr int kRowSums = TileSums::kRowCount, kOwnRows = TileSums::kCount / kRowSums;

DEVICE int row_in_tile(int own_row) {
  return TileSums::place(TileSums::index(own_row, 0)).held_row;
}
DEVICE int first_own_key() { return TileSums::place(0).loaded_row; }

// Folds the values of the lanes that have the same rows.
template <class Fold>
DEVICE float across_row(float value, Fold fold) {
#pragma unroll
  for (int mask = 1; mask < device::kWarp; mask *= 2) {
    if (MatrixUnit::sum(mask, 0).held_row == 0) value = fold(value, shuffle_xor(value, mask));
  }
  return value;
}

// A lane's loaded pieces lie either in one row, or at one depth in rows that are kRowsApart apart.
constexpr int kPieceWidth = LoadedTile<F16>::kWidth, kLoadedPieces = LoadedTile<F16>::kPieces;
constexpr int kRowsApart = MatrixUnit::loaded(0, 1).row - MatrixUnit::loaded(0, 0).row;
constexpr int kPieceRows = kRowsApart ? kLoadedPieces : 1;

// Numbers the loaded rows so that those of a lane are adjacent.
constexpr int rank_of(unsigned loaded_row) {
  constexpr int kApart = max(kRowsApart, 1);
  const unsigned in_run = loaded_row % (kApart * kPieceRows);
  return loaded_row - in_run + in_run % kApart * kPieceRows + in_run / kApart;
}

}  // namespace llm_kernels::attention
