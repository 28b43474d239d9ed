#include "launch/rotary.h"

#include <utility>

#include "binding/call.h"

namespace llm_kernels::binding {
namespace {

void check_heads(const Tensor& heads, const Tensor& positions, int64_t head_size) {
  const int64_t lead = positions.dim();
  bool fits = heads.dim() == lead + 1 ? heads.size(-1) % head_size == 0
                                      : heads.dim() == lead + 2 && heads.size(-1) == head_size;
  for (int64_t d = 0; fits && d < lead; ++d) fits = heads.size(d) == positions.size(d);
  if (!fits) {
    const std::string tokens =
        lead == 1 ? join({positions.size(0)}) : join({positions.size(0), ", ", positions.size(1)});
    heads.refuse_shape({"have shape [", tokens, ", heads * ", head_size, "] or [", tokens,
                        ", heads, ", head_size, "]"});
  }
  heads.expect_rows();
}

Heads heads_of(const Tensor& heads, int64_t lead, int64_t head_size, int64_t offset) {
  if (heads.empty()) return {};
  const bool flat = heads.dim() == lead + 1;
  return {heads.data(offset), lead == 2 ? heads.stride(0) : 0, heads.stride(lead - 1),
          flat ? head_size : heads.stride(lead),
          flat ? heads.size(lead) / head_size : heads.size(lead)};
}

void rotary_embedding(Call& call) {
  const Tensor& positions = call.input("positions");
  const Tensor& query = call.output("query");
  const Tensor& key = call.optional_output("key");
  const int64_t head_size = call.integer();
  const Tensor& cache = call.input("cos_sin_cache");
  const bool is_neox = call.flag();
  const int64_t offset = call.integer();
  const bool inverse = call.flag();

  call.check_devices();
  positions.expect_index();
  positions.expect_dims(1, 2, "[tokens] or [batch, length]");
  call.expect_range("head_size", head_size, 1, INT32_MAX);
  query.expect_float();
  check_heads(query, positions, head_size);
  if (key) {
    key.expect_dtype_of(query);
    check_heads(key, positions, head_size);
  }
  cache.expect_float();
  cache.expect_dims(2, 2, "[positions, rotated channels]");
  const int64_t rotated = cache.size(1);
  if (rotated % 2 != 0 || rotated > head_size) {
    cache.refuse_shape({"have an even width of at most head_size (", head_size, ")"});
  }
  cache.expect_rows();
  call.expect_range("offset", offset, 0, head_size - rotated);
  call.check_overlaps();

  if (cache.empty() || (query.empty() && key.empty())) return;
  const int64_t lead = positions.dim();
  RotaryArgs args{};
  args.positions = positions.index_table();
  args.batch = lead == 2 ? positions.size(0) : 1;
  args.length = positions.size(-1);
  args.query = heads_of(query, lead, head_size, offset);
  args.key = heads_of(key, lead, head_size, offset);
  if (query.empty()) std::swap(args.query, args.key);  // kernels may count on a query head
  args.cache = cache.matrix();
  args.cache_rows = cache.size(0);
  args.pairs = rotated / 2;
  args.type = query.float_type();
  args.cache_type = cache.float_type();
  args.neox = is_neox;
  args.inverse = inverse;
  call.run(args);
}

const Implementation<rotary_embedding> kRotary("rotary_embedding");

}  // namespace
}  // namespace llm_kernels::binding
