// What both kernels of `sample` know of a row: its settings, its logits and their weights.
#pragma once

#include "launch/sample.h"
#include "portable/indexing.h"
#include "portable/pack.h"

namespace llm_kernels::sampling {

constexpr float kInfinity = INFINITY;

struct alignas(8) Token {
  float logit;
  int32_t id;
};

// Keeps the tokens that rank no lower than one with this logit and id.
struct Cut {
  float logit = -kInfinity;
  int32_t id = INT32_MAX;

  static DEVICE Cut ahead_of(Token token) { return {token.logit, token.id - 1}; }

  DEVICE bool keeps(Token token) const {
    return (token.logit > logit) | ((token.logit == logit) & (token.id <= id));
  }

  DEVICE Cut stricter(Cut other) const { return keeps({other.logit, other.id}) ? other : *this; }
};

// How a row is drawn from: the first of these that applies.
enum class Method { greedy, top_k, top_p, min_p, unfiltered };

struct Settings {
  Method method;
  float temperature, scale;  // in range, and its reciprocal
  float top_p, min_p;
  int32_t top_k;
  float logprob_scale;
  bool logprob_of_all, logprob_of_kept;  // which tokens a logprob refers to, if one is wanted

  DEVICE Settings(const SampleArgs& args, int64_t row) {
    const auto value = [&](const SampleSetting& setting) {
      return setting.rows.data ? setting.rows.data[row * setting.rows.stride] : setting.shared;
    };
    temperature = value(args.temperature);
    top_p = value(args.top_p), min_p = value(args.min_p);
    const int64_t k = args.top_k.data ? read(args.top_k, row) : args.shared_top_k;
    top_k = int32_t(k);

    const bool warm = temperature >= kMinTemperature;
    temperature = warm ? device::fmin(temperature, kMaxTemperature) : 1;
    scale = 1 / temperature;
    // Below this, a token may matter whose distance from the row's max overflows. Its chunk's bound
    // on the scores would not show that, so the row goes without.
    constexpr float kMinScaleForBounds = 0x1p-100f;
    method = !warm || k == 1 || top_p <= 0             ? Method::greedy
             : 0 < k && k < args.vocabulary            ? Method::top_k
             : top_p < 1                               ? Method::top_p
             : min_p > 0 || scale < kMinScaleForBounds ? Method::min_p
                                                       : Method::unfiltered;
    logprob_scale = args.logprobs_mode == Logprobs::raw ? 1 : scale;
    logprob_of_all = args.logprobs.data &&
                     (args.logprobs_mode != Logprobs::processed || method == Method::unfiltered);
    logprob_of_kept = args.logprobs.data && !logprob_of_all;
  }
};

// The weights exp((logit - max) * scale), of logits that are not NaN.
struct Softmax {
  float max, scale;

  // The minimum makes 0 of inf - inf.
  DEVICE float below_max(float logit) const { return device::fmin(logit - max, 0); }

  // Never fused with a sum, so that it has the same bits wherever it is used.
  DEVICE float log_weight(float logit) const {
    return device::unfused_product(below_max(logit), scale);
  }

  DEVICE float weight(float logit) const {
    return device::fast_exp2(below_max(logit) * (scale * kLog2E));
  }
};

// Weights are summed over a row as whole multiples of 1 / kMassScale, so that no order matters.
using Mass = uint64_t;
constexpr float kMassScale = 0x1p40f;

DEVICE Mass mass_of(float weight) { return device::round_to_u64(weight * kMassScale); }

// The logits of eight tokens as they lie in memory, so that a thread need not wait for their load.
struct Octet {
  static constexpr int kTokens = 8;
  uint32_t words[kTokens];  // a 16-bit type fills the first half

  template <class T>
  DEVICE void widen(float (&logits)[kTokens]) const {
    Pack<T, kTokens> pack;
#pragma unroll
    for (int i = 0; i < pack.kWords; ++i) pack.words[i] = words[i];
#pragma unroll
    for (int i = 0; i < kTokens; ++i) logits[i] = pack[i];
  }
};

// A row of logits. Past its end, it reads as NaN.
struct Logits {
  const char* data;
  Float type;
  int32_t vocabulary;
  bool whole_octets;  // whether it consists of octets that are aligned to 16 bytes

  DEVICE Logits(const SampleArgs& args, int64_t row, Float type, bool whole_octets)
      : data(static_cast<const char*>(args.logits.data) + row * args.logits.stride * size_of(type)),
        type(type),
        vocabulary(args.vocabulary),
        whole_octets(whole_octets) {}

  DEVICE float operator[](int32_t id) const {
    if (type == Float::f32) return load_float(as<float>() + id);
    const uint16_t bits = as<uint16_t>()[id];
    return type == Float::f16 ? device::widen_f16(bits) : Pack<Bf16, 1>{{bits}}[0];
  }

  // Loads the octets that start at the tokens first(0), first(1) and so on.
  template <int N, class First>
  DEVICE void load(Octet (&octets)[N], First first) const {
    type == Float::f32 ? load_as<float>(octets, first) : load_as<F16>(octets, first);
  }

  DEVICE void widen(const Octet& octet, float (&logits)[Octet::kTokens]) const {
    if (type == Float::bf16) return octet.widen<Bf16>(logits);
    type == Float::f16 ? octet.widen<F16>(logits) : octet.widen<float>(logits);
  }

  // Calls visit(*this) in a branch for each type, where the compiler knows it.
  template <class Visit>
  DEVICE void with_fixed_type(Visit visit) const {
    const auto as_type = [&](Float fixed) {
      Logits copy = *this;
      copy.type = fixed;
      return copy;
    };
    if (type == Float::bf16) return visit(as_type(Float::bf16));
    type == Float::f16 ? visit(as_type(Float::f16)) : visit(as_type(Float::f32));
  }

 private:
  template <class T>
  DEVICE const T* as() const {
    return reinterpret_cast<const T*>(data);
  }

  template <class T, int kTokens>
  DEVICE Pack<T, kTokens> load_or_nan(int32_t first) const {
    Pack<T, kTokens> pack;
#pragma unroll
    for (int i = 0; i < pack.kWords; ++i) pack.words[i] = typename Pack<T, kTokens>::Word(~0u);
    if (first < vocabulary) pack = pack.load(as<T>() + first);
    return pack;
  }

  template <class T, int N, class First>
  DEVICE void load_as(Octet (&octets)[N], First first) const {
    using Whole = Pack<T, Octet::kTokens>;
    const auto load_each = [&](auto load_one) {
#pragma unroll
      for (int n = 0; n < N; ++n) {
        const Whole pack = load_one(first(n));
#pragma unroll
        for (int i = 0; i < Whole::kWords; ++i) octets[n].words[i] = pack.words[i];
      }
    };
    if (whole_octets) {
      load_each([&](int32_t id) { return load_or_nan<T, Octet::kTokens>(id); });
    } else {
      load_each([&](int32_t id) {
        return Whole::join([&](int i) { return load_or_nan<T, 1>(id + i); });
      });
    }
  }
};

}  // namespace llm_kernels::sampling
