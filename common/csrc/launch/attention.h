#pragma once

#include "launch/kv_cache.h"

namespace llm_kernels {

// [tokens, heads] of fp32: the natural log of each softmax's sum.
struct Lse {
  float* data;
  int64_t token_stride, head_stride;
};

// A sequence's queries end at the largest entry of `query_starts` so far, within [0, tokens], and
// are its last positions. Its length counts within [0, INT32_MAX]. A key is hidden if its page is
// past the table or outside the cache. A token that sees no key, or has no sequence, gets zeros.
struct AttentionArgs {
  TokenHeads out, query;
  Lse lse;  // optional
  KvCache cache;
  IndexTable block_table;  // [sequences, max_pages]
  Indices seq_lens;        // [sequences]
  Indices query_starts;    // optional [sequences + 1]; without it each sequence has one query
  int64_t tokens, heads, sequences, max_pages;
  Strided<const void> sinks;  // optional [heads] of `sinks_type`
  Float type, sinks_type;
  float scale;
  float softcap;  // 0 for none
  bool causal;
  int64_t window;         // 1 to INT32_MAX, which hides nothing
  int64_t max_query_len;  // a hint, which may be wrong; 0 for none
};

// A part whose lse is infinite has no keys, and may hold anything. `out` may be `a` itself.
// `size` may be 0: the lse is still written.
struct MergeAttentionArgs {
  TokenHeads out, a, b;
  Lse lse, a_lse, b_lse;
  int64_t tokens, heads, size;
  Float type;
};

void launch(const AttentionArgs& args, Context& context);
void launch(const MergeAttentionArgs& args, Context& context);

}  // namespace llm_kernels

#ifdef LLM_KERNELS_BINDING
namespace llm_kernels::binding {

inline Lse lse_of(const Tensor& lse) {
  return lse ? Lse{lse.data<float>(), lse.stride(0), lse.stride(1)} : Lse{};
}

inline void bind(PagedAttentionCall& c) {
  c.run(AttentionArgs{token_heads(c.out), token_heads(c.query), lse_of(c.lse), kv_cache(c),
                      c.block_table.index_table(), c.seq_lens.indices(), c.query_starts.indices(),
                      c.tokens, c.heads, c.sequences, c.max_pages, c.sinks.strided<const void>(),
                      c.query.float_type(), c.sinks ? c.sinks.float_type() : Float::f32,
                      float(c.scale), float(c.softcap), c.causal, c.window, c.max_query_len});
}

inline void bind(MergeAttentionCall& c) {
  c.run(MergeAttentionArgs{token_heads(c.out), token_heads(c.a), token_heads(c.b), lse_of(c.lse),
                           lse_of(c.a_lse), lse_of(c.b_lse), c.tokens, c.heads, c.size,
                           c.a.float_type()});
}

}  // namespace llm_kernels::binding
#endif
