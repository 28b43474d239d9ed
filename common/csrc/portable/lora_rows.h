// Which adapter a row uses.
#pragma once

#include "launch/lora.h"
#include "portable/collective.h"
#include "portable/indexing.h"

namespace llm_kernels {

constexpr int kMaxGroupedAdapters = 255;  // whose tokens a block can count for itself

// Kernels scan up to 128 segments for themselves. Many short ones are better served by token too,
// since that groups the rows of one adapter, unless grouping takes one more launch.
inline bool needs_spreading(const LoraRows& rows) {
  const bool short_segments =
      rows.segments > 32 && rows.tokens < 8 * rows.segments && rows.adapters <= kMaxGroupedAdapters;
  return rows.segmented && (rows.segments > 128 || short_segments);
}

// The rows as kernels take them. Spreading writes an index per token to scratch, in one launch.
LoraRows prepared(const LoraRows& rows, Context& context);

// The segment that each lane holds, of a warp's worth. One more segment than the caller gave, with
// no adapter, takes all remaining rows.
struct SegmentLanes {
  int32_t begin, end, adapter;

  // Where the lanes read the segments from `first` on.
  struct Entries {
    IndexEntry length, index;
    bool given;
  };

  static DEVICE Entries entries(const LoraRows& rows, int64_t first) {
    const int64_t segment = first + lane();
    return {entry(rows.seq_lens, segment), entry(rows.indices, segment), segment < rows.segments};
  }

  DEVICE SegmentLanes(const LoraRows& rows, const Entries& entries, int32_t first_row) {
    const int32_t room = int32_t(rows.tokens) - first_row;
    int64_t length = room, index = -1;
    if (entries.given) length = entries.length.read(), index = entries.index.read();
    adapter = or_none(index, int32_t(rows.adapters));
    end = first_row + warp_scan(int32_t(clamp<int64_t>(length, 0, room)), room);
    const int32_t previous = device::shuffle_up(end, 1);
    begin = lane() == 0 ? first_row : previous;
  }
};

// Finds the adapter of a row, or -1. A whole warp asks for the same row.
struct AdapterQuery {
  int32_t row;
  IndexEntry own;  // unless the rows are segmented

  DEVICE AdapterQuery(const LoraRows& rows, int32_t row)
      : row(row), own(entry(rows.indices, row)) {}

  DEVICE int32_t answer(const LoraRows& rows) const {
    if (!rows.segmented) return or_none(own.read(), int32_t(rows.adapters));
#pragma unroll 1
    for (int32_t first = 0, first_row = 0;; first += device::kWarp) {
      const SegmentLanes segments(rows, SegmentLanes::entries(rows, first), first_row);
      if (const device::LaneMask later = device::ballot(row < segments.end)) {
        return device::shuffle(segments.adapter, device::first_lane(later));
      }
      first_row = last_lane(segments.end);
    }
  }
};

}  // namespace llm_kernels
