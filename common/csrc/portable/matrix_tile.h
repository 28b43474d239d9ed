// A warp's product of two tiles on the device's matrix unit, whichever that is:
//
//   sums[h][l] += the sum over d of held[h][d] * loaded[l][d]
//
// for 16 rows h, 16 rows l and 32 depths d, in fp16 or bf16 with fp32 sums. An operand is made of
// pieces, each some adjacent depths of one row. The device says which pieces a lane has, and the
// kernel fetches or computes them. The order of rows and of depths is the kernel's to choose, as
// long as both operands agree on the depths.
//
// A held piece is always 16 bytes. A loaded piece may be as small as a word, and then a lane has
// one of every row.
//
// Only kernels launched where device::has_matrix_unit() holds may multiply. The vendor's matrix.h
// gives that function and device::MatrixUnit, which is one of those in vendor/.
#pragma once

#include "matrix.h"
#include "portable/fp8_codec.h"

namespace llm_kernels {

using device::MatrixUnit;
using device::PiecePlace;
using device::SumPlace;

constexpr int kTileRows = 16, kTileDepth = 32;

template <class T>
struct HeldTile {
  using Piece = Pack<T, 8>;
  static constexpr int kPieces = kTileRows * kTileDepth / 8 / device::kWarp;

  // kRowLanes lanes share a row, and take turns over its pieces. A lane's piece i is in the
  // (i % kLaneRows)-th of its rows.
  static constexpr int kRowLanes = MatrixUnit::kRowLanes, kRowPieces = kTileDepth / 8 / kRowLanes;
  static constexpr int kLaneRows = kPieces / kRowPieces;

  Piece pieces[kPieces];

  static DEVICE PiecePlace place(int i) { return MatrixUnit::held(lane(), i); }
};

template <class T>
struct LoadedTile {
  static constexpr int kWidth = MatrixUnit::kLoadedWidth;  // 8 or 2
  using Piece = Pack<T, kWidth>;
  static constexpr int kPieces = kTileRows * kTileDepth / kWidth / device::kWarp;
  Piece pieces[kPieces];

  static DEVICE PiecePlace place(int i) { return MatrixUnit::loaded(lane(), i); }
};

// A HeldTile or a LoadedTile, of which piece_at(row, depth) gives each Piece.
template <class Tile, class PieceAt>
DEVICE Tile tile_of(PieceAt piece_at) {
  Tile tile;
#pragma unroll
  for (int i = 0; i < Tile::kPieces; ++i) {
    tile.pieces[i] = piece_at(Tile::place(i).row, Tile::place(i).depth);
  }
  return tile;
}

// A lane's sums lie in the rows of which it holds pieces, against kRowCount adjacent loaded rows. A
// sum's bits depend only on its two rows.
struct TileSums {
  static constexpr int kCount = kTileRows * kTileRows / device::kWarp;
  static constexpr int kRowCount = kTileRows / MatrixUnit::kRowLanes;
  float values[kCount];

  static DEVICE SumPlace place(int i) { return MatrixUnit::sum(lane(), i); }

  // Which of its sums is in a lane's `row`-th held row, and against its `column`-th loaded row.
  static constexpr int index(int row, int column) { return MatrixUnit::sum_index(row, column); }

  // All lanes of the warp call this.
  template <class T>
  DEVICE void add_product(const HeldTile<T>& held, const LoadedTile<T>& loaded) {
    MatrixUnit::multiply_add<std::is_same_v<T, Bf16>>(values, held.pieces, loaded.pieces);
  }
};

// The two codes in a half of `codes`, as two fp16 numbers. It is exact, and none is subnormal,
// which some matrix units would take for 0.
template <Fp8 kFormat>
DEVICE uint32_t widen_fp8x2(uint32_t codes, bool high_half) {
  if constexpr (device::kWidensFp8 && kFormat == Fp8::e4m3fn) {
    return device::widen_fp8x2(codes, high_half);
  } else {
    const uint32_t two = high_half ? codes >> 16 : codes & 0xFFFF;
    constexpr uint32_t kFactors = kFormat == Fp8::e4m3fn ? 0x5C005C00 : 0x58005800;
    return device::multiply_f16x2(in_f16_fields<kFormat>(two << 8 | two << 16), kFactors);
  }
}

}  // namespace llm_kernels
