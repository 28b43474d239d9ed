#include "portable/attention/batch.h"

#include <numeric>

namespace llm_kernels::attention {
namespace {

// The kernels count rows, tiles and keys in 32 bits, with room to round them up.
constexpr int64_t kMaxCount = 1 << 28;

// Outside these, cap_scores() loses its range or its precision.
constexpr float kMinSoftcap = 0x1p-20f, kMaxSoftcap = 0x1p10f;

// Hopper's L2 has two halves of 25 MB, and both hold what all SMs read.
constexpr int kL2Bytes = 20 << 20;

struct Dimension {
  int64_t size, stride;
};

// None unless all rows are aligned to 16 bytes, and lie within 2^32 units.
std::optional<RowMap> map_rows(void* data, int item, Dimension outer, Dimension inner,
                               int64_t size) {
  const auto bytes = [&](Dimension each) { return each.size > 1 ? each.stride * item : 0; };
  const int64_t common = std::gcd(bytes(outer), bytes(inner)), unit = common ? common : 16;
  const int64_t span = bytes(outer) * (outer.size - 1) + bytes(inner) * (inner.size - 1);
  if (!aligned(16, 1, data, unit, size * item) || max(unit, span / unit) >= RowMap::kNone)
    return {};
  return RowMap{static_cast<char*>(data), uint32_t(bytes(outer) / unit),
                uint32_t(bytes(inner) / unit), uint32_t(unit), int32_t(size * item)};
}

}  // namespace

std::optional<Batch> make_batch(const AttentionArgs& args) {
  const KvCache& cache = args.cache;
  const int item = cache.quantised ? 1 : 2;
  const int64_t capacity = args.max_pages * cache.page_size;
  const auto map_cache = [&](const PagedHeads& heads) -> std::optional<RowMap> {
    if (cache.kv_heads > 1 && !aligned(16, item, nullptr, heads.head_stride)) return {};
    return map_rows(heads.data, item, {cache.pages, heads.page_stride},
                    {cache.page_size, heads.row_stride}, heads.size);
  };
  const auto map_tokens = [&](const TokenHeads& heads, int64_t size) {
    return map_rows(heads.data, 2, {args.tokens, heads.token_stride},
                    {args.heads, heads.head_stride}, size);
  };
  const auto keys = map_cache(cache.keys), values = map_cache(cache.values);
  const auto queries = map_tokens(args.query, cache.keys.size);
  const auto out = map_tokens(args.out, cache.values.size);
  const bool suits =
      keys && values && keys->outer_stride == values->outer_stride &&
      keys->inner_stride == values->inner_stride && queries && out && args.type != Float::f32 &&
      cache.values.size <= kMaxWideSize &&
      (args.softcap == 0 || (kMinSoftcap <= args.softcap && args.softcap <= kMaxSoftcap)) &&
      args.tokens * args.heads < kMaxCount && args.sequences * cache.kv_heads < kMaxCount &&
      args.sequences > 0 && capacity > 0 && capacity < kMaxCount && cache.pages <= INT32_MAX &&
      args.block_table.column_stride < kMaxCount;
  if (!suits) return {};
  Batch batch{};
  batch.group = Divisor(args.heads / cache.kv_heads);
  batch.page_size = Divisor(cache.page_size), batch.kv_heads = Divisor(cache.kv_heads);
  batch.capacity = int32_t(capacity), batch.min_queries = 1, batch.max_queries = INT32_MAX;
  batch.keys = *keys, batch.values = *values, batch.queries = *queries, batch.out = *out;
  batch.column_words = uint32_t(args.block_table.column_stride << int(args.block_table.wide));
  batch.args = args;
  return batch;
}

Partials tile_batch(Batch& batch, const Tiling& tiling, Context& context) {
  batch.tile_log = ceil_log2(tiling.tile_rows), batch.step_log = ceil_log2(tiling.step_keys);
  batch.fixed_parts = tiling.fixed_parts;
  batch.slots = Divisor(tiling.slots);

  // As many kv heads take turns as L2 would hold of the longest sequence.
  const int64_t head_bytes =
      int64_t{batch.capacity} * (batch.keys.row_bytes + batch.values.row_bytes);
  for (int run = 2; batch.kv_heads.value() % run == 0 && run * head_bytes <= kL2Bytes; run *= 2) {
    ++batch.head_run_log;
  }

  // A table or a window may be too short for any tile to be split, which saves the merge's launch.
  const int64_t max_steps =
      ceil_div(min<int64_t>(batch.capacity, batch.args.window), tiling.step_keys);
  batch.min_part_steps = max(tiling.min_part_keys / tiling.step_keys, 1);
  if (context.batch_invariant || max_steps < 2 * batch.min_part_steps ||
      max_steps <= kFreeFixedSteps * tiling.fixed_parts) {
    batch.min_part_steps = INT32_MAX;
    return {};
  }
  const int64_t rows = tiling.slots * tiling.tile_rows, sums = rows * batch.args.cache.values.size;
  auto* memory = static_cast<float*>(context.scratch(sums * sizeof(float) + rows * sizeof(Mass)));
  return {memory, reinterpret_cast<Mass*>(memory + sums)};
}

int64_t count_blocks(const Batch& batch, const Partials& partials, int64_t fixed) {
  const int64_t queries = min(batch.args.tokens, batch.args.sequences * batch.max_queries);
  const int64_t slots = batch.slots.value();
  const int64_t tiles =
      min(ceil_div(queries * batch.args.heads, 1 << batch.tile_log), kMaxWaves * slots);
  return max<int64_t>(max(fixed, tiles), partials.sums ? slots : 1);
}

void launch_by_height(const Batch& batch, Launch decode, Launch prefill, Context& context) {
  const AttentionArgs& args = batch.args;
  // These are guesses. A wrong one costs time, since either kernel can take any sequence.
  const int64_t others = args.sequences - 1;
  const int64_t longest = !args.query_starts.data ? 1
                          : args.max_query_len    ? args.max_query_len
                                                  : max<int64_t>(args.tokens - others, 1);
  const int64_t shortest = max<int64_t>(args.tokens - others * longest, 1);
  const int32_t decode_queries = kDecodeRows / batch.group.value();
  if (context.batch_invariant || min(shortest, longest) > decode_queries) {
    prefill(batch, context);
  } else if (longest <= decode_queries) {
    decode(batch, context);
  } else {
    Batch tall = batch, low = batch;
    tall.min_queries = decode_queries + 1, low.max_queries = decode_queries;
    prefill(tall, context);
    decode(low, context);
  }
}

}  // namespace llm_kernels::attention
