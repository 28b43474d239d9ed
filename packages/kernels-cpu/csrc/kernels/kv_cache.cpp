// Threads take tokens. The fusion runs the kernels of its steps on one token at a time, with the
// key in the thread's scratch.
#include "launch/kv_cache.h"

#include "dispatch.h"
#include "heads.h"
#include "kernels/fp8.h"
#include "launch/norm.h"
#include "launch/rotary.h"
#include "simd/simd.h"
#include "threads.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {

template <>
void run(const OffsetNormArgs& args, Context& context);
template <>
void run(const RmsNormArgs& args, Context& context);
template <>
void run(const RotaryArgs& args, Context& context);

namespace {

template <class T>
void store_heads(const WriteKvArgs& args, const TokenHeads& heads, const PagedHeads& cache,
                 int64_t token, int64_t page, int64_t row) {
  for (int64_t head = 0; cache.size && head < args.cache.kv_heads; ++head) {
    T* from = head_of<T>(heads, token, head);
    if (args.cache.quantised) {
      const Matrix codes{head_of<uint8_t>(cache, page, row, head), 0};
      const Fp8Tensors pair{codes, {from, 0}, 1, cache.size, args.type, args.cache.format};
      quantise_over(pair, 0, 0, cache.size, scale_of(cache, head));
    } else {
      __builtin_memcpy(head_of<T>(cache, page, row, head), from, cache.size * sizeof(T));
    }
  }
}

template <class T>
void store_token(const WriteKvArgs& args, const TokenHeads& key, int64_t token) {
  const KvCache& cache = args.cache;
  const int64_t slot = index_at(args.slots, token);
  if (!in_range(slot, cache.pages * cache.page_size)) return;
  const int64_t page = slot / cache.page_size, row = slot % cache.page_size;
  store_heads<T>(args, key, cache.keys, token, page, row);
  store_heads<T>(args, args.value, cache.values, token, page, row);
}

void normalise(const NormRotaryCacheArgs& args, const Heads& heads, const HeadWeight& weight,
               Context& context) {
  if (!weight.data) return;
  const Rows rows{heads.data, heads.head_stride, 0, 0};
  const RmsNormArgs norm{rows,        rows,      {},      {heads.count, 1, 1}, args.cache.keys.size,
                         weight.data, args.type, args.eps};
  if (weight.type == args.type && args.weight_offset == 0.0f) return run(norm, context);
  run(OffsetNormArgs{norm, weight.type, args.weight_offset}, context);
}

void rotate(const NormRotaryCacheArgs& args, const Heads& query, const Heads& key, int64_t token,
            Context& context) {
  int64_t position = index_at(args.positions, token);
  run(RotaryArgs{{&position, 0, 0, true},
                 1,
                 1,
                 query,
                 key,
                 args.cos_sin,
                 args.cos_sin_rows,
                 args.pairs,
                 args.type,
                 args.cos_sin_type,
                 args.neox,
                 false},
      context);
}

}  // namespace

template <>
void run(const WriteKvArgs& args, Context&) {
  const KvCache& cache = args.cache;
  with_type(args.type, [&](auto element) {
    parallel_for(args.tokens, cache.kv_heads * (cache.keys.size + cache.values.size),
                 [&](int64_t token) { store_token<decltype(element)>(args, args.key, token); });
  });
}

template <>
void run(const NormRotaryCacheArgs& args, Context& context) {
  const int64_t size = args.cache.keys.size, kv_heads = args.cache.kv_heads;
  if (size == 0) return run<WriteKvArgs>(args, context);
  with_type(args.type, [&](auto element) {
    using T = decltype(element);
    const auto body = [&](int64_t token, void* scratch) {
      const TokenHeads copy{scratch, 0, size};
      for (int64_t head = 0; head < kv_heads; ++head) {
        __builtin_memcpy(head_of<T>(copy, token, head), head_of<T>(args.key, token, head),
                         size * sizeof(T));
      }
      const Heads query{head_of<T>(args.query, token, 0), 0, 0, args.query.head_stride, args.heads};
      const Heads key{scratch, 0, 0, size, kv_heads};
      normalise(args, query, args.q_weight, context);
      normalise(args, key, args.k_weight, context);
      rotate(args, query, key, token, context);
      store_token<T>(args, copy, token);
    };
    const int64_t cost = 2 * (args.heads + kv_heads) * size;
    parallel_with_scratch(args.tokens, cost, max(kv_heads, 1) * size * sizeof(T), context, body);
  });
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA

LLM_KERNELS_LAUNCH(WriteKvArgs)
LLM_KERNELS_LAUNCH(NormRotaryCacheArgs)
