// Finds the rows of the paged cache.
#pragma once

#include "portable/attention/work.h"

namespace llm_kernels::attention {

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

}  // namespace llm_kernels::attention
