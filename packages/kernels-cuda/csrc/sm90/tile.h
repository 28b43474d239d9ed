// The layout in shared memory that TMA and wgmma agree on.
#pragma once

#include "device.h"

namespace llm_kernels {

constexpr int kSwizzleBytes = 128;

// Rows of 128 bytes. Each row's 16-byte chunks are permuted by its number, to spread over the
// banks.
template <class T, int kRows>
struct alignas(8 * kSwizzleBytes) SwizzledTile {
  static_assert(kRows % 8 == 0);
  static constexpr int kColumns = kSwizzleBytes / sizeof(T);
  T swizzled[kRows][kColumns];

  DEVICE T& at(int row, int column) {
    constexpr int kChunk = 16 / sizeof(T);
    return swizzled[row][column ^ (row % 8 * kChunk)];
  }
};

// Where a byte of such a tile lies, for rows of 128, 64 or 32 bytes.
template <int kRowBytes>
DEVICE int swizzled_offset(int row, int byte) {
  const int offset = row * kRowBytes + byte;
  return offset ^ (offset >> 3 & (kRowBytes - 16));
}

}  // namespace llm_kernels
