// Threads take rows. The first pass widens a row and notes the max of each chunk, by which later
// passes skip the chunks that cannot matter. Top-k and top-p each gather the tokens above a cheap
// bound, and find their cut among those by radix selection.
#include "launch/sample.h"

#include "dispatch.h"
#include "simd/functions.h"
#include "simd/philox.h"
#include "threads.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {
namespace {

constexpr int32_t kChunk = 64;
constexpr int kMaxRadixBits = 11;  // whose bins fill half of a 32 KB cache

// A whole vocabulary of weights this small is less than 1e-7 of the best token's.
constexpr float kMinLogWeight = -30;
// No token's noise is larger: -log(2^-32), and a little for rounding.
constexpr float kMaxNoise = 22.2f;

// Keeps the tokens that rank no lower than the one with this logit and id.
struct Cut {
  float logit = -__FLT_MAX__;
  int32_t id = INT32_MAX;

  template <class Logits, class Ids>
  auto keeps(Logits logits, Ids ids) const {
    return (logits > logit) | ((logits == logit) & (ids <= id));
  }
};

struct Row {
  float* logits;  // padded to whole chunks with -inf
  float* chunk_max;
  int32_t chunks;
  float max;
};

// The tokens of a row that are kept, with the weights exp((logit - max) * scale).
struct Distribution {
  Row row;
  float scale = 1;
  Cut cut = {};
  float min_log_weight = -kInfinity;

  template <class Logits>
  Logits log_weight(Logits logits) const {
    return (logits - row.max) * scale;
  }

  // Of the vector of tokens that starts at `first`, with -inf for those not kept.
  F32 log_weights(int32_t first) const {
    const F32 logits = load(row.logits + first), z = log_weight(logits);
    return cut.keeps(logits, lane_numbers() + first) & (z >= min_log_weight) ? z
                                                                             : splat(-kInfinity);
  }

  bool may_reach(int32_t chunk, float least) const {
    const float z = log_weight(row.chunk_max[chunk]);
    return row.chunk_max[chunk] >= cut.logit && z >= min_log_weight && z >= least;
  }
};

// Tokens in the order of their ids. Each array has room for the padded row.
struct Candidates {
  float* logits;
  float* weights;
  int32_t* ids;
  int32_t count;
};

template <class T>
void read_row(const T* logits, int32_t vocabulary, Row& row) {
  const F32 lowest = splat(-kInfinity);
  row.max = -kInfinity;
  for (int32_t chunk = 0; chunk < row.chunks; ++chunk) {
    const int32_t first = chunk * kChunk;
    F32 largest = lowest;
    const auto keep = [&](int32_t i, F32 v) {
      v = max(v + 0.0f, lowest);  // -0 becomes 0, and NaN -inf
      largest = max(v, largest);
      store(row.logits + i, v);
    };
    if (first + kChunk <= vocabulary) {
      for (int32_t i = 0; i < kChunk; i += kLanes) keep(first + i, load(logits + first + i));
    } else {
      for (int32_t i = first; i < first + kChunk; i += kLanes) store(row.logits + i, lowest);
      for_lanes(vocabulary - first, [&](int64_t i, auto count) {
        keep(first + i, lane_numbers() < int{count} ? load(logits + first + i, count) : lowest);
      });
    }
    row.chunk_max[chunk] = largest_of(largest);
    if (row.chunk_max[chunk] > row.max) row.max = row.chunk_max[chunk];
  }
}

// Gives the tokens at +inf the logit 0, and all others -inf.
void keep_only_infinities(Row& row) {
  const auto replace = [](float* values, int32_t count) {
    for (int32_t i = 0; i < count; ++i) values[i] = values[i] == kInfinity ? 0 : -kInfinity;
  };
  replace(row.logits, row.chunks * kChunk);
  replace(row.chunk_max, row.chunks);
  row.max = 0;
}

int32_t best_token(const Row& row) {
  int32_t chunk = 0;
  while (row.chunk_max[chunk] != row.max) ++chunk;
  int32_t id = chunk * kChunk;
  while (row.logits[id] != row.max) ++id;
  return id;
}

// The bound also keeps exp from subnormals, which are slow.
F32 weights_of(F32 log_weights) {
  return log_weights >= kMinLogWeight ? exp(max(log_weights, splat(kMinLogWeight))) : F32{};
}

float total_weight(const Distribution& tokens) {
  double total = 0;
  for (int32_t chunk = 0; chunk < tokens.row.chunks; ++chunk) {
    if (!tokens.may_reach(chunk, kMinLogWeight)) continue;
    F32 sums = {};
    for (int32_t i = 0; i < kChunk; i += kLanes) {
      sums += weights_of(tokens.log_weights(chunk * kChunk + i));
    }
    total += sum_of(sums);
  }
  return static_cast<float>(total);
}

// Lists the tokens whose logit is finite and at least `least`.
void gather(const Row& row, float least, Candidates& list) {
  if (least < -__FLT_MAX__) least = -__FLT_MAX__;
  int32_t count = 0;
  for (int32_t chunk = 0; chunk < row.chunks; ++chunk) {
    if (row.chunk_max[chunk] < least) continue;
#pragma GCC unroll 8
    for (int32_t i = 0; i < kChunk; ++i) {
      list.ids[count] = chunk * kChunk + i;
      count += row.logits[chunk * kChunk + i] >= least;
    }
  }
  for (int32_t i = 0; i < count; ++i) list.logits[i] = row.logits[list.ids[i]];
  list.count = count;
}

int bit_width(uint32_t positive) { return 32 - __builtin_clz(positive); }

// Sorts as the logit does.
int32_t key_of(float logit) {
  const int32_t bits = load_bits<int32_t>(&logit);
  return bits ^ (bits >> 31 & INT32_MAX);
}

// The best candidate at which the running weight reaches `wanted`, or else the worst. Each round
// splits the range of keys into bins, and leaves only one bin's candidates in the list.
Cut select(Candidates list, double wanted) {
  for (;;) {
    int32_t low = INT32_MAX, high = INT32_MIN;
    for (int32_t i = 0; i < list.count; ++i) {
      const int32_t key = key_of(list.logits[i]);
      low = key < low ? key : low, high = key > high ? key : high;
    }
    if (low == high) break;

    const uint32_t range = uint32_t(high) - uint32_t(low);
    const int shift = max(bit_width(range) - min(bit_width(list.count), kMaxRadixBits), 0);
    const auto bin_of = [=](float logit) { return (uint32_t(high) - key_of(logit)) >> shift; };
    const uint32_t last_bin = range >> shift;
    double bins[1 << kMaxRadixBits];
    for (uint32_t bin = 0; bin <= last_bin; ++bin) bins[bin] = 0;
    for (int32_t i = 0; i < list.count; ++i) bins[bin_of(list.logits[i])] += list.weights[i];
    uint32_t bin = 0;
    while (bin < last_bin && bins[bin] < wanted) wanted -= bins[bin++];

    int32_t count = 0;
    for (int32_t i = 0; i < list.count; ++i) {
      if (bin_of(list.logits[i]) != bin) continue;
      list.logits[count] = list.logits[i], list.weights[count] = list.weights[i];
      list.ids[count++] = list.ids[i];
    }
    list.count = count;
  }
  int32_t last = 0;
  while (last < list.count - 1 && (last + 1.0) * list.weights[0] < wanted) ++last;
  return {list.logits[0], list.ids[last]};
}

Cut select_kth(Candidates list, int32_t k) {
  for (int32_t i = 0; i < list.count; ++i) list.weights[i] = 1;
  return select(list, k);
}

Cut top_k_cut(const Row& row, int32_t k, Candidates list) {
  float least = -kInfinity;
  if (k <= row.chunks) {  // then k tokens reach the k-th best of the chunks' maxima
    list.count = row.chunks;
    for (int32_t i = 0; i < row.chunks; ++i) list.logits[i] = row.chunk_max[i], list.ids[i] = i;
    least = select_kth(list, k).logit;
  }
  gather(row, least, list);
  return select_kth(list, k);
}

Cut top_p_cut(const Distribution& tokens, float p, Candidates list) {
  // Even all the tokens below this weight have only half of the mass that is to be dropped.
  const float total = total_weight(tokens), wanted = p * total;
  const float light = 0.5f * (1 - p) * total / (tokens.row.chunks * kChunk);
  const float least = tokens.row.max + __builtin_logf(light) / tokens.scale;
  gather(tokens.row, least > tokens.cut.logit ? least : tokens.cut.logit, list);
  for_lanes(list.count, [&](int64_t i, auto count) {
    store(list.weights + i, weights_of(tokens.log_weight(load(list.logits + i, count))), count);
  });
  // The list may have ties that top-k dropped, which rounding could reach.
  const Cut cut = select(list, wanted);
  return tokens.cut.keeps(cut.logit, cut.id) ? cut : tokens.cut;
}

F32 uniforms_of(U32 words) {
  return min((to_float(I32(words >> 1)) + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
}

// At least the noise of `u`, which is below -log(u). A float's bits, read as a number, are a lower
// bound on its logarithm.
F32 noise_bound(F32 u) {
  constexpr float kLn2 = 0.69314718f, kSlack = 1e-3f;
  return multiply_add(to_float(I32(u)), splat(-kLn2 * 0x1p-23f), splat(127 * kLn2 + kSlack));
}

// The noise itself is computed only for the few tokens whose bound reaches the best score so far.
int32_t draw(const Distribution& tokens, uint64_t seed, uint64_t offset) {
  float best_score = -kInfinity;
  int32_t best = best_token(tokens.row);
  const auto try_chunk = [&](int32_t chunk) {
    if (!tokens.may_reach(chunk, best_score - kMaxNoise)) return;
    const int32_t first = chunk * kChunk;
    uint32_t words[kChunk];
    philox<kChunk / 4>(seed, offset, first / 4, words);
    const auto bounds_at = [&](int32_t i) {
      return tokens.log_weights(first + i) + noise_bound(uniforms_of(load_bits<U32>(words + i)));
    };
    F32 largest = splat(-kInfinity);
    for (int32_t i = 0; i < kChunk; i += kLanes) largest = max(bounds_at(i), largest);
    if (largest_of(largest) < best_score) return;

    for (int32_t i = 0; i < kChunk; i += kLanes) {
      const F32 bounds = bounds_at(i), u = uniforms_of(load_bits<U32>(words + i));
      for (int lane = 0; lane < kLanes; ++lane) {
        if (bounds[lane] <= best_score) continue;
        const int32_t id = first + i + lane;
        const float noise = -__builtin_logf(-__builtin_log1pf(-u[lane]));
        const float score = tokens.log_weight(tokens.row.logits[id]) + noise;
        if (score > best_score || (score == best_score && id < best)) best_score = score, best = id;
      }
    }
  };
  // The best token is always kept, and its score rules out most others.
  const int32_t start = best / kChunk;
  try_chunk(start);
  for (int32_t chunk = 0; chunk < tokens.row.chunks; ++chunk) {
    if (chunk != start) try_chunk(chunk);
  }
  return best;
}

float value_at(const SampleSetting& setting, int64_t row) {
  return setting.rows.data ? setting.rows.data[row * setting.rows.stride] : setting.shared;
}

Distribution filtered(const SampleArgs& args, int64_t index, const Row& row, Candidates list) {
  const float temperature = value_at(args.temperature, index);
  const float top_p = value_at(args.top_p, index), min_p = value_at(args.min_p, index);
  const int64_t top_k = args.top_k.data ? index_at(args.top_k, index) : args.shared_top_k;
  const bool warm = temperature >= kMinTemperature;

  Distribution tokens{row};
  if (warm) tokens.scale = 1 / (temperature < kMaxTemperature ? temperature : kMaxTemperature);
  if (!warm || top_k == 1 || top_p <= 0) {
    tokens.cut = {row.max, best_token(row)};
    return tokens;
  }
  if (0 < top_k && top_k < args.vocabulary) tokens.cut = top_k_cut(row, top_k, list);
  if (top_p < 1) tokens.cut = top_p_cut(tokens, top_p, list);
  if (min_p > 0) tokens.min_log_weight = min_p < 1 ? __builtin_logf(min_p) : 0;
  return tokens;
}

float logprob_of(int32_t id, Distribution tokens, Logprobs mode) {
  if (mode != Logprobs::processed) tokens = {tokens.row, mode == Logprobs::raw ? 1 : tokens.scale};
  return tokens.log_weight(tokens.row.logits[id]) - __builtin_logf(total_weight(tokens));
}

// `memory` has four arrays as long as the padded row, and then the chunks' maxima.
void sample_row(const SampleArgs& args, int64_t index, int32_t chunks, float* memory) {
  const int32_t padded = chunks * kChunk;
  Row row{memory, memory + 4 * padded, chunks, 0};
  const Candidates list{memory + padded, memory + 2 * padded,
                        reinterpret_cast<int32_t*>(memory + 3 * padded), 0};
  with_type(args.type, [&](auto element) {
    read_row(row_of<decltype(element)>(args.logits, index), args.vocabulary, row);
  });
  if (row.max == kInfinity) keep_only_infinities(row);

  int32_t id = 0;
  float logprob = -kInfinity;
  if (row.max > -kInfinity) {
    const Distribution tokens = filtered(args, index, row, list);
    const int64_t offset = args.offsets.data ? args.offsets.data[index * args.offsets.stride] : 0;
    id = draw(tokens, args.seeds.data[index * args.seeds.stride], offset);
    if (args.logprobs.data) logprob = logprob_of(id, tokens, args.logprobs_mode);
  }

  if (args.logprobs.data) args.logprobs.data[index * args.logprobs.stride] = logprob;
  if (args.ids.wide) {
    static_cast<int64_t*>(args.ids.data)[index * args.ids.stride] = id;
  } else {
    static_cast<int32_t*>(args.ids.data)[index * args.ids.stride] = id;
  }
}

}  // namespace

template <>
void run(const SampleArgs& args, Context& context) {
  const int32_t chunks = ceil_div(args.vocabulary, kChunk);
  const int64_t bytes = chunks * (4 * kChunk + 1) * sizeof(float), cost = 4 * (chunks + 8) * kChunk;
  parallel_with_scratch(args.rows, cost, bytes, context, [&](int64_t row, char* memory) {
    sample_row(args, row, chunks, reinterpret_cast<float*>(memory));
  });
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA

LLM_KERNELS_LAUNCH(SampleArgs)
