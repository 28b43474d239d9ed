// A task widens a block of keys to fp32, scores it against each of its rows, and then does the same
// with the values. A row is one query on one head. Blocks start at fixed positions and no sum
// crosses rows, so a row's bits depend neither on its batch nor on its chunk, pages or thread.
#include "attention_plan.h"
#include "dispatch.h"
#include "heads.h"
#include "simd/fp8_decoder.h"
#include "simd/functions.h"
#include "threads.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {
namespace {

// A widened block of 128 channels takes 16 KB, and so stays in the L1 cache.
constexpr int kBlockKeys = 32, kBlockVectors = kBlockKeys / kLanes;
static_assert(kSpanKeys % kBlockKeys == 0);

// The peak before any key. Unlike -inf, it can be subtracted from itself.
constexpr float kLowest = -__FLT_MAX__;

// exp(x) for x <= 0, with 0 in place of a result so small that its products would be subnormal.
F32 weight_of(F32 x) { return x < -64.0f ? F32{} : exp(max(splat(-64.0f), x)); }

// A row's online softmax. The weighted sum of its values follows it in memory.
struct Softmax {
  F32 peak;    // the largest logit, in every lane
  F32 totals;  // the lanes add up to the sum of exp(logit - peak)

  F32* sums() { return reinterpret_cast<F32*>(this + 1); }
};

// What a row takes from one block.
struct BlockWeights {
  F32 decay;  // of its earlier sums
  F32 weights[kBlockVectors];
};

// Where a block's keys or values lie, each of `size` elements. One that is absent is null.
struct Addresses {
  const char* heads[kBlockKeys];
  int64_t size;
};

struct Places {
  Addresses keys, values;
  int32_t present[kBlockKeys];  // all ones or 0
};

template <class Count>
F32 decode(const uint8_t* from, Count count, Fp8 format) {
  const Fp8Decoder decoder(format);
  return decoder.load_one(from, count) * decoder.factor;
}

// The sizes of a call's buffers, in vectors.
struct Layout {
  explicit Layout(const KvCache& cache)
      : key(ceil_div(cache.keys.size, kLanes)),
        value(ceil_div(cache.values.size, kLanes)),
        softmax(sizeof(Softmax) / sizeof(F32) + value),
        block(kBlockKeys * max(key, value)) {}

  int64_t scratch(int64_t rows) const {
    return block + rows * (key + 2 * softmax + sizeof(BlockWeights) / sizeof(F32));
  }

  int64_t key, value, softmax, block;
};

// A tile on one kv head.
class Task {
 public:
  Task(const AttentionArgs& args, const QueryTile& tile, int64_t kv_head, void* scratch)
      : args_(args),
        tile_(tile),
        layout_(args.cache),
        kv_head_(kv_head),
        group_(args.heads / args.cache.kv_heads),
        rows_(tile.tokens * group_),
        block_(static_cast<F32*>(scratch)),
        queries_(block_ + layout_.block),
        span_(queries_ + rows_ * layout_.key),
        total_(span_ + rows_ * layout_.softmax),
        weights_(reinterpret_cast<BlockWeights*>(total_ + rows_ * layout_.softmax)) {}

  void run_whole() {
    read_queries();
    start_total();
    for (int64_t span = 0; span < tile_.spans; ++span) {
      sum_span(span, span_);
      merge(span_);
    }
    write();
  }

  void run_span(int64_t span, F32* partials) {
    read_queries();
    sum_span(span, partial(partials, span));
  }

  void finish_spans(F32* partials) {
    start_total();
    for (int64_t span = 0; span < tile_.spans; ++span) merge(partial(partials, span));
    write();
  }

 private:
  int64_t token_of(int64_t row) const { return tile_.first_token + row / group_; }
  int64_t head_at(int64_t row) const { return kv_head_ * group_ + row % group_; }

  Softmax& softmax_of(F32* rows, int64_t row) const {
    return *reinterpret_cast<Softmax*>(rows + row * layout_.softmax);
  }

  F32* partial(F32* partials, int64_t span) const {
    const int64_t row = tile_.first_partial + (kv_head_ * tile_.spans + span) * rows_;
    return partials + row * layout_.softmax;
  }

  void clear(F32* rows) const {
    __builtin_memset(rows, 0, rows_ * layout_.softmax * sizeof(F32));
    for (int64_t row = 0; row < rows_; ++row) softmax_of(rows, row).peak = splat(kLowest);
  }

  void read_queries() {
    for (int64_t row = 0; row < rows_; ++row) {
      const Matrix tokens{args_.query.data, args_.query.token_stride};
      widen(reinterpret_cast<float*>(queries_ + row * layout_.key), tokens, args_.type,
            token_of(row), head_at(row) * args_.query.head_stride, args_.cache.keys.size);
    }
  }

  // A sink is a key whose value is 0.
  void start_total() {
    clear(total_);
    for (int64_t row = 0; args_.sinks.data && row < rows_; ++row) {
      float sink[kLanes];
      const Matrix sinks{const_cast<void*>(args_.sinks.data), args_.sinks.stride};
      widen(sink, sinks, args_.sinks_type, head_at(row), 0, 1);
      if (sink[0] == -kInfinity) continue;
      softmax_of(total_, row).peak = splat(sink[0]);
      softmax_of(total_, row).totals[0] = 1.0f + (sink[0] - sink[0]);  // NaN unless it is finite
    }
  }

  // Finds the keys of the block at `first` that lie in `range`.
  void locate(int64_t first, KeyRange range, Places& places) const {
    const KvCache& cache = args_.cache;
    const int64_t item_size = cache.quantised ? 1 : args_.type == Float::f32 ? 4 : 2;
    int64_t column = first / cache.page_size, row = first % cache.page_size;
    for (int i = 0; i < kBlockKeys; ++i) {
      const bool wanted = range.first <= first + i && first + i < range.end;
      const int64_t page = wanted ? index_at(args_.block_table, tile_.sequence, column) : -1;
      const bool present = in_range(page, cache.pages);
      const auto address = [&](const PagedHeads& heads) {
        const char* data = static_cast<const char*>(heads.data);
        return present ? data + offset_of(heads, page, row, kv_head_) * item_size : nullptr;
      };
      places.keys.heads[i] = address(cache.keys);
      places.values.heads[i] = address(cache.values);
      places.present[i] = present ? -1 : 0;
      if (++row == cache.page_size) row = 0, ++column;
    }
    places.keys.size = cache.keys.size, places.values.size = cache.values.size;
  }

  // A key that is absent gets zeros. The processor cannot foresee where pages lie, so this also
  // prefetches the heads that will be widened next.
  template <class T, class Load>
  void widen_block(const Addresses& now, const Addresses& next, Load load) {
    const int64_t vectors = ceil_div(now.size, kLanes), next_bytes = next.size * sizeof(T);
    for (int key = 0; key < kBlockKeys; ++key) {
      for (int64_t i = 0; next.heads[key] && i < next_bytes; i += kCacheLine) {
        __builtin_prefetch(next.heads[key] + i, 0, 2);
      }
      F32* to = block_ + key * vectors;
      if (const T* from = reinterpret_cast<const T*>(now.heads[key])) {
        for_lanes(now.size, [&](int64_t i, auto count) { *to++ = load(from + i, count); });
      } else {
        __builtin_memset(to, 0, vectors * sizeof(F32));
      }
    }
  }

  void widen_block(const Addresses& now, const Addresses& next) {
    if (args_.cache.quantised) {
      const Fp8 format = args_.cache.format;
      return widen_block<uint8_t>(
          now, next, [=](auto* from, auto count) { return decode(from, count, format); });
    }
    with_type(args_.type, [&](auto element) {
      widen_block<decltype(element)>(now, next,
                                     [](auto* from, auto count) { return load(from, count); });
    });
  }

  // The products of a query with kLanes keys.
  F32 dot(const F32* query, const F32* keys) const {
    F32 sums[kLanes] = {};
    const int64_t vectors = layout_.key;
    for (int64_t i = 0; i < vectors; ++i) {
#pragma GCC unroll 16
      for (int key = 0; key < kLanes; ++key) {
        sums[key] = multiply_add(query[i], keys[key * vectors + i], sums[key]);
      }
    }
    return sum_each(sums);
  }

  // `first` and `end` bound the row's keys within the block.
  void weigh(int64_t row, int first, int end, const Places& places, Softmax& softmax) {
    const float factor = args_.scale * scale_of(args_.cache.keys, kv_head_), cap = args_.softcap;
    F32 logits[kBlockVectors], peaks = softmax.peak;
    for (int v = 0; v < kBlockVectors; ++v) {
      logits[v] = splat(-kInfinity);
      if ((v + 1) * kLanes <= first || end <= v * kLanes) continue;
      F32 scores = dot(queries_ + row * layout_.key, block_ + v * kLanes * layout_.key) * factor;
      if (cap != 0.0f) scores = cap * tanh(scores / cap);
      const I32 key = lane_numbers() + v * kLanes;
      const I32 seen = (key >= first) & (key < end) & load_bits<I32>(places.present + v * kLanes);
      logits[v] = seen ? scores : logits[v];
      peaks = max(logits[v], peaks);
    }
    const F32 peak = splat(largest_of(peaks));
    BlockWeights& mine = weights_[row];
    mine.decay = weight_of(softmax.peak - peak);
    F32 totals = softmax.totals * mine.decay;
    for (int v = 0; v < kBlockVectors; ++v) totals += mine.weights[v] = weight_of(logits[v] - peak);
    softmax.peak = peak, softmax.totals = totals;
  }

  // Adds the block's values to kVectors of a row's sums, from vector `from` on. Returns the next.
  template <int kVectors>
  int64_t add_values(const BlockWeights& block, int first, int end, F32* sums, int64_t from) const {
    const float* weights = reinterpret_cast<const float*>(block.weights);
    const int64_t vectors = layout_.value;
    for (; from + kVectors <= vectors; from += kVectors) {
      F32 added[kVectors] = {};
      for (int key = first; key < end; ++key) {
        const F32 weight = splat(weights[key]), *value = block_ + key * vectors + from;
#pragma GCC unroll 8
        for (int i = 0; i < kVectors; ++i) added[i] = multiply_add(weight, value[i], added[i]);
      }
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        sums[from + i] = multiply_add(sums[from + i], block.decay, added[i]);
      }
    }
    return from;
  }

  // Calls body(row, first, end) for each row that sees some of the block at `start`.
  template <class Body>
  void for_rows(int64_t start, Body body) const {
    for (int64_t query = 0; query < tile_.tokens; ++query) {
      const KeyRange seen = visible_keys(args_, tile_, query);
      const int64_t first = max(seen.first - start, 0), end = min(seen.end - start, kBlockKeys);
      for (int64_t head = 0; first < end && head < group_; ++head) {
        body(query * group_ + head, int(first), int(end));
      }
    }
  }

  void sum_span(int64_t span, F32* rows) {
    clear(rows);
    const int64_t origin = (tile_.first_span + span) * kSpanKeys;
    const KeyRange range{max(origin, visible_keys(args_, tile_, 0).first),
                         min(origin + kSpanKeys, visible_keys(args_, tile_, tile_.tokens - 1).end)};
    int64_t start = range.first / kBlockKeys * kBlockKeys;
    Places places[2];
    locate(start, range, places[0]);
    for (int turn = 0; start < range.end; start += kBlockKeys, turn ^= 1) {
      Places &now = places[turn], &next = places[turn ^ 1];
      locate(start + kBlockKeys, range, next);
      widen_block(now.keys, now.values);
      for_rows(start, [&](int64_t row, int first, int end) {
        weigh(row, first, end, now, softmax_of(rows, row));
      });
      widen_block(now.values, next.keys);
      for_rows(start, [&](int64_t row, int first, int end) {
        F32* sums = softmax_of(rows, row).sums();
        int64_t done = add_values<8>(weights_[row], first, end, sums, 0);
        done = add_values<4>(weights_[row], first, end, sums, done);
        add_values<1>(weights_[row], first, end, sums, done);
      });
    }
  }

  void merge(F32* rows) {
    for (int64_t row = 0; row < rows_; ++row) {
      Softmax &total = softmax_of(total_, row), &span = softmax_of(rows, row);
      if (sum_of(span.totals) == 0.0f) continue;
      const F32 peak = max(span.peak, total.peak);
      const F32 earlier = weight_of(total.peak - peak), later = weight_of(span.peak - peak);
      total.peak = peak, total.totals = total.totals * earlier + span.totals * later;
      for (int64_t i = 0; i < layout_.value; ++i) {
        total.sums()[i] = total.sums()[i] * earlier + span.sums()[i] * later;
      }
    }
  }

  void write() {
    const float value_scale = scale_of(args_.cache.values, kv_head_);
    for (int64_t row = 0; row < rows_; ++row) {
      Softmax& softmax = softmax_of(total_, row);
      const float total = sum_of(softmax.totals), divisor = total == 0.0f ? 1.0f : total;
      with_type(args_.type, [&](auto element) {
        auto* out = head_of<decltype(element)>(args_.out, token_of(row), head_at(row));
        for_lanes(args_.cache.values.size, [&](int64_t i, auto count) {
          store(out + i, softmax.sums()[i / kLanes] / divisor * value_scale, count);
        });
      });
      if (!args_.lse.data) continue;
      lse_at(args_.lse, token_of(row), head_at(row)) = softmax.peak[0] + __builtin_logf(total);
    }
  }

  const AttentionArgs& args_;
  const QueryTile& tile_;
  const Layout layout_;
  const int64_t kv_head_, group_, rows_;
  F32 *const block_, *const queries_, *const span_, *const total_;
  BlockWeights* const weights_;
};

}  // namespace

template <>
void run(const AttentionArgs& args, Context& context) {
  const AttentionPlan plan = plan_attention(args, context);
  const Layout layout(args.cache);
  const int64_t kv_heads = args.cache.kv_heads, tasks = plan.tiles[plan.tile_count].first_task;
  const int64_t bytes = layout.scratch(plan.max_rows) * sizeof(F32);
  const int64_t partial_bytes = plan.partial_rows * layout.softmax * sizeof(F32);
  F32* partials = partial_bytes ? static_cast<F32*>(context.scratch(partial_bytes)) : nullptr;

  // Tasks differ in length, so each thread takes the next one that is left.
  int64_t taken = 0;
  parallel_with_scratch(plan.threads, kGrain, bytes, context, [&](int64_t, void* scratch) {
    const QueryTile* tile = plan.tiles;
    for (int64_t next; (next = __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED)) < tasks;) {
      while (tile[1].first_task <= next) ++tile;
      const int64_t index = next - tile->first_task;
      Task task(args, *tile, index % kv_heads, scratch);
      tile->first_partial < 0 ? task.run_whole() : task.run_span(index / kv_heads, partials);
    }
  });
  if (!partials) return;
  const int64_t count = plan.tile_count * kv_heads, cost = partial_bytes / sizeof(float) / count;
  parallel_with_scratch(count, cost, bytes, context, [&](int64_t i, void* scratch) {
    const QueryTile& tile = plan.tiles[i / kv_heads];
    if (tile.first_partial >= 0) Task(args, tile, i % kv_heads, scratch).finish_spans(partials);
  });
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA

LLM_KERNELS_LAUNCH(AttentionArgs)
