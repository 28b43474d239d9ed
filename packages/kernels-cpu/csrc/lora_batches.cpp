#include "lora_batches.h"

#include <algorithm>

#include "scalar.h"

namespace llm_kernels::cpu {
namespace {

void list_tokens(const LoraRows& rows, LoraToken* tokens) {
  const int64_t segments = rows.segmented ? rows.segments : rows.tokens;
  int64_t row = 0;
  for (int64_t segment = 0; segment < segments; ++segment) {
    const int64_t length = rows.segmented ? index_at(rows.seq_lens, segment) : 1;
    const int64_t end = row + std::clamp<int64_t>(length, 0, rows.tokens - row);
    const int64_t index = index_at(rows.indices, segment);
    const int64_t adapter = in_range(index, rows.adapters) ? index : kNoAdapter;
    for (; row < end; ++row) tokens[row] = {adapter, row};
  }
  for (; row < rows.tokens; ++row) tokens[row] = {kNoAdapter, row};
}

}  // namespace

LoraBatches batch_by_adapter(const LoraRows& rows, int64_t max_size, Context& context) {
  void* memory = context.scratch(rows.tokens * (sizeof(LoraToken) + sizeof(LoraBatch)));
  LoraToken* const tokens = static_cast<LoraToken*>(memory);
  LoraToken* const end = tokens + rows.tokens;
  LoraBatch* const batches = reinterpret_cast<LoraBatch*>(end);

  list_tokens(rows, tokens);
  const auto by_adapter = [](LoraToken a, LoraToken b) { return a.adapter < b.adapter; };
  if (!std::is_sorted(tokens, end, by_adapter)) std::stable_sort(tokens, end, by_adapter);

  int64_t count = 0;
  for (LoraToken* group = tokens; group != end;) {
    const int64_t group_size = std::upper_bound(group, end, *group, by_adapter) - group;
    for (int64_t first = 0; first < group_size; first += max_size) {
      batches[count++] = {group + first, min(max_size, group_size - first),
                          context.batch_invariant ? INT64_MAX : group_size};
    }
    group += group_size;
  }
  return {batches, count};
}

}  // namespace llm_kernels::cpu
