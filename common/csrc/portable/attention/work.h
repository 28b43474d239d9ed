// The units of work in a call of attention.
//
// A row is one query on one head. The rows of a sequence that share a kv head, query by query, are
// cut into tiles, and a tile walks its keys in steps that start at multiples of the step's size. A
// tile may be split into parts, which take the steps in turn and are merged afterwards.
#pragma once

#include "launch/attention.h"
#include "portable/indexing.h"

namespace llm_kernels::attention {

struct alignas(8) KeyRange {
  int32_t first, end;

  DEVICE bool holds(int32_t key) const { return first <= key && key < end; }

  // Bit i tells whether it holds `key + i`.
  DEVICE uint32_t bits_from(int32_t key) const {
    const auto below = [](int32_t n) { return uint32_t((uint64_t{1} << clamp(n, 0, 32)) - 1); };
    return below(end - key) & ~below(first - key);
  }
};

// A tensor's rows by 32-bit offsets, which take one shuffle and one multiplication to follow.
struct RowMap {
  static constexpr uint32_t kNone = UINT32_MAX;
  char* data;
  uint32_t outer_stride, inner_stride;  // in units
  uint32_t unit;                        // bytes
  int32_t row_bytes;

  DEVICE uint32_t offset(uint32_t outer, uint32_t inner) const {
    return outer * outer_stride + inner * inner_stride;
  }
};

// The call, and how one kernel divides it.
struct Batch {
  Divisor group, page_size, kv_heads;
  int32_t capacity;                  // the keys that a row of the table can name
  uint32_t column_words;             // the table's column stride
  int32_t min_queries, max_queries;  // the kernel leaves other sequences to another
  int32_t tile_log, step_log;        // of the rows in a tile and the keys in a step
  int32_t min_part_steps;
  int32_t fixed_parts;   // of a sequence's fixed place in the grid, or 0 if it has none
  int32_t head_run_log;  // of the kv heads whose tiles take turns
  Divisor slots;         // blocks that run at once. Split tiles have at most this many parts
  RowMap keys, values;   // by page and row. They have the same strides, each in its own unit
  RowMap queries, out;   // by token and head
  AttentionArgs args;

  // What the queries at these positions see of a sequence's keys.
  DEVICE KeyRange seen(int32_t first_position, int32_t last_position, int32_t length) const {
    const int32_t window = int32_t(args.window), stored = min(length, capacity);
    if (!args.causal) return {0, stored};
    return {first_position >= window ? min(first_position - window + 1, stored) : 0,
            clamp(last_position + 1, 0, stored)};
  }

  DEVICE int32_t steps_of(int32_t keys) const { return (keys + (1 << step_log) - 1) >> step_log; }
};

struct Row {
  int32_t token, head;
};

// One part of one tile.
struct alignas(16) Work {
  int32_t rows;  // 0 if there is no such work
  int32_t first_step, end_step, parts, part;
  int32_t slot;  // of a split tile's partial result. Those of its parts lie kv_heads apart
  int32_t sequence, kv_head;
  KeyRange any, all;  // the keys that any row sees, and those that all do
  int32_t first_row, first_token, first_position, length;  // in the sequence

  DEVICE Row row(const Batch& batch, int row) const {
    const auto [query, member] = batch.group.divide(first_row + row);
    return {first_token + query, kv_head * int32_t(batch.group.value()) + member};
  }

  // RowMap::kNone past the tile's rows.
  DEVICE uint32_t offset(const Batch& batch, const RowMap& map, int index) const {
    const Row own = row(batch, index);
    return index < rows ? map.offset(own.token, own.head) : RowMap::kNone;
  }

  DEVICE KeyRange seen_by(const Batch& batch, int row) const {
    const int32_t query = batch.group.divide(first_row + min(row, rows - 1)).whole;
    return batch.seen(first_position + query, first_position + query, length);
  }
};

// An entry of `seq_lens` or `query_starts`. Only clamped() waits for the load.
class Count {
 public:
  DEVICE Count(const Indices& indices, int32_t index) : low_(index), high_(0) {
    if (!indices.data) return;
    const IndexEntry own = entry(indices, index);
    low_ = own.words[0];
    if (own.wide) high_ = own.words[1];
  }

  DEVICE int32_t clamped(const Indices& indices, int32_t limit) const {
    const bool negative = (indices.wide ? high_ : low_) < 0;
    return negative ? 0 : high_ ? limit : int32_t(min<uint32_t>(low_, limit));
  }

 private:
  int32_t low_, high_;
};

struct Sequence {
  int32_t first_token, end_token, length;

  // As given: it may start ahead of the last one's end, or end ahead of its own start.
  static DEVICE Sequence read(const AttentionArgs& args, int32_t index) {
    const Count first(args.query_starts, index), end(args.query_starts, index + 1);
    const Count length(args.seq_lens, index);
    return {first.clamped(args.query_starts, int32_t(args.tokens)),
            end.clamped(args.query_starts, int32_t(args.tokens)),
            length.clamped(args.seq_lens, INT32_MAX)};
  }

  DEVICE Sequence of_lane(int source) const {
    const auto its = [&](int32_t value) { return int32_t(device::shuffle(value, source)); };
    return {its(first_token), its(end_token), its(length)};
  }

  DEVICE int32_t queries() const { return end_token - first_token; }

  DEVICE int32_t rows(const Batch& batch) const {
    const bool taken = batch.min_queries <= queries() && queries() <= batch.max_queries;
    return taken ? queries() * int32_t(batch.group.value()) : 0;
  }

  DEVICE int32_t tiles(const Batch& batch) const {
    return (rows(batch) + (1 << batch.tile_log) - 1) >> batch.tile_log;
  }

  // The steps of its middle query.
  DEVICE uint32_t mean_steps(const Batch& batch) const {
    const int32_t position = length - 1 - (max(queries(), 0) >> 1);
    const KeyRange keys = batch.seen(position, position, length);
    return max(batch.steps_of(keys.end - keys.first), 1);
  }

  DEVICE Work work(const Batch& batch, int index, int tile, int kv_head, int part, int parts,
                   int slot) const {
    const int32_t first_row = tile << batch.tile_log;
    const int32_t count = min(rows(batch) - first_row, 1 << batch.tile_log);
    const int32_t position = length - max(queries(), 0);
    const int32_t first = position + batch.group.divide(first_row).whole;
    const int32_t last = position + batch.group.divide(first_row + max(count, 1) - 1).whole;
    const KeyRange any = batch.seen(first, last, length), all = batch.seen(last, first, length);
    const int32_t first_step = (any.first >> batch.step_log) + part;
    return {count,    first_step, batch.steps_of(any.end),
            parts,    part,       slot,
            index,    kv_head,    any,
            all,      first_row,  first_token,
            position, length};
  }
};

}  // namespace llm_kernels::attention
