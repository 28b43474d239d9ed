// How attention is divided among threads.
//
// A tile is some consecutive queries of one sequence, and a task is a tile on one kv head. Keys are
// summed in spans that start at fixed positions, and the spans' sums are merged in order. So a tile
// that would keep the other threads waiting can have a task for each span, with the same bits.
#pragma once

#include "launch/attention.h"

namespace llm_kernels::cpu {

constexpr int64_t kSpanKeys = 512;

// Positions in a sequence, from `first` to before `end`.
struct KeyRange {
  int64_t first, end;
};

struct QueryTile {
  int64_t sequence, first_token, tokens;
  int64_t position;  // of the first token; negative if the sequence has more queries than keys
  int64_t keys;      // those of the sequence that the table has room for
  int64_t first_span, spans;
  int64_t first_task;
  int64_t first_partial;  // where a split tile keeps its spans' rows, or -1
};

struct AttentionPlan {
  const QueryTile* tiles;  // and one more, whose first_task is the number of tasks
  int64_t tile_count;
  int64_t max_rows;      // queries times the heads of a group, in any tile
  int64_t partial_rows;  // of all split tiles
  int64_t threads;
};

// The keys that a tile's `query` sees. The range may be empty, or reversed.
KeyRange visible_keys(const AttentionArgs& args, const QueryTile& tile, int64_t query);

AttentionPlan plan_attention(const AttentionArgs& args, Context& context);

}  // namespace llm_kernels::cpu
