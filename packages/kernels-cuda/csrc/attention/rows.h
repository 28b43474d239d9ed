// Finds the rows of the paged cache, and copies rows into shared memory.
#pragma once

#include "attention/work.h"
#include "ptx/load.h"
#include "sm90/tile.h"

namespace llm_kernels {

// One key of a sequence. Making it starts the load from the table, which only its use waits for.
struct PagedKey {
  int32_t key, row, page, high_word;

  PagedKey() = default;

  DEVICE PagedKey(const Batch& batch, const IndexEntry& first_page, int32_t key) : key(key) {
    const auto [column, rest] = batch.page_size.divide(min(key, batch.capacity - 1));
    const int32_t* words = first_page.words + uint64_t{uint32_t(column)} * batch.column_words;
    row = rest, page = words[0], high_word = 0;
    if (first_page.wide) high_word = words[1];
  }

  DEVICE bool is_in(const Batch& batch, KeyRange keys) const {
    return keys.holds(key) && high_word == 0 && uint32_t(page) < uint32_t(batch.args.cache.pages);
  }

  DEVICE uint32_t offset(const RowMap& map, bool present) const {
    return present ? map.offset(page, row) : RowMap::kNone;
  }
};

// The address of one kv head's first row.
template <int kItemBytes>
DEVICE const char* head_of(const PagedHeads& cache, int32_t kv_head) {
  return static_cast<const char*>(cache.data) + kv_head * cache.head_stride * kItemBytes;
}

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

}  // namespace llm_kernels
