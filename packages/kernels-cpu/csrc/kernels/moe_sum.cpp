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

float weight_of(const MoeSumArgs&, int64_t, int64_t) { return 1; }

float weight_of(const WeightedSumArgs& args, int64_t token, int64_t slot) {
  float weight[kLanes];
  const Matrix weights{const_cast<void*>(args.weights), args.weights_token_stride};
  widen(weight, weights, args.weights_type, token, slot * args.weights_slot_stride, 1);
  return weight[0];
}

template <class T, bool kWeighted, class Args>
void sum_token(const Args& args, int64_t token, const Tile& tile) {
  const int64_t stride = args.column_stride;
  const int64_t start = token * args.token_stride + tile.first_column * stride;
  const float scale = args.scale;
  T* out = row_of<T>(args.out, token) + tile.first_column;
  float carried[kTileColumns];
  int64_t slot = 0;
  do {
    const bool first_pass = slot == 0;
    const T* rows[kSlots];
    float weights[kSlots];
    int live = 0;
    for (; slot < args.k && live < kSlots; ++slot) {
      if (!is_read(args, token, slot)) continue;
      weights[live] = weight_of(args, token, slot);
      rows[live++] = static_cast<const T*>(args.input) + start + slot * args.slot_stride;
    }
    const bool last_pass = slot == args.k;
    for_lanes(tile.columns, [&](int64_t i, auto count) {
      F32 sum = first_pass ? F32{} : load(carried + i);
      for (int j = 0; j < live; ++j) {
        const F32 values = load(Strided<const T>{rows[j], stride}, i, count);
        sum += kWeighted ? values * weights[j] : values;
      }
      last_pass ? store(out + i, sum * scale, count) : store(carried + i, sum);
    });
  } while (slot < args.k);
}

template <bool kWeighted, class Args>
void sum_tiles(const Args& args) {
  parallel_tiles(args.tokens, args.hidden, max(args.k / 2, 1), [&](const Tile& tile) {
    with_type(args.type, [&](auto element) {
      for (int64_t token = tile.first_row; token < tile.end_row; ++token) {
        sum_token<decltype(element), kWeighted>(args, token, tile);
      }
    });
  });
}

}  // namespace

template <>
void run(const MoeSumArgs& args, Context&) {
  sum_tiles<false>(args);
}

template <>
void run(const WeightedSumArgs& args, Context&) {
  sum_tiles<true>(args);
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA

LLM_KERNELS_LAUNCH(MoeSumArgs)
LLM_KERNELS_LAUNCH(WeightedSumArgs)
