#include "launch/moe.h"
#include "portable/pack.h"
#include "portable/selection.h"

namespace llm_kernels {
namespace {

constexpr int kTopkThreads = 256;

// Threads that share a row: at most a warp, unless the whole block is asked for.
constexpr int lanes_for(int wanted, int warp) {
  return wanted == kTopkThreads ? wanted : least(wanted, warp);
}

// A group of threads holds a row of up to kCapacity experts in registers, expert e on thread
// e % kLanes. After the softmax it picks one expert a round, and thread j writes slot j.
template <int kCapacity, int kWantedLanes>
struct TopkSoftmax : Kernel {
  static constexpr int kThreads = kTopkThreads;
  static constexpr int kLanes = lanes_for(kWantedLanes, device::kWarp);
  static constexpr int kEach = kCapacity / kLanes;
  using Shared = typename Group<kLanes>::Shared;
  TopkSoftmaxArgs args;

  // The logits of N experts, kLanes apart. Places past the last expert repeat it.
  template <int N>
  DEVICE void load_logits(int64_t token, int first, float (&logits)[N]) const {
    const auto each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < N; ++i) visit(logits[i], least(first + i * kLanes, args.experts - 1));
    };
    const auto load = [&](auto element) {
      const auto* row = row_of<decltype(element)>(args.logits, token);
      each([&](float& logit, int expert) { logit = load_float(row + expert); });
    };
    args.type == Float::f32 ? load(float{}) : args.type == Float::bf16 ? load(Bf16{}) : load(F16{});
    if (args.soft_cap != 0) {
      each([&](float& logit, int) { logit = args.soft_cap * device::tanh(logit / args.soft_cap); });
    }
    if (const auto [data, stride] = args.logit_bias; data) {
      each([data = data, stride = stride](float& logit, int e) { logit += data[e * stride]; });
    }
  }

  DEVICE void write_id(int64_t token, int slot, int32_t id) const {
    const int64_t at = token * args.ids.row_stride + slot * args.ids.column_stride;
    if (args.ids.wide) {
      static_cast<int64_t*>(args.ids.data)[at] = id;
    } else {
      static_cast<int32_t*>(args.ids.data)[at] = id;
    }
    if (args.source_rows.data) {
      row_of<int32_t>(args.source_rows, token)[slot] = int32_t(slot * args.tokens + token);
    }
  }

  DEVICE void operator()(Shared& shared) const {
    Group<kLanes> group(shared);
    const int member = unsigned(device::thread()) % kLanes;
    const int64_t place = int64_t{device::block()} * (unsigned(device::threads()) / kLanes) +
                          unsigned(device::thread()) / kLanes;
    // A group past the last token repeats it and writes nothing, so that its warp stays together.
    const int64_t token = least(place, args.tokens - 1);
    const bool writes = place == token;
    await_inputs();

    float biases[kEach] = {}, values[kEach];
    if (args.bias.data) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        biases[i] = args.bias.data[least(member + i * kLanes, args.experts - 1) * args.bias.stride];
      }
    }
    const bool padding =
        args.is_padding.data && args.is_padding.data[token * args.is_padding.stride];
    load_logits(token, member, values);

    float top = -INFINITY, total = 0;
#pragma unroll
    for (const float value : values) top = device::fmax(top, value);
    top = group.max(top);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      values[i] = device::exp(values[i] - top);
      total += member + i * kLanes < args.experts ? values[i] : 0;
    }
    // A NaN, a +inf or a row of -inf makes the total NaN, which fmax turns into probabilities of 0.
    const float share = 1 / group.sum(total);
    const auto probability = [share](float power) { return device::fmax(power * share, 0); };

    Candidates<kEach> candidates;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int expert = member + i * kLanes;
      const float score = device::fmax(probability(values[i]) + biases[i], -INFINITY);
      candidates.keys[i] = expert < args.experts ? key_of(score, expert) : 0;
    }
    candidates.sort();

    // A thread keeps the weight of its last slot in a register until the sum is known.
    float* weights = row_of<float>(args.weights, token);
    float weight = 0, chosen = 0;
    for (int first = 0; first < args.k; first += kLanes) {
      const int rounds = least(kLanes, args.k - first), slot = first + member;
      uint64_t key = 0;
#pragma unroll 1
      for (int round = 0; round < rounds; ++round) {
        const uint64_t best = candidates.take_best(group);
        if (round == member) key = best;
      }
      if (writes && slot < args.k) {
        weight = score_of(key);
        if (args.bias.data) {
          float logit[1];
          load_logits(token, index_of(key), logit);
          weight = probability(device::exp(logit[0] - top));
        }
        chosen += weight;
        write_id(token, slot, padding ? -1 : index_of(key));
        if (slot + kLanes < args.k) weights[slot] = weight;
      }
    }

    float factor = 1;
    if (args.renormalize) {
      chosen = group.sum(chosen);
      if (chosen > 0) factor = 1 / chosen;
    }
#pragma unroll 1
    for (int slot = member; writes && slot < args.k; slot += kLanes) {
      weights[slot] = (slot + kLanes < args.k ? weights[slot] : weight) * factor;
    }
  }
};

template <int kCapacity, int kWantedLanes>
bool launch_if_fits(const TopkSoftmaxArgs& args, Context& context) {
  if (args.experts > kCapacity) return false;
  const int lanes = lanes_for(kWantedLanes, device::traits(context).warp);
  const int threads = most(lanes, TUNE(threads, 128));
  device::launch(TopkSoftmax<kCapacity, kWantedLanes>{{}, args},
                 ceil_div(args.tokens, threads / lanes), threads, context);
  return true;
}

}  // namespace

void launch(const TopkSoftmaxArgs& args, Context& context) {
  if (TUNE(lanes, 0) == 2 && launch_if_fits<8, 2>(args, context)) return;
  if (TUNE(lanes, 0) == 8 && launch_if_fits<8, 8>(args, context)) return;
  if (TUNE(lanes, 0) == 32 && launch_if_fits<64, kAnyWarp>(args, context)) return;
  if (TUNE(lanes, 0) == 16 && launch_if_fits<64, 16>(args, context)) return;
  launch_if_fits<8, 4>(args, context) || launch_if_fits<32, 8>(args, context) ||
      launch_if_fits<64, kAnyWarp>(args, context) || launch_if_fits<128, kAnyWarp>(args, context) ||
      launch_if_fits<256, kAnyWarp>(args, context) ||
      launch_if_fits<384, kAnyWarp>(args, context) ||
      launch_if_fits<512, kAnyWarp>(args, context) ||
      launch_if_fits<1024, kTopkThreads>(args, context) ||
      launch_if_fits<kMaxExperts, kTopkThreads>(args, context);
}

}  // namespace llm_kernels
