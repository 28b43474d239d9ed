// Keys and values on their way from the cache, through a warp's registers, to its matrix unit.
#pragma once

#include "portable/attention/tile_layout.h"
#include "portable/attention/work.h"

namespace llm_kernels::attention {

// One kv head's rows in a step.
struct StepRows {
  const RowMap& map;
  const char* head;
  const uint32_t* offsets;  // of each key, in shared memory
};

// Those rows from some byte on.
struct Column {
  const char* first;
  uint32_t unit;
  int32_t bytes;  // that are left in a row

  DEVICE Column(const StepRows& rows, int byte)
      : first(rows.head + byte), unit(rows.map.unit), bytes(rows.map.row_bytes - byte) {
    hold(first);  // so that an address is one instruction
  }
};

// kCount runs of kChannels channels, as they lie in the cache. Only pair() waits for their loads.
template <bool kFp8, int kCount, int kChannels>
class Runs {
 public:
  static constexpr int kItem = kFp8 ? 1 : 2;

  // Fills runs from `n` on with kLoads of one key, kApart channels apart. A hidden key, and all
  // past a row's end, become zeros: a weight of 0 would not hide a NaN.
  template <int kLoads, int kApart>
  DEVICE void load(int n, const Column& column, uint32_t offset) {
    const char* from = column.first + uint64_t{offset} * column.unit;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int byte = i * kApart * kItem;
      runs_[n + i] = Run::load_or_zeros(reinterpret_cast<const F16*>(from + byte),
                                        (offset != RowMap::kNone) & (byte < column.bytes));
    }
  }

  // Two adjacent channels as 16-bit floats, which for fp8 are fp16.
  template <Fp8 kFormat>
  DEVICE uint32_t pair(int n, int i) const {
    if constexpr (kFp8) {
      return widen_fp8x2<kFormat>(runs_[n].words[i / 2], i % 2);
    } else {
      return runs_[n].words[i];
    }
  }

 private:
  using Run = Pack<F16, kChannels * kItem / 2>;

  Run runs_[kCount];
};

// kKeyTiles tiles of keys, over a band of kChannels channels.
//
// Where a piece is less than 16 bytes of the cache, one load brings the lane's pieces of two tiles.
// The depths are then not in the channels' order, and the queries must follow depth_of().
template <class T, bool kFp8, int kKeyTiles>
class KeyBand {
 public:
  static constexpr int kDepthTiles = device::kWarp < 32 ? 2 : 4,
                       kChannels = kDepthTiles * kTileDepth;
  static constexpr int kLoadTiles = kFp8 || kPieceWidth < 8 ? 2 : 1;
  static constexpr int kLoadChannels = kLoadTiles * kTileDepth;  // of the whole warp

  // For the first channel of a piece.
  static DEVICE int depth_of(unsigned channel) {
    const int piece = channel % kLoadChannels / kPieceWidth;
    return channel / kLoadChannels * kLoadChannels + piece % kLoadTiles * kTileDepth +
           piece / kLoadTiles * kPieceWidth;
  }

  DEVICE void load(const StepRows& rows, int first_key, int first_channel) {
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < kLoadedPieces; ++i) {
        const PiecePlace place = LoadedTile<T>::place(i);
        const Column column(rows, (first_channel + place.depth * kLoadTiles) * Loads::kItem);
        const int key = first_key + tile * kTileRows + place.row;
        runs_.template load<kLoads, kLoadChannels>(index(tile, i, 0), column, rows.offsets[key]);
      }
    }
  }

  template <Fp8 kFormat>
  DEVICE LoadedTile<T> tile(int key_tile, int depth_tile) const {
    LoadedTile<T> tile;
#pragma unroll
    for (int i = 0; i < kLoadedPieces * kWords; ++i) {
      tile.pieces[i / kWords].words[i % kWords] =
          runs_.template pair<kFormat>(index(key_tile, i / kWords, depth_tile / kLoadTiles),
                                       depth_tile % kLoadTiles * kWords + i % kWords);
    }
    return tile;
  }

 private:
  static constexpr int kLoads = kDepthTiles / kLoadTiles, kWords = kPieceWidth / 2;  // of a piece
  using Loads = Runs<kFp8, kKeyTiles * kLoadedPieces * kLoads, kLoadTiles * kPieceWidth>;

  static constexpr int index(int tile, int piece, int n) {
    return (tile * kLoadedPieces + piece) * kLoads + n;
  }

  Loads runs_;
};

// The values of kTileDepth keys, over a slice of kTiles tiles of channels.
//
// A lane loads adjacent channels of each of its keys, and deals them out to the tiles. So the keys
// become the depths with no exchange among lanes.
template <class T, bool kFp8, int kTiles>
class ValueSlice {
 public:
  static constexpr int kChannels = kTiles * kTileRows;

  static DEVICE int channel_of(int tile, int loaded_row) {
    return rank_of(loaded_row) * kTiles + tile;
  }

  DEVICE void load(const StepRows& rows, int first_key, int first_channel) {
    const Column column(
        rows, (first_channel + channel_of(0, LoadedTile<T>::place(0).row)) * Loads::kItem);
#pragma unroll
    for (int key = 0; key < kKeys; ++key) {
      const int depth = LoadedTile<T>::place(key / kPieceWidth).depth + key % kPieceWidth;
      runs_.template load<kLoads, kRun>(key * kLoads, column, rows.offsets[first_key + depth]);
    }
  }

  template <Fp8 kFormat>
  DEVICE LoadedTile<T> tile(int index) const {
    LoadedTile<T> tile;
#pragma unroll
    for (int i = 0; i < kPieceRows * kKeys / 2; ++i) {
      const int row = i / (kKeys / 2), key = i % (kKeys / 2) * 2, channel = row * kTiles + index;
      const int n = key * kLoads + channel / kRun, pair = channel % kRun / 2;
      const uint32_t low = runs_.template pair<kFormat>(n, pair);
      const uint32_t high = runs_.template pair<kFormat>(n + kLoads, pair);
      tile.pieces[row + key / kPieceWidth].words[key % kPieceWidth / 2] =
          device::pair_halves(low, high, channel % 2);
    }
    return tile;
  }

 private:
  // What a lane has.
  static constexpr int kKeys = kLoadedPieces / kPieceRows * kPieceWidth;
  static constexpr int kOwnChannels = kPieceRows * kTiles;
  static constexpr int kRun = min(kOwnChannels, kFp8 ? 16 : 8), kLoads = kOwnChannels / kRun;
  using Loads = Runs<kFp8, kKeys * kLoads, kRun>;

  Loads runs_;
};

}  // namespace llm_kernels::attention
