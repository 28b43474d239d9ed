// Attention for every call that suits no matrix unit: fp32, and any size or alignment.
#include "portable/attention/any_shape.h"

#include "portable/attention/logits.h"
#include "portable/collective.h"
#include "portable/indexing.h"

namespace llm_kernels::attention {
namespace {

constexpr int kMaxSize = 576;         // of a key or a value
constexpr int kTile = device::kWarp;  // keys

// An fp8 code's bits, shifted into an fp16, are its value over 2^8, or for e4m3fnuz over 2^7.
DEVICE float decode_fp8(uint32_t code, Fp8 format) {
  const bool fnuz = format == Fp8::e4m3fnuz;
  if (fnuz ? code == 0x80 : (code & 0x7F) == 0x7F) return NAN;
  return device::widen_f16(uint16_t((code & 0x80) << 8 | (code & 0x7F) << 7)) * (fnuz ? 128 : 256);
}

// Gives lane i the warp's sum of parts[i]. Each step halves what a lane holds.
template <int N>
DEVICE float transposed_sum(const float (&parts)[N]) {
  if constexpr (N == 1) {
    return parts[0];
  } else {
    float kept[N / 2];
#pragma unroll
    for (int i = 0; i < N / 2; ++i) kept[i] = fold_lanes(parts[i], parts[N / 2 + i], N / 2);
    return transposed_sum(kept);
  }
}

// A block serves one head of one token. Keys come in tiles at fixed positions, which the warps take
// in turn. Each keeps an online softmax of its own. The warps' results are added in order. So a
// query's bits depend only on the keys that it sees.
//
// Within a tile a lane has one key while it finds the page and works out the weight. In the two
// products it has one channel of all the keys: loads are coalesced, a tile's are in
// flight, and the head size is only a loop's bound. Element is the cache's type, or uint8_t for
// fp8.
template <class Element>
struct AnyAttention : Kernel {
  static constexpr int kThreads = 256, kWarps = kThreads / device::kWarp;

  struct WarpState {
    const Element *keys[kTile], *values[kTile];  // null for a key that is not seen
    float weights[kTile];
    float sums[kMaxSize];  // of the weighted values
    float peak, total;  // the largest score, and the sum of the weights, which are relative to it
  };

  struct Shared {
    WarpState warps[kWarps];
    float query[kMaxSize];
    PerWarp<uint64_t, kThreads> search;
  };

  // The positions [first, end) of a sequence.
  struct Span {
    int64_t sequence, first, end;
  };

  AttentionArgs args;
  Divisor heads, group, page_size;

  DEVICE Span visible_keys(int64_t token, Shared& shared) const {
    int64_t sequence = token, queries_left = 1;  // with this one
    if (args.query_starts.data) {
      // The first entry past the token ends its sequence, whatever the order of the others.
      const int64_t entries = args.sequences + 1;
      int64_t own = device::thread();
      while (own < entries && read(args.query_starts, own) <= token) own += kThreads;
      const int64_t next =
          entries - block_max(uint64_t(max<int64_t>(entries - own, 0)), shared.search);
      if (next == 0 || next == entries) return {};
      sequence = next - 1;
      queries_left = min(read(args.query_starts, next), args.tokens) - token;
    }
    const int64_t length = clamp<int64_t>(read(args.seq_lens, sequence), 0, INT32_MAX);
    const int64_t end = args.causal ? length - queries_left + 1 : length;
    return {sequence, max<int64_t>(end - args.window, 0),
            min(end, args.max_pages * page_size.value())};
  }

  DEVICE float load(const Element* row, int channel) const {
    if constexpr (std::is_same_v<Element, uint8_t>) {
      return decode_fp8(row ? row[channel] : 0, args.cache.format);
    } else {
      return Pack<Element, 1>::load_or_zeros(row + channel, row)[0];
    }
  }

  // Points the lane's entries of `state` at its key and value, and says whether it has them.
  DEVICE bool find_rows(const Span& span, int64_t position, int64_t kv_head,
                        WarpState& state) const {
    const bool in_span = position >= span.first && position < span.end;
    const Quotient<int32_t> place = page_size.divide(int32_t(in_span ? position : 0));
    const int64_t page = in_span ? entry(args.block_table, span.sequence, place.whole).read() : -1;
    const bool seen = in_range(page, args.cache.pages);
    const auto row_in = [&](const PagedHeads& cache) -> const Element* {
      if (!seen) return nullptr;
      return static_cast<const Element*>(cache.data) + page * cache.page_stride +
             place.rest * cache.row_stride + kv_head * cache.head_stride;
    };
    state.keys[lane()] = row_in(args.cache.keys);
    state.values[lane()] = row_in(args.cache.values);
    return seen;
  }

  // The query times the lane's key.
  DEVICE float product(const float* query, const WarpState& state) const {
    float parts[kTile] = {};
#pragma unroll 1
    for (int channel = lane(); channel < args.cache.keys.size; channel += device::kWarp) {
#pragma unroll
      for (int key = 0; key < kTile; ++key)
        parts[key] = device::fma(query[channel], load(state.keys[key], channel), parts[key]);
    }
    return transposed_sum(parts);
  }

  DEVICE void add_values(float decay, WarpState& state) const {
#pragma unroll 1
    for (int channel = lane(); channel < args.cache.values.size; channel += device::kWarp) {
      float sum = 0;
#pragma unroll
      for (int key = 0; key < kTile; ++key)
        sum = device::fma(state.weights[key], load(state.values[key], channel), sum);
      state.sums[channel] = device::fma(state.sums[channel], decay, sum);
    }
  }

  DEVICE void attend(const Span& span, int64_t kv_head, const float* query,
                     WarpState& state) const {
    constexpr int kRound = kWarps * kTile;
    const float factor = args.scale * cache_scale(args.cache.keys, kv_head);
    float peak = kNoPeak, total = 0;
    for (int channel = lane(); channel < args.cache.values.size; channel += device::kWarp)
      state.sums[channel] = 0;
    for (int64_t first = span.first / kRound * kRound + warp() * kTile; first < span.end;
         first += kRound) {
      const bool seen = find_rows(span, first + lane(), kv_head, state);
      if (!device::ballot(seen)) continue;
      device::sync_warp();
      float score = product(query, state) * factor;
      if (args.softcap != 0) score = args.softcap * device::tanh(score / args.softcap);
      if (!seen) score = -INFINITY;
      const float earlier = peak;
      peak = device::fmax(peak, from_order(device::warp_max(order_of(score))));
      const float weight = device::exp(score - peak), decay = device::exp(earlier - peak);
      total = device::fma(total, decay, weight);
      state.weights[lane()] = weight;
      device::sync_warp();
      add_values(decay, state);
      device::sync_warp();
    }
    total = lanes_sum<device::kWarp>(total);
    if (lane() == 0) state.peak = peak, state.total = total;
  }

  DEVICE void write(int64_t token, int64_t head, int64_t kv_head, const Shared& shared) const {
    const float sink = args.sinks.data
                           ? load_as(args.sinks_type, args.sinks.data, head * args.sinks.stride)
                           : -INFINITY;
    float peak = sink;
#pragma unroll
    for (const WarpState& state : shared.warps) peak = device::fmax(peak, state.peak);
    float total = device::exp(sink - peak), decays[kWarps];
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      decays[w] = device::exp(shared.warps[w].peak - peak);
      total = device::fma(shared.warps[w].total, decays[w], total);
    }
    const int64_t out = token * args.out.token_stride + head * args.out.head_stride;
    const float scale = cache_scale(args.cache.values, kv_head);
    for (int channel = device::thread(); channel < args.cache.values.size; channel += kThreads) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w)
        sum = device::fma(shared.warps[w].sums[channel], decays[w], sum);
      store_as(args.type, args.out.data, out + channel, total == 0 ? 0 : sum / total * scale);
    }
    if (args.lse.data && device::thread() == 0) {
      args.lse.data[token * args.lse.token_stride + head * args.lse.head_stride] =
          peak + device::log(total);
    }
  }

  DEVICE void operator()(Shared& shared) const {
    const auto [token, head] = heads.divide(device::block());
    const int64_t kv_head = group.divide(head).whole;
    const int64_t query = token * args.query.token_stride + head * args.query.head_stride;
    await_inputs();
    for (int channel = device::thread(); channel < args.cache.keys.size; channel += kThreads)
      shared.query[channel] = load_as(args.type, args.query.data, query + channel);
    const Span span = visible_keys(token, shared);
    device::barrier();
    attend(span, kv_head, shared.query, shared.warps[warp()]);
    device::barrier();
    write(token, head, kv_head, shared);
  }
};

}  // namespace

void launch_any_shape(const AttentionArgs& args, Context& context) {
  const auto run = [&](auto element) {
    const AnyAttention<decltype(element)> kernel{{},
                                                 args,
                                                 Divisor(args.heads),
                                                 Divisor(args.heads / args.cache.kv_heads),
                                                 Divisor(args.cache.page_size)};
    device::launch(kernel, args.tokens * args.heads, kernel.kThreads, context);
  };
  args.cache.quantised ? run(uint8_t{}) : with_type(args.type, run);
}

}  // namespace llm_kernels::attention
