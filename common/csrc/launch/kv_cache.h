#pragma once

#include "launch/fp8.h"

namespace llm_kernels {

// [tokens, heads, size], whose channels are adjacent.
struct TokenHeads {
  void* data;
  int64_t token_stride, head_stride;
};

// [pages, page_size, kv_heads, size], whose channels are adjacent.
struct PagedHeads {
  void* data;
  int64_t page_stride, row_stride, head_stride;
  int64_t size;
  Strided<const float> scales;  // optional [kv_heads], for fp8: a value is its code times this
};

// The values may be the first channels of the keys, and are then written after them.
struct KvCache {
  PagedHeads keys, values;
  int64_t pages, page_size, kv_heads;
  bool quantised;  // else it has the type of the data
  Fp8 format;
};

// A slot is page * page_size + row, and one outside the cache is skipped. Codes are those of
// Fp8StaticArgs. Either size may be 0.
struct WriteKvArgs {
  TokenHeads key, value;
  KvCache cache;
  Indices slots;  // [tokens]
  int64_t tokens;
  Float type;
};

struct HeadWeight {
  const void* data;  // optional [size], adjacent; without it the heads get no norm
  Float type;
};

// Each head of the query and the key is normalised and then rotated, with a rounding after each, as
// in launch/norm.h and launch/rotary.h. The query is updated, and the key goes to the cache alone.
struct NormRotaryCacheArgs : WriteKvArgs {
  TokenHeads query;
  int64_t heads;
  HeadWeight q_weight, k_weight;
  float eps, weight_offset;
  Indices positions;  // [tokens]
  Matrix cos_sin;     // [cos_sin_rows, 2 * pairs]
  int64_t cos_sin_rows, pairs;
  Float cos_sin_type;
  bool neox;
};

void launch(const NormRotaryCacheArgs& args, Context& context);
void launch(const WriteKvArgs& args, Context& context);

}  // namespace llm_kernels

#ifdef LLM_KERNELS_BINDING
namespace llm_kernels::binding {

inline TokenHeads token_heads(const Tensor& heads) {
  return heads.empty() ? TokenHeads{} : TokenHeads{heads.data(), heads.stride(0), heads.stride(1)};
}

inline PagedHeads paged_heads(const Tensor& cache, const Tensor& scale) {
  const int64_t stride = scale && scale.numel() > 1 ? scale.stride(0) : 0;
  if (cache.empty()) return {nullptr, 0, 0, 0, cache.size(3), {scale.data<const float>(), stride}};
  return {cache.data(),    cache.stride(0), cache.stride(1),
          cache.stride(2), cache.size(3),   {scale.data<const float>(), stride}};
}

template <class Paged>
KvCache kv_cache(const Paged& c) {
  const bool empty = c.key_cache.empty() && c.value_cache.empty();
  return {paged_heads(c.key_cache, c.k_scale),
          paged_heads(c.value_cache, c.v_scale),
          empty ? 0 : c.pages,
          c.page_size,
          c.kv_heads,
          c.key_cache.item_size() == 1,
          format_of(c.key_cache)};
}

template <class Writer>
WriteKvArgs write_args(const Writer& c) {
  return {token_heads(c.key), token_heads(c.value), kv_cache(c), c.slots.indices(),
          c.tokens,           c.key.float_type()};
}

inline void bind(WriteKvCacheCall& c) {
  if (c.tokens) c.run(write_args(c));
}

inline void bind(NormRotaryCacheCall& c) {
  if (!c.tokens) return;
  const auto weight_of = [](const Tensor& weight) {
    return weight ? HeadWeight{weight.data(), weight.float_type()} : HeadWeight{};
  };
  c.run(NormRotaryCacheArgs{write_args(c), token_heads(c.query), c.heads, weight_of(c.q_weight),
                            weight_of(c.k_weight), float(c.eps), float(c.weight_offset),
                            c.positions.indices(), c.cos_sin_cache.matrix(), c.rows, c.rotated / 2,
                            c.cos_sin_cache.float_type(), c.is_neox});
}

}  // namespace llm_kernels::binding
#endif
