// Threads take tiles of the output. A token's slots are streamed side by side, summed in registers.
#include "dispatch.h"
#include "launch/moe.h"
#include "simd/simd.h"
#include "threads.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {
namespace {

// Slots read in one pass. A token with more carries its sums from pass to pass in fp32.
constexpr int kSlots = 16;

bool is_read(const MoeSumArgs& args, int64_t token, int64_t slot) {
  if (!args.topk_ids.data) return true;
  const int64_t id = index_at(args.topk_ids, token, slot);
  if (!args.expert_map.data) return id >= 0;
  return in_range(id, args.experts) && index_at(args.expert_map, id) >= 0;
}

template <class T>
void sum_token(const MoeSumArgs& args, int64_t token, const Tile& tile) {
  const int64_t stride = args.column_stride;
  const int64_t start = token * args.token_stride + tile.first_column * stride;
  const float scale = args.scale;
  T* out = row_of<T>(args.out, token) + tile.first_column;
  float carried[kTileColumns];
  int64_t slot = 0;
  do {
    const bool first_pass = slot == 0;
    const T* rows[kSlots];
    int live = 0;
    for (; slot < args.k && live < kSlots; ++slot) {
      if (!is_read(args, token, slot)) continue;
      rows[live++] = static_cast<const T*>(args.input) + start + slot * args.slot_stride;
    }
    const bool last_pass = slot == args.k;
    for_lanes(tile.columns, [&](int64_t i, auto count) {
      F32 sum = first_pass ? F32{} : load(carried + i);
      for (int j = 0; j < live; ++j) sum += load(Strided<const T>{rows[j], stride}, i, count);
      last_pass ? store(out + i, sum * scale, count) : store(carried + i, sum);
    });
  } while (slot < args.k);
}

}  // namespace

template <>
void run(const MoeSumArgs& args, Context&) {
  parallel_tiles(args.tokens, args.hidden, most(args.k / 2, 1), [&](const Tile& tile) {
    with_type(args.type, [&](auto element) {
      for (int64_t token = tile.first_row; token < tile.end_row; ++token) {
        sum_token<decltype(element)>(args, token, tile);
      }
    });
  });
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
