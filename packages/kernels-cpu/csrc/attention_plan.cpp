#include "attention_plan.h"

#include "threads.h"

namespace llm_kernels::cpu {
namespace {

// Rows that share each widened block of keys. Their queries and sums stay in the L2 cache.
constexpr int64_t kTileRows = 128;

// Multiply-adds that take as long as streaming one element.
constexpr double kProductsPerElement = 8;

int64_t clamp(int64_t value, int64_t low, int64_t high) { return min(max(value, low), high); }

KeyRange keys_of(const AttentionArgs& args, const QueryTile& tile) {
  return {visible_keys(args, tile, 0).first, visible_keys(args, tile, tile.tokens - 1).end};
}

// Of a tile on one kv head, in streamed elements.
double cost_of(const AttentionArgs& args, const QueryTile& tile) {
  const KeyRange range = keys_of(args, tile);
  const double rows = double(tile.tokens * (args.heads / args.cache.kv_heads));
  const double channels = double(args.cache.keys.size + args.cache.values.size);
  return double(max(range.end - range.first, 1)) * channels * (1 + rows / kProductsPerElement);
}

// Calls body(sequence, first_token, end_token, length) for runs of tokens that cover them all.
template <class Body>
void for_sequences(const AttentionArgs& args, Body body) {
  const auto start_of = [&](int64_t sequence, int64_t least) {
    const bool listed = args.query_starts.data;
    return listed ? clamp(index_at(args.query_starts, sequence), least, args.tokens) : sequence;
  };
  int64_t first = start_of(0, 0);
  body(0, 0, first, 0);
  for (int64_t sequence = 0; sequence < args.sequences; ++sequence) {
    const int64_t end = start_of(sequence + 1, first);
    body(sequence, first, end, clamp(index_at(args.seq_lens, sequence), 0, INT32_MAX));
    first = end;
  }
  body(0, first, args.tokens, 0);
}

}  // namespace

KeyRange visible_keys(const AttentionArgs& args, const QueryTile& tile, int64_t query) {
  if (!args.causal) return {0, tile.keys};
  const int64_t end = tile.position + query + 1;
  return {max(end - args.window, 0), min(end, tile.keys)};
}

AttentionPlan plan_attention(const AttentionArgs& args, Context& context) {
  const int64_t kv_heads = args.cache.kv_heads, group = args.heads / kv_heads;
  const int64_t height = max(kTileRows / group, 1);
  const int64_t most_tiles = min(args.sequences + 2 + args.tokens / height, args.tokens);
  auto* tiles = static_cast<QueryTile*>(context.scratch((most_tiles + 1) * sizeof(QueryTile)));
  AttentionPlan plan{tiles, 0, 0, 0, 1};

  double total = 0;
  for_sequences(args, [&](int64_t sequence, int64_t first, int64_t end, int64_t length) {
    const int64_t keys = min(length, args.max_pages * args.cache.page_size);
    for (int64_t token = first; token < end; token += height) {
      QueryTile& tile = tiles[plan.tile_count++];
      tile = {sequence, token, min(height, end - token), length - (end - token), keys, 0, 0, 0, -1};
      const KeyRange range = keys_of(args, tile);
      tile.first_span = range.first / kSpanKeys;
      if (range.first < range.end) tile.spans = ceil_div(range.end, kSpanKeys) - tile.first_span;
      plan.max_rows = max(plan.max_rows, tile.tokens * group);
      total += cost_of(args, tile) * double(kv_heads);
    }
  });
  plan.threads =
      total < double(kGrain * thread_count()) ? int64_t(total / kGrain) + 1 : thread_count();

  // A task is split if it is over a quarter of a thread's share, so the partial sums are those of
  // at most four tasks a thread.
  int64_t tasks = 0;
  for (QueryTile* tile = tiles; tile < tiles + plan.tile_count; ++tile) {
    const bool is_long = cost_of(args, *tile) * 4 * double(plan.threads) > total;
    const bool split = plan.threads > 1 && tile->spans > 1 && is_long;
    tile->first_task = tasks;
    tasks += kv_heads * (split ? tile->spans : 1);
    if (!split) continue;
    tile->first_partial = plan.partial_rows;
    plan.partial_rows += tile->spans * tile->tokens * args.heads;
  }
  tiles[plan.tile_count].first_task = tasks;
  plan.threads = min(plan.threads, tasks);
  return plan;
}

}  // namespace llm_kernels::cpu
