// Choosing the experts of one token.
#pragma once

#include "portable/activation.h"
#include "portable/expert_groups.h"

namespace llm_kernels {

constexpr int kRouterThreads = 128;  // unless a row wants more

// Threads that share a row: at most a warp, unless a whole block is asked for, or a lane would have
// more experts than the bits with which its shortlist marks them.
constexpr int lanes_for(int capacity, int wanted, int warp) {
  return wanted > kAnyWarp ? wanted : capacity > 32 * warp ? kRouterThreads : min(wanted, warp);
}

// Rows longer than this are rare, so one kernel serves all types of logits and looks the type up as
// it runs. AnyFloat is a byte of them.
constexpr int kMaxTypedExperts = 512;
enum class AnyFloat : uint8_t {};

// A group of threads holds a row of up to kCapacity experts in registers, expert e on member
// e % kLanes. Member j writes slot j.
template <class T, int kCapacity, int kWantedLanes>
class Router {
 public:
  static constexpr int kLanes = lanes_for(kCapacity, kWantedLanes, device::kWarp);
  static constexpr int kEach = kCapacity / kLanes;

  static constexpr int kExperts = kCapacity, kThreads = max(kWantedLanes, kRouterThreads);

  static int rows_per_block(const Context& context) {
    return kThreads / lanes_for(kCapacity, kWantedLanes, device::traits(context).warp);
  }

  struct Row {
    Selection<kLanes, kEach> selection;
    ExpertGroups<kLanes, kEach> groups;
    float weights[kCapacity];
  };

  // A group past the last token repeats it and writes nothing, so that its warp stays together.
  DEVICE Router(const TopkArgs& args, const Divisor& group_size, int64_t place,
                typename Group<kLanes>::Shared& shared)
      : args_(args),
        group_size_(group_size),
        group_(shared),
        token_(min(place, args.tokens - 1)),
        slots_(place == token_ ? args.k : 0),
        logits_(address_of(group_.member())),
        own_(outputs(group_.member())) {}

  DEVICE void await() {
    hold(own_.weight, own_.id, own_.source_row, own_.source, slots_);
    await_inputs(logits_, own_.weight, own_.id, own_.source_row);
  }

  DEVICE int slots() const { return slots_; }

  DEVICE void choose(Row& row) {
    float values[kEach], biases[kEach] = {};
    typed(logits_, [&](auto* from) {
      each([&](int i, int) { values[i] = holds(i) ? load_float(from + i * kLanes) : -INFINITY; });
    });
    if (args_.bias.data) load(args_.bias, biases);
    if (args_.soft_cap != 0 || args_.logit_bias.data) adjust(values);
    uint32_t orders[kEach];
    if (args_.scoring == Scoring::softmax) {
      softmax(values);
      each([&](int i, int) { orders[i] = device::bits_of(values[i]) + 1; });
    } else if (args_.scoring == Scoring::sigmoid && !args_.bias.data) {
      each([&](int i, int) {
        const float logit = device::fmax(values[i], -INFINITY);
        values[i] = sigmoid(logit);
        // order_of() a score, or a negative logit.
        orders[i] = logit >= kMinSigmoidLogit ? device::bits_of(values[i]) | 0x80000000u
                                              : ~device::bits_of(logit);
      });
    } else if (args_.scoring == Scoring::sigmoid) {
      each([&](int i, int) { values[i] = device::fmax(sigmoid(values[i]), 0); });
    } else {
      each([&](int i, int) { values[i] = device::fabs(values[i]) < INFINITY ? values[i] : 0; });
    }

    each([&](int i, int expert) { row.weights[expert] = values[i]; });
    if (args_.bias.data || args_.scoring == Scoring::given) {
      each([&](int i, int) { orders[i] = rank_order(values[i] + biases[i]); });
    }
    each([&](int i, int) { orders[i] = holds(i) ? orders[i] : 0; });
    if (args_.groups > 1) row.groups.keep_best(args_, group_size_, orders);
    row.selection.select(group_, orders, args_.k);
  }

  DEVICE void write(Row& row) {
    const uint16_t* chosen = row.selection.chosen;
    const int member = group_.member(), expert = chosen[min(member, args_.k - 1)];
    float weight = row.weights[expert], divisor = 1;
    if (args_.renormalize) {
      float total = member < args_.k ? weight : 0;
#pragma unroll 1
      for (int slot = member + kLanes; slot < args_.k; slot += kLanes)
        total += row.weights[chosen[slot]];
      const bool few = !Group<kLanes>::kBlock && args_.k <= kFewSlots;
      total = few ? lanes_sum<min(kLanes, kFewSlots)>(total) : group_.sum(total);
      // The first member has the total, however few lanes made it.
      const bool outside =
          (Group<kLanes>::kBlock || member == 0) && !(total >= min_total_ && total < INFINITY);
      if (__builtin_expect(group_.any_in_warp(outside), false))
        rescale(row, outside, weight, total);
      if (total > 0) divisor = total;  // a tiny sum has no finite reciprocal
    }
    int32_t padding = 0;
    if (const auto [flags, stride] = args_.is_padding; flags && flags[token_ * stride])
      padding = -1;
    const auto put = [&](const Outputs& to, int32_t id, float value) {
      *to.weight = (args_.renormalize ? value / divisor : value) * args_.scale;
      to.id[0] = id | padding;
      if (args_.ids.wide) to.id[1] = padding;
      if (args_.source_rows.data) *to.source_row = to.source;
    };
    if (member < slots_) put(own_, expert, weight);
#pragma unroll 1
    for (int slot = member + kLanes; slot < slots_; slot += kLanes) {
      put(outputs(slot), chosen[slot], row.weights[chosen[slot]]);
    }
  }

 private:
  static constexpr bool kAnyType = std::is_same_v<T, AnyFloat>;
  static constexpr int kFewSlots = 8;  // whose sum takes only as many lanes

  DEVICE const T* address_of(int expert) const {
    if constexpr (kAnyType) {
      const int bytes = args_.type == Float::f32 ? 4 : 2;
      return row_of<T>(args_.logits, token_ * bytes) + expert * bytes;
    } else {
      return row_of<T>(args_.logits, token_) + expert;
    }
  }

  // Calls visit() with `logit` as a pointer to its own type.
  template <class Visit>
  DEVICE void typed(const T* logit, Visit visit) const {
    if constexpr (!kAnyType) {
      visit(logit);
    } else if (args_.type == Float::f32) {
      visit(reinterpret_cast<const float*>(logit));
    } else if (args_.type == Float::f16) {
      visit(reinterpret_cast<const F16*>(logit));
    } else {
      visit(reinterpret_cast<const Bf16*>(logit));
    }
  }

  DEVICE bool holds(int i) const {
    if constexpr (kAnyType) {
      if ((i + 1) * kLanes <= kMaxTypedExperts) return true;
    }
    return i * kLanes < args_.experts - group_.member();
  }

  template <class Visit>
  DEVICE void each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) visit(i, i * kLanes + group_.member());
  }

  DEVICE void load(Strided<const float> from, float (&to)[kEach]) const {
    const float* next = from.data + group_.member() * from.stride;
    each([&](int i, int) {
      to[i] = holds(i) ? *next : 0;
      next += kLanes * from.stride;
    });
  }

  DEVICE float capped(float logit) const {
    return args_.soft_cap * device::tanh(logit / args_.soft_cap);
  }

  DEVICE void adjust(float (&logits)[kEach]) const {
    float biases[kEach] = {};
    if (args_.logit_bias.data) load(args_.logit_bias, biases);
    each([&](int i, int) {
      if (args_.soft_cap != 0 && holds(i)) logits[i] = capped(logits[i]);
      logits[i] += biases[i];
    });
  }

  DEVICE void softmax(float (&values)[kEach]) {
    // fmin makes a NaN +inf. An infinite top leaves only 0 and NaN, which fmax turns into 0.
    float top = -INFINITY, total = 0, share = 1;
    each([&](int i, int) { top = device::fmax(top, device::fmin(values[i], INFINITY)); });
    top = group_.max(top);
    if (top == INFINITY) min_total_ = 0;  // its weights stay 0
    each([&](int i, int) { total += values[i] = device::exp(values[i] - top); });
    // Renormalising cancels the total, unless a bias needs the probabilities themselves.
    if (!args_.renormalize || args_.bias.data) share = 1 / group_.sum(total);
    each([&](int i, int) { values[i] = device::fmax(values[i] * share, 0); });
  }

  // One expert's logit, read again. A NaN counts as -inf.
  DEVICE float logit_of(int expert) const {
    float logit;
    typed(address_of(expert), [&](auto* from) { logit = load_float(from); });
    if (args_.soft_cap != 0) logit = capped(logit);
    if (const auto [data, stride] = args_.logit_bias; data) logit += data[expert * stride];
    return device::fmax(logit, -INFINITY);
  }

  // Where a member finds the total `outside` its range, replaces the chosen scores and their total
  // by numbers in the same ratios. Other rows of the warp keep theirs.
  DEVICE void rescale(Row& row, bool outside, float& own, float& total) {
    const bool given = args_.scoring == Scoring::given;
    const auto each_chosen = [&](auto visit) {
#pragma unroll 1
      for (int slot = group_.member(); slot < args_.k; slot += kLanes)
        visit(row.selection.chosen[slot]);
    };
    float top = -INFINITY, sum = 0;
    bool lost = given;
    each_chosen([&](int expert) {
      top = device::fmax(top, logit_of(expert));
      lost |= row.weights[expert] < 0x1p-126f;
    });
    top = group_.max(top);
    const auto share_of = [&](int expert) {
      if (given) return row.weights[expert] * kScoreDrop;
      const float logit = logit_of(expert), ratio = device::fmax(device::exp(logit - top), 0);
      return args_.scoring == Scoring::sigmoid ? ratio / (1 + device::exp(logit)) : ratio;
    };
    each_chosen([&](int expert) { sum += share_of(expert); });
    sum = group_.sum(sum);
    const uint32_t any_outside = group_.max(uint32_t{outside}),
                   any_lost = group_.max(uint32_t{lost});
    group_.sync();
    if (!any_outside || !any_lost) return;
    total = sum;
    if (!(sum > 0)) return;
    each_chosen([&](int expert) { row.weights[expert] = share_of(expert); });
    if (group_.member() < args_.k) own = row.weights[row.selection.chosen[group_.member()]];
  }

  struct Outputs {
    float* weight;
    int32_t *id, *source_row;
    int32_t source;
  };

  DEVICE Outputs outputs(int slot) const {
    return {row_of<float>(args_.weights, token_) + slot,
            const_cast<int32_t*>(entry(args_.ids, token_, slot).words),
            row_of<int32_t>(args_.source_rows, token_) + slot,
            int32_t(slot * args_.tokens + token_)};
  }

  const TopkArgs& args_;
  const Divisor& group_size_;
  Group<kLanes> group_;
  int64_t token_;
  int slots_;  // that this group writes
  const T* logits_;
  float min_total_ = args_.scoring == Scoring::given ? -0x1.fffffep127f : kMinScoreSum;
  Outputs own_;  // of the slot with this member's number
};

// Calls visit((Router<...>*)nullptr) with the smallest router that holds the experts. On an H200,
// few experts are fastest at four a thread, and from 33 on with a warp and its shortlist.
template <class Visit>
void with_router(const TopkArgs& args, Visit&& visit) {
  const auto fits = [&](auto element, auto capacity, auto lanes) {
    if (args.experts <= capacity)
      visit(static_cast<Router<decltype(element), capacity, lanes>*>(nullptr));
    return args.experts <= capacity;
  };
  const Int<kAnyWarp> warp;
  if (args.experts <= kMaxTypedExperts) {
    return with_type(args.type, [&](auto type) {
      fits(type, Int<8>{}, Int<2>{}) || fits(type, Int<32>{}, Int<8>{}) ||
          fits(type, Int<64>{}, warp) || fits(type, Int<128>{}, warp) ||
          fits(type, Int<256>{}, warp) || fits(type, Int<384>{}, warp) ||
          fits(type, Int<kMaxTypedExperts>{}, warp);
    });
  }
  // These add up the chosen weights in the same order, as long as each slot has its own thread.
  const AnyFloat any{};
  (args.k <= 32 && fits(any, Int<768>{}, warp)) ||
      (args.k <= 128 &&
       (fits(any, Int<1024>{}, Int<128>{}) || fits(any, Int<2048>{}, Int<128>{}))) ||
      fits(any, Int<kMaxExperts>{}, Int<256>{});
}

}  // namespace llm_kernels
