// Chooses the kernels for a call of attention, from its shapes alone.
#include "attention/kernels.h"

namespace llm_kernels {
namespace {

constexpr QueryCounts kAllSequences{0, INT32_MAX};

// The kernels count rows, tiles and keys in 32 bits, with room to round them up.
constexpr int64_t kMaxCount = 1 << 29;

// Outside these, cap_scores() loses its range or its precision.
constexpr float kMinSoftcap = 0x1p-20f, kMaxSoftcap = 0x1p10f;

// Hopper's L2 has two halves of 25 MB, and both hold what all SMs read.
constexpr int kL2Bytes = 20 << 20;

int item_bytes(const KvCache& cache) { return cache.quantised ? 1 : 2; }

bool is_latent(const KvCache& cache) {
  const PagedHeads &keys = cache.keys, &values = cache.values;
  return values.data == keys.data && values.size <= keys.size &&
         values.page_stride == keys.page_stride && values.row_stride == keys.row_stride &&
         values.head_stride == keys.head_stride;
}

bool suits_tensor_cores(const AttentionArgs& args) {
  const KvCache& cache = args.cache;
  const auto wide_cache = [&](const PagedHeads& heads) {
    return aligned(16, item_bytes(cache), heads.data, heads.page_stride, heads.row_stride,
                   heads.head_stride, heads.size);
  };
  const auto allows = [](int bytes, const TokenHeads& heads) {
    return aligned(bytes, 2, heads.data, heads.token_stride, heads.head_stride);
  };
  return args.type != Float::f32 && (!cache.quantised || cache.format == Fp8::e4m3fn) &&
         wide_cache(cache.keys) && wide_cache(cache.values) && allows(16, args.query) &&
         allows(8, args.out) && cache.values.size <= kMaxWideSize &&
         (cache.keys.size <= kMaxWideSize || is_latent(cache)) &&
         (args.softcap == 0 || (kMinSoftcap <= args.softcap && args.softcap <= kMaxSoftcap)) &&
         args.tokens * args.heads < kMaxCount && args.sequences < kMaxCount &&
         args.max_pages * cache.page_size < kMaxCount && cache.pages <= INT32_MAX;
}

}  // namespace

Batch make_batch(const AttentionArgs& args, QueryCounts queries, const Tiling& tiling,
                 const Context& context) {
  const KvCache& cache = args.cache;
  return {args,
          Divisor(args.heads / cache.kv_heads),
          Divisor(cache.page_size),
          int32_t(args.max_pages * cache.page_size),
          queries.min,
          queries.max,
          ceil_log2(tiling.tile_rows),
          ceil_log2(tiling.step_keys),
          context.batch_invariant ? INT32_MAX : max(tiling.min_part_keys / tiling.step_keys, 1),
          Divisor(tiling.slots),
          int32_t(kL2Bytes / ((cache.keys.size + cache.values.size) * item_bytes(cache)))};
}

int64_t likely_tiles(const Batch& batch) {
  const int64_t sequences = clamp<int64_t>(batch.args.sequences, 1, batch.args.tokens);
  const int64_t queries = min<int64_t>(batch.args.tokens / sequences, batch.max_queries);
  return sequences * batch.args.cache.kv_heads *
         ceil_div(queries * batch.group.value(), 1 << batch.tile_log);
}

bool launch_tuned(const AttentionArgs& args, Context& context) {
  if (!suits_tensor_cores(args)) return false;
  const KvCache& cache = args.cache;
  if (max(cache.keys.size, cache.values.size) > kMaxPrefillSize) {
    launch_wide(args, kAllSequences, is_latent(cache), context);
    return true;
  }
  const bool sm90 = launch_prefill_sm90 && device::traits(context).sm90a;
  const auto prefill = sm90 ? launch_prefill_sm90 : launch_prefill;

  // These are guesses. A wrong one costs time, since either kernel can take any sequence.
  const int64_t others = max<int64_t>(args.sequences - 1, 0);
  const int64_t longest = !args.query_starts.data ? 1
                          : args.max_query_len    ? args.max_query_len
                                                  : max<int64_t>(args.tokens - others, 1);
  const int64_t shortest = max<int64_t>(args.tokens - others * longest, 1);
  const int32_t decode_queries = kDecodeRows / (args.heads / cache.kv_heads);
  if (context.batch_invariant) {
    prefill(args, kAllSequences, context);
  } else if (longest <= decode_queries) {
    launch_decode(args, kAllSequences, context);
  } else if (shortest > decode_queries) {
    prefill(args, kAllSequences, context);
  } else {
    prefill(args, {decode_queries + 1, INT32_MAX}, context);
    launch_decode(args, {0, decode_queries}, context);
  }
  return true;
}

}  // namespace llm_kernels
