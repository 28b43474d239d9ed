// Divides a call of attention into work, on the device, from the lengths.
//
// A row is one query on one head. The rows of a sequence that share a kv head, query by query, are
// cut into tiles, and a tile walks its keys in steps that start at multiples of the step's size. A
// tile with more than its share of all steps is split into parts, which are merged afterwards.
#pragma once

#include "launch/attention.h"
#include "portable/indexing.h"
#include "ptx/barrier.h"

namespace llm_kernels {

struct KeyRange {
  int32_t first, end;
};

// The call, and how one kernel divides it.
struct Batch {
  AttentionArgs args;
  Divisor group, page_size;
  int32_t capacity;                  // the keys that a row of the table can name
  int32_t min_queries, max_queries;  // the kernel leaves other sequences to another
  int32_t tile_log, step_log;        // of the rows in a tile and the keys in a step
  int32_t min_part_steps;
  Divisor slots;    // blocks that run at once. Split tiles have at most this many parts in all
  int32_t l2_keys;  // keys of one kv head, with their values, that stay in L2

  // What the queries at these positions see of a sequence's keys.
  DEVICE KeyRange seen(int32_t first_position, int32_t last_position, int32_t length) const {
    const int32_t window = int32_t(args.window), stored = min(length, capacity);
    if (!args.causal) return {0, stored};
    const int32_t end = clamp(last_position + 1, 0, stored);
    return {min(first_position >= window ? first_position - window + 1 : 0, end), end};
  }
};

// One part of one tile.
struct alignas(16) Work {
  int32_t rows;  // 0 if there is no such work
  int32_t first_row, sequence, kv_head;
  int32_t first_token, first_position, length;  // of the sequence
  KeyRange keys;                                // that any row of the tile sees
  int32_t first_step, end_step;                 // at least one
  int32_t part, parts;
  int32_t slot;  // of a split tile's partial result. Those of its parts lie kv_heads apart

  struct Row {
    int32_t token, head;
  };

  DEVICE Row row(const Batch& batch, int row) const {
    const auto [query, member] = batch.group.divide(first_row + row);
    return {first_token + query, kv_head * int32_t(batch.group.value()) + member};
  }

  DEVICE KeyRange seen_by(const Batch& batch, int row) const {
    const int32_t position =
        first_position + batch.group.divide(first_row + min(row, rows - 1)).whole;
    return batch.seen(position, position, length);
  }
};

// A sequence's tokens. Those ahead of the first sequence and behind the last are two more
// sequences, -1 and `sequences`, that have no keys.
struct Sequence {
  int32_t index, first_token, end_token, length;

  // Its end as given, which may still lie ahead of its start.
  static DEVICE Sequence read(const AttentionArgs& args, int32_t index) {
    int64_t end = index + 1, length = 0;
    if (index < args.sequences) {
      if (args.query_starts.data) end = llm_kernels::read(args.query_starts, index + 1);
      if (index >= 0) length = llm_kernels::read(args.seq_lens, index);
    } else {
      end = args.tokens;
    }
    return {index, 0, int32_t(clamp<int64_t>(end, 0, args.tokens)),
            int32_t(clamp<int64_t>(length, 0, INT32_MAX))};
  }

  DEVICE Sequence from(int32_t token) const {
    return {index, token, max(end_token, token), length};
  }

  DEVICE int32_t rows(const Batch& batch) const {
    const int32_t queries = end_token - first_token;
    const bool taken = batch.min_queries <= queries && queries <= batch.max_queries;
    return taken ? queries * int32_t(batch.group.value()) : 0;
  }

  DEVICE int32_t tiles(const Batch& batch) const {
    return (rows(batch) + (1 << batch.tile_log) - 1) >> batch.tile_log;
  }

  // The steps of its middle query.
  DEVICE uint32_t mean_steps(const Batch& batch) const {
    const int32_t position = length - 1 - (end_token - first_token) / 2;
    const KeyRange keys = batch.seen(position, position, length);
    return max((keys.end - keys.first + (1 << batch.step_log) - 1) >> batch.step_log, 1);
  }

  DEVICE Work work(const Batch& batch, int tile, int kv_head, int part, int parts, int slot) const {
    const int32_t first_row = tile << batch.tile_log;
    const int32_t count = min(rows(batch) - first_row, 1 << batch.tile_log);
    const int32_t position = length - (end_token - first_token);
    const KeyRange keys =
        batch.seen(position + batch.group.divide(first_row).whole,
                   position + batch.group.divide(first_row + max(count, 1) - 1).whole, length);
    const int32_t first = keys.first >> batch.step_log;
    const uint32_t steps = ((keys.end + (1 << batch.step_log) - 1) >> batch.step_log) - first;
    const int32_t each = steps / uint32_t(parts), longer = steps % uint32_t(parts);
    // A part with no steps of its own gets the one behind the keys.
    const int32_t own = first + part * each + min(part, longer);
    return {count,    first_row, index, kv_head, first_token,
            position, length,    keys,  own,     own + max(each + (part < longer), 1),
            part,     parts,     slot};
  }
};

// Numbers the work: first the parts of split tiles, whose number is their slot, and then whole
// tiles. It lives in shared memory. The block's first kThreads threads make all calls together,
// and each keeps a run of sequences.
template <int kThreads>
class Plan {
 public:
  DEVICE void make(const Batch& batch) {
    const int own = device::thread();
    uint32_t last_end = 0;
    firsts_[own] = Sequence::read(batch.args, first_of_run(batch));
    each_in_run(batch, [&](const Sequence& sequence) { last_end = sequence.end_token; });
    const auto latest = [](uint32_t a, uint32_t b) { return max(a, b); };
    firsts_[own] = firsts_[own].from(scan(0, last_end, latest).before);

    const uint32_t kv_heads = batch.args.cache.kv_heads;
    const auto add = [](uint64_t a, uint64_t b) { return a + b; };
    uint64_t steps = 0;
    each_in_run(batch, [&](const Sequence& sequence) {
      steps += uint64_t{sequence.tiles(batch) * kv_heads} * sequence.mean_steps(batch);
    });
    const int64_t all_steps = scan(1, steps, add).all;
    const int64_t share = batch.slots.divide(all_steps + batch.slots.value() - 1).whole;
    const uint32_t part_steps = clamp<int64_t>(share, batch.min_part_steps, INT32_MAX);

    uint64_t counts = 0;  // of parts in the low word, and of whole tiles in the high
    each_in_run(batch, [&](const Sequence& sequence) {
      const uint32_t parts = parts_of(batch, sequence, part_steps);
      counts += uint64_t{sequence.tiles(batch) * kv_heads * parts} << (parts > 1 ? 0 : 32);
    });
    if (own == 0) part_steps_ = part_steps;
    const auto [before, all] = scan(2, counts, add);
    before_[own] = before;
    if (own == 0) before_[kThreads] = all;
    sync();
  }

  DEVICE int32_t part_count() const { return int32_t(before_[kThreads]); }
  DEVICE int32_t count() const { return part_count() + int32_t(before_[kThreads] >> 32); }

  // Writes to shared memory, and ends in a barrier.
  DEVICE void find(const Batch& batch, int32_t number, Work& work) const {
    const bool split = number < part_count();
    const auto first_number = [&](int thread) {
      return split ? int32_t(before_[thread]) : part_count() + int32_t(before_[thread] >> 32);
    };
    uint32_t rest = number - first_number(device::thread());
    if (number >= count()) {
      if (device::thread() == 0) work.rows = 0;
    } else if (int32_t(rest) >= 0 && number < first_number(device::thread() + 1)) {
      each_in_run(batch, [&](const Sequence& sequence) {
        const uint32_t parts = parts_of(batch, sequence, part_steps_);
        if (split != (parts > 1)) return;
        const uint32_t own = sequence.tiles(batch) * parts * uint32_t(batch.args.cache.kv_heads);
        if (rest < own) work = work_in(batch, sequence, parts, rest, number);
        rest -= own;
      });
    }
    sync();
  }

  static DEVICE void sync() { named_barrier_sync(kBarrier, kThreads); }
  static constexpr int kBarrier = 1;

 private:
  static constexpr int kWarps = kThreads / device::kWarp;

  template <class T>
  struct Scan {
    T before, all;
  };

  static DEVICE int32_t run(const Batch& batch) {
    return (uint32_t(batch.args.sequences) + 2 + kThreads - 1) / kThreads;
  }
  static DEVICE int32_t first_of_run(const Batch& batch) {
    return device::thread() * run(batch) - 1;
  }

  static DEVICE uint32_t parts_of(const Batch& batch, const Sequence& sequence,
                                  uint32_t part_steps) {
    const uint32_t steps = sequence.mean_steps(batch);
    return steps / 2 < part_steps ? 1 : steps / part_steps;
  }

  // Later tiles see more keys, so they go first. Whole tiles take as many kv heads at a time as
  // L2 holds.
  static DEVICE Work work_in(const Batch& batch, const Sequence& sequence, uint32_t parts,
                             uint32_t number, int slot) {
    const uint32_t tiles = sequence.tiles(batch);
    uint32_t heads = batch.args.cache.kv_heads, first_head = 0;
    if (parts == 1 && tiles > 1) {
      const uint32_t at_once = clamp(batch.l2_keys / uint32_t(max(sequence.length, 1)), 1u, heads);
      first_head = number / (tiles * at_once) * at_once;
      number -= first_head * tiles;
      heads = min(at_once, heads - first_head);
    }
    const uint32_t rank = number / heads;
    return sequence.work(batch, tiles - 1 - rank / parts, first_head + number % heads, rank % parts,
                         parts, slot);
  }

  template <class Visit>
  DEVICE void each_in_run(const Batch& batch, Visit visit) const {
    const int32_t first = first_of_run(batch);
    const int32_t end = min(first + run(batch), int32_t(batch.args.sequences) + 1);
    Sequence sequence = firsts_[device::thread()];
#pragma unroll 1
    for (int32_t index = first; index < end; ++index) {
      if (index > first) sequence = Sequence::read(batch.args, index).from(sequence.end_token);
      visit(sequence);
    }
  }

  // Folds the values of the threads ahead of this one, and of all. Each call has its own `turn`.
  template <class T, class Fold>
  DEVICE Scan<T> scan(int turn, T value, Fold fold) {
    const auto from_below = [](T own, int by) {
      T other = device::shuffle_up(uint32_t(own), by);
      if constexpr (sizeof(T) == 8) other |= T{device::shuffle_up(uint32_t(own >> 32), by)} << 32;
      return lane() >= by ? other : 0;
    };
#pragma unroll
    for (int by = 1; by < device::kWarp; by *= 2) value = fold(value, from_below(value, by));
    if (lane() == device::kWarp - 1) warp_totals_[turn][warp()] = value;
    Scan<T> result{from_below(value, 1), 0};
    sync();
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      const T total = T(warp_totals_[turn][i]);
      result = {fold(result.before, i < warp() ? total : 0), fold(result.all, total)};
    }
    return result;
  }

  Sequence firsts_[kThreads];
  uint64_t before_[kThreads + 1], warp_totals_[3][kWarps];
  uint32_t part_steps_;
};

}  // namespace llm_kernels
