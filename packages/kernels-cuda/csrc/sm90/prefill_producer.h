// The warpgroup that finds the work, and copies its queries, keys and values into shared memory.
#pragma once

#include "attention/rows.h"
#include "ptx/convert.h"
#include "sm90/prefill_shared.h"

namespace llm_kernels::attention {

// Each lane looks up one key. The copies are cp.async, which serves any page size and puts zeros in
// the place of unwritten rows; on an H200, TMA for whole pages gains only 1 to 5%. An fp8 cache
// passes through registers, to be widened.
template <class Shared, bool kFp8>
class PrefillProducer {
 public:
  DEVICE PrefillProducer(const Batch& batch, Shared& shared) : batch_(batch), shared_(shared) {}

  // `counter` counts the works taken after each block's first.
  DEVICE void run(const Survey& survey, int32_t* counter) {
    Plan<false> plan;
    StepRow owed;  // whose values are still to be sent
#pragma unroll 1
    for (unsigned n = 0, number = device::block();; ++n) {
      const Work work = plan.find(batch_, survey, number);
      const IndexEntry pages = entry(batch_.args.block_table, work.sequence, 0);
      PagedKey next(batch_, pages,
                    work.first_step * kKeys + warp() * kWarpKeys + lane() % kWarpKeys);
      send_queries(work, shared_.tiles[n % Shared::kTiles]);
      if (work.rows == 0) break;

      // Each step's keys are followed by the values of the step before, as the consumers use them.
      int32_t taken = 0;
#pragma unroll 1
      for (int step = work.first_step, last = false; !last;) {
        const PagedKey key = next;
        next = PagedKey(batch_, pages, key.key + work.parts * kKeys);
        last = (step += work.parts) >= work.end_step;
        if (last && device::thread() == 0) {
          Pairing{true}.second_awaits_first();
          taken = atomicAdd(counter, 1);
        }
        const StepRow row = send_keys(work, key);
        send_values(owed);
        owed = row;
      }
      if (device::thread() == 0) shared_.next_work[n % 2] = device::blocks() + taken;
      named_barrier_sync(kSurveyBarrier, kWarpgroup);
      number = shared_.next_work[n % 2];
    }
    // The consumers wait for one more stage of keys.
    shared_.keys.await_empty(key_at_);
    shared_.keys.commit(key_at_);
    send_values(owed);
    cp_async_commit();
    cp_async_wait<0>();
  }

 private:
  using T = typename Shared::T;
  using KeyRing = typename Shared::KeyRing;
  static constexpr int kKeys = Shared::kKeys, kWarpKeys = kKeys / Shared::kProducerWarps;
  static constexpr int kLines = Shared::kLines, kItem = kFp8 ? 1 : sizeof(T);

  // The lane's row of a step, in the keys and the values alike.
  struct StepRow {
    int32_t kv_head = -1;  // negative if there is no such step
    uint32_t offset;
  };

  DEVICE void send_queries(const Work& work, typename Shared::Tile& tile) {
    const int row = device::thread();
    auto& stage = shared_.queries.await_empty(query_at_);
    if (work.rows > 0) {
      RowCopy<device::kWarp>(work.offset(batch_, batch_.queries, row), 0)
          .start(stage.lines, warp() * device::kWarp, batch_.queries, batch_.queries.data);
      tile.seen[row] = work.seen_by(batch_, row);
      tile.out_offsets[row] = work.offset(batch_, batch_.out, row);
    }
    if (row == 0) {
      tile.work = work;
      tile.score_factor = score_factor(batch_.args, work.kv_head);
      tile.value_scale = cache_scale(batch_.args.cache.values, work.kv_head);
    }
    shared_.queries.commit(query_at_);
    query_at_.advance();
  }

  DEVICE StepRow send_keys(const Work& work, const PagedKey& key) {
    const bool present = key.is_in(batch_, work.any);
    const uint32_t bits = device::ballot(present);
    const bool masked = device::ballot(!key.is_in(batch_, work.all));
    const StepRow row{work.kv_head, key.offset(batch_.keys, present)};
    copy(shared_.keys, key_at_, row, batch_.keys, batch_.args.cache.keys);
    if (lane() == 0) {
      using Quarter = std::conditional_t<kWarpKeys == 32, uint32_t, uint16_t>;
      auto& contents = shared_.contents[key_at_.stage];
      reinterpret_cast<Quarter*>(contents.present)[warp()] = bits;
      reinterpret_cast<uint8_t*>(&contents.masked)[warp()] = masked;
    }
    shared_.keys.commit(key_at_);
    key_at_.advance();
    return row;
  }

  DEVICE void send_values(StepRow row) {
    if (row.kv_head < 0) return;
    copy(shared_.values, value_at_, row, batch_.values, batch_.args.cache.values);
    shared_.values.commit(value_at_);
    value_at_.advance();
  }

  static DEVICE void copy(KeyRing& ring, typename KeyRing::Cursor at, StepRow row,
                          const RowMap& map, const PagedHeads& cache) {
    const char* head = head_of<kItem>(cache, row.kv_head);
    if constexpr (kFp8) {
      widen(ring, at, map, head, row.offset);
    } else {
      const RowCopy<kWarpKeys> rows(row.offset, 0);
      rows.start(ring.await_empty(at).lines, warp() * kWarpKeys, map, head);
    }
  }

  // A lane takes 16 codes at a time, and loads them all before the stage is free.
  static DEVICE void widen(KeyRing& ring, typename KeyRing::Cursor at, const RowMap& map,
                           const char* head, uint32_t own_offset) {
    constexpr int kRowLanes = 4 * kLines, kRowsAtOnce = device::kWarp / kRowLanes;
    constexpr int kLoads = kWarpKeys / kRowsAtOnce;
    const int row = lane() / kRowLanes, channel = lane() % kRowLanes * 16;
    const uint32_t limit = channel < map.row_bytes ? RowMap::kNone : 0;
    Pack<T, 8> codes[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint32_t offset = device::shuffle(own_offset, row + i * kRowsAtOnce);
      const char* from = head + channel + uint64_t{offset} * map.unit;
      if (offset < limit) codes[i] = load_once(reinterpret_cast<const T*>(from));
    }
    auto& line = ring.await_empty(at).lines[channel / 64];
    // Lanes of odd lines store their halves in the other order, which keeps them on other banks.
    const int swap = channel / 64 % 2;
#pragma unroll
    for (int i = 0; i < 2 * kLoads; ++i) {
      const int half = i % 2 ^ swap;
      const uint32_t* words = codes[i / 2].words;
      const uint32_t low = half ? words[2] : words[0], high = half ? words[3] : words[1];
      const Pack<T, 8> wide{
          {widen_pair(low), widen_pair(low >> 16), widen_pair(high), widen_pair(high >> 16)}};
      const int own_row = i / 2 * kRowsAtOnce + row;
      T* first = &line.at(own_row % 8, channel % 64 + 8 * half);
      reinterpret_cast<Pack<T, 8>&>(
          first[(warp() * kWarpKeys + i / 2 * kRowsAtOnce / 8 * 8) * 64]) = wide;
    }
  }

  static DEVICE uint32_t widen_pair(uint32_t codes) {
    const Pack<F16, 2> pair{{widen_e4m3x2(codes)}};
    if constexpr (std::is_same_v<T, F16>) return pair.words[0];
    return __byte_perm(device::bits_of(pair[0]), device::bits_of(pair[1]), 0x7632);
  }

  const Batch& batch_;
  Shared& shared_;
  typename Shared::QueryRing::Cursor query_at_;
  typename KeyRing::Cursor key_at_, value_at_;
};

}  // namespace llm_kernels::attention
