// Finds the rows of the paged cache and of the query, and copies them into shared memory.
#pragma once

#include "attention/plan.h"
#include "ptx/load.h"
#include "sm90/tile.h"

namespace llm_kernels {

// One key of a sequence. Making it starts the load from the table, which only its use waits for.
class PagedKey {
 public:
  PagedKey() = default;

  DEVICE PagedKey(const Batch& batch, const Work& work, int32_t key, bool wanted) {
    const auto [column, row] = batch.page_size.divide(key);
    row_ = row;
    low_ = -1, high_ = 0;
    if (!wanted || key < work.keys.first || key >= work.keys.end) return;
    const IndexEntry page = entry(batch.args.block_table, work.sequence, column);
    low_ = page.words[0];
    if (page.wide) high_ = page.words[1];
  }

  DEVICE bool present(const Batch& batch) const {
    return high_ == 0 && uint32_t(low_) < uint32_t(batch.args.cache.pages);
  }

  // Null unless it is present.
  DEVICE const char* address(const Batch& batch, const PagedHeads& cache, int32_t kv_head,
                             int item_bytes) const {
    const int64_t offset =
        low_ * cache.page_stride + row_ * cache.row_stride + kv_head * cache.head_stride;
    return present(batch) ? static_cast<const char*>(cache.data) + offset * item_bytes : nullptr;
  }

 private:
  int32_t low_, high_, row_;
};

// Of 16-bit heads.
DEVICE char* address_of(const TokenHeads& heads, Work::Row row) {
  return static_cast<char*>(heads.data) +
         2 * (row.token * heads.token_stride + row.head * heads.head_stride);
}

// Null past the tile's rows.
DEVICE const char* query_address(const Batch& batch, const Work& work, int row) {
  return row < work.rows ? address_of(batch.args.query, work.row(batch, row)) : nullptr;
}

DEVICE const char* address_from_lane(const char* own, int source) {
  const uint64_t bits = reinterpret_cast<uint64_t>(own);
  return reinterpret_cast<const char*>(uint64_t{device::shuffle(uint32_t(bits >> 32), source)}
                                           << 32 |
                                       device::shuffle(uint32_t(bits), source));
}

// A warp starts to copy kCount rows, whose addresses the lanes from `first_lane` on hold, to the
// tiles' rows from `first_row` on. Eight lanes take a line of 128 bytes. A null row, and all past
// a row's `bytes`, become zeros: a weight of 0 would not hide a NaN.
template <int kCount, class T, int kRows, int kLines>
DEVICE void copy_rows(SwizzledTile<T, kRows> (&lines)[kLines], int first_row, const char* own,
                      int first_lane, int bytes) {
  const int byte = lane() % 8 * 16;
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const int row = i + lane() / 8;
    const char* from = address_from_lane(own, first_lane + row);
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      const int offset = line * kSwizzleBytes + byte;
      cp_async_in_line(&lines[line].at(first_row + row, byte / sizeof(T)), from + offset,
                       from && offset < bytes);
    }
  }
}

// The lengths decide which entries of the table are read. This spares those a second trip to DRAM.
DEVICE void prefetch_table(const AttentionArgs& args) {
  constexpr int kEntriesPerSector = 8;
  const int64_t column = device::thread() * kEntriesPerSector;
  if (device::block() < args.sequences && column < args.max_pages) {
    prefetch_l2(entry(args.block_table, device::block(), column).words);
  }
}

}  // namespace llm_kernels
