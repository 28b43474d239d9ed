// Threads take tokens. A token's row stays on the stack, padded to whole vectors.
#include "dispatch.h"
#include "launch/moe.h"
#include "ranking.h"
#include "simd/functions.h"
#include "threads.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {
namespace {

// Each pick scans the row. On Zen 4 a sort costs about 24 picks of 256 experts, or 90 of 4096.
constexpr int32_t kMaxPicks = 64;

// The key of padding and of experts picked or ruled out, below that of -inf.
constexpr int32_t kTaken = INT32_MIN;

// Fills `row` with the token's logits, capped and biased, and returns the largest.
float read_logits(const TopkArgs& args, int64_t token, float* row) {
  widen(row, args.logits, args.type, token, 0, args.experts);
  F32 largest = splat(-kInfinity);
  for_lanes(args.experts, [&](int64_t i, auto count) {
    F32 v = load(row + i);
    if (args.soft_cap != 0.0f) v = args.soft_cap * tanh(v / args.soft_cap);
    if (args.logit_bias.data) v += load(args.logit_bias, i, count);
    v = lane_numbers() < int{count} ? v : splat(-kInfinity);
    largest = max(v, largest);
    store(row + i, v);
  });
  return largest_of(largest);
}

// Returns whether the row is finite.
bool softmax(const TopkArgs& args, const float* logits, float largest, float* row) {
  F32 sums = {};
  for (int32_t i = 0; i < args.experts; i += kLanes) {
    const F32 e = exp(load(logits + i) - largest);
    sums += e;
    store(row + i, e);
  }
  const float factor = 1.0f / sum_of(sums);  // NaN if the row has NaN or +inf, or is all -inf
  for (int32_t i = 0; i < args.experts; i += kLanes) {
    store(row + i, factor == factor ? load(row + i) * factor : F32{});
  }
  return factor == factor;
}

// Returns false for a softmax that is not finite.
bool score(const TopkArgs& args, int64_t token, float* logits, float* row) {
  const float largest = read_logits(args, token, logits);
  if (args.scoring == Scoring::softmax) return softmax(args, logits, largest, row);
  for_lanes(args.experts, [&](int64_t i, int count) {
    // The padding is -inf, whose exponential would underflow, and that is slow.
    F32 v = lane_numbers() < count ? load(logits + i) : F32{};
    if (args.scoring == Scoring::sigmoid) v = sigmoid(v);
    store(row + i, abs(v) < kInfinity ? v : F32{});
  });
  return true;
}

// Maps the bits of a float to an integer that sorts as the float does, and back.
template <class Bits>
Bits flip(Bits bits) {
  return bits ^ (bits >> 31 & INT32_MAX);
}

// NaN ranks as -inf, and -0 as 0.
I32 key_of(F32 rank) { return flip(I32(max(rank + 0.0f, splat(-kInfinity)))); }

void make_keys(const TopkArgs& args, const float* logits, const float* probabilities,
               int32_t* keys) {
  for_lanes(args.experts, [&](int64_t i, auto count) {
    F32 rank = load(probabilities + i);
    if (args.bias.data) {
      rank += load(args.bias, i, count);
    } else if (args.scoring == Scoring::sigmoid) {
      rank = load(logits + i) >= kMinSigmoidLogit ? rank : load(logits + i);
    }
    store_bits(keys + i, lane_numbers() < int{count} ? key_of(rank) : I32{} + kTaken);
  });
}

int32_t pick_best(int32_t* keys, int32_t experts) {
  I32 best = I32{} + kTaken, where = {};
  for (int32_t i = 0; i < experts; i += kLanes) {
    const I32 key = load_bits<I32>(keys + i);
    where = key > best ? I32{} + i : where;
    best = key > best ? key : best;
  }
  const I32 tied = best == largest_of(best);
  const int32_t expert = -largest_of(tied ? -(where + lane_numbers()) : I32{} + kTaken);
  // A whole vector is stored, as the next scan would stall on a narrower store.
  const int32_t lane = expert % kLanes;
  int32_t* home = keys + (expert - lane);
  store_bits(home, lane_numbers() == lane ? I32{} + kTaken : load_bits<I32>(home));
  return expert;
}

// The key of a group's best rank, or with a bias of the sum of its best two.
int32_t key_of_group(const int32_t* keys, int32_t size, bool biased) {
  int32_t first = kTaken, second = kTaken;
  for (int32_t i = 0; i < size; ++i) {
    second = max(second, min(first, keys[i]));
    first = max(first, keys[i]);
  }
  return biased ? key_of(F32(I32{} + flip(first)) + F32(I32{} + flip(second)))[0] : first;
}

void drop_worst_groups(const TopkArgs& args, int32_t* keys) {
  const int32_t size = args.experts / args.groups;
  int32_t groups[kMaxGroups];
  for (int32_t g = 0; g < kMaxGroups; ++g) {
    groups[g] = g < args.groups ? key_of_group(keys + g * size, size, args.bias.data) : kTaken;
  }
  for (int32_t i = 0; i < args.kept_groups; ++i) pick_best(groups, args.groups);
  for (int32_t g = 0; g < args.groups; ++g) {
    if (groups[g] == kTaken) continue;
    for (int32_t i = 0; i < size; ++i) keys[g * size + i] = kTaken;
  }
}

void write_id(const IndexTable& ids, int64_t token, int64_t slot, int32_t id) {
  const int64_t offset = token * ids.row_stride + slot * ids.column_stride;
  if (ids.wide) {
    static_cast<int64_t*>(ids.data)[offset] = id;
  } else {
    static_cast<int32_t*>(ids.data)[offset] = id;
  }
}

float sum_in_order(const float* values, int32_t count) {
  float sum = 0.0f;
  for (int32_t i = 0; i < count; ++i) sum += values[i];
  return sum;
}

// Replaces a softmax's or a sigmoid's weights by numbers in the same ratios, the largest about 1.
void lift_weights(const TopkArgs& args, const float* logits, const int32_t* chosen,
                  float* weights) {
  float top = -kInfinity;
  for (int32_t slot = 0; slot < args.k; ++slot) {
    if (logits[chosen[slot]] > top) top = logits[chosen[slot]];
  }
  for (int32_t slot = 0; slot < args.k; ++slot) {
    const F32 logit = splat(logits[chosen[slot]]);
    F32 ratio = exp(logit - top);
    if (args.scoring == Scoring::sigmoid) ratio /= 1.0f + exp(logit);
    weights[slot] = max(ratio, F32{})[0];
  }
}

void renormalise(const TopkArgs& args, const float* logits, const int32_t* chosen, float* weights) {
  float sum = sum_in_order(weights, args.k), drop = 1.0f;
  if (!(__builtin_fabsf(sum) < kInfinity)) {
    drop = kScoreDrop, sum = 0.0f;
    for (int32_t slot = 0; slot < args.k; ++slot) sum += weights[slot] * drop;
  } else if (sum < kMinScoreSum && args.scoring != Scoring::given) {
    bool underflowed = false;
    for (int32_t slot = 0; slot < args.k; ++slot) underflowed |= weights[slot] < kMinNormal;
    if (underflowed) lift_weights(args, logits, chosen, weights);
    sum = sum_in_order(weights, args.k);
  }
  if (sum <= 0.0f) return;
  // A tiny sum has no finite reciprocal.
  for (int32_t slot = 0; slot < args.k; ++slot) weights[slot] = weights[slot] * drop / sum;
}

void route(const TopkArgs& args, int64_t token) {
  float logits[kMaxExperts], probabilities[kMaxExperts];
  int32_t keys[kMaxExperts], chosen[kMaxExperts];
  const bool finite = score(args, token, logits, probabilities);
  make_keys(args, logits, probabilities, keys);
  if (args.kept_groups < args.groups) drop_worst_groups(args, keys);
  if (args.k > kMaxPicks) {
    rank_by_sorting(keys, args.experts, args.k, chosen);
  } else {
    for (int32_t slot = 0; slot < args.k; ++slot) chosen[slot] = pick_best(keys, args.experts);
  }

  float* weights = row_of<float>(args.weights, token);
  for (int32_t slot = 0; slot < args.k; ++slot) weights[slot] = probabilities[chosen[slot]];
  if (args.renormalize && finite) renormalise(args, logits, chosen, weights);
  const bool padding = args.is_padding.data && args.is_padding.data[token * args.is_padding.stride];
  for (int32_t slot = 0; slot < args.k; ++slot) {
    weights[slot] *= args.scale;
    write_id(args.ids, token, slot, padding ? -1 : chosen[slot]);
    if (args.source_rows.data) {
      row_of<int32_t>(args.source_rows, token)[slot] =
          static_cast<int32_t>(slot * args.tokens + token);
    }
  }
}

}  // namespace

template <>
void run(const TopkArgs& args, Context&) {
  const int64_t cost = int64_t{args.experts + 64} * (args.k + 4) / 2;
  parallel_for(args.tokens, cost, [&](int64_t token) { route(args, token); });
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA

LLM_KERNELS_LAUNCH(TopkArgs)
