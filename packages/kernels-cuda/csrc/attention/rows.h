// Copies rows into shared memory.
#pragma once

#include "portable/attention/paged_key.h"
#include "ptx/load.h"
#include "sm90/tile.h"

namespace llm_kernels::attention {

// kCount rows that a warp copies. Eight lanes take a line of 128 bytes.
template <int kCount>
class RowCopy {
 public:
  // The lanes from `first_lane` on hold the rows' offsets.
  DEVICE RowCopy(uint32_t own_offset, int first_lane) {
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      offsets_[i] = device::shuffle(own_offset, first_lane + lane() / 8 + 4 * i);
    }
  }

  // Starts to copy from `data` to the tiles' rows from `first_row` on. A row with no offset, and
  // all past a row's end, become zeros: a weight of 0 would not hide a NaN.
  template <class T, int kRows, int kLines>
  DEVICE void start(SwizzledTile<T, kRows> (&lines)[kLines], int first_row, const RowMap& map,
                    const char* data) const {
    const int byte = lane() % 8 * 16, row = first_row + lane() / 8;
    char* first = const_cast<char*>(data) + byte;
    hold(first);  // so that an address is one instruction
    // The swizzle repeats after eight rows.
    char* const places[] = {
        reinterpret_cast<char*>(&lines[0].at(row, byte / sizeof(T))),
        reinterpret_cast<char*>(&lines[0].at(row + 4 * (kCount > 4), byte / sizeof(T)))};
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      const char* from = first + uint64_t{offsets_[i]} * map.unit;
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        const uint32_t limit = byte + line * kSwizzleBytes < map.row_bytes ? RowMap::kNone : 0;
        cp_async_in_line(places[i % 2] + (line * kRows + i / 2 * 8) * kSwizzleBytes,
                         from + line * kSwizzleBytes, offsets_[i] < limit);
      }
    }
  }

 private:
  uint32_t offsets_[kCount / 4];
};

// The plan decides which entries of the table are read. This spares those a second trip to DRAM.
DEVICE void prefetch_table(const Batch& batch) {
  constexpr int kEntriesPerSector = 8;
  const AttentionArgs& args = batch.args;
  const uint32_t sequence = uint32_t(device::block()) % uint32_t(args.sequences);
  const int32_t column = device::thread() * kEntriesPerSector;
  if (column < int32_t(args.max_pages))
    prefetch_l2(entry(args.block_table, sequence, column).words);
}

}  // namespace llm_kernels::attention
