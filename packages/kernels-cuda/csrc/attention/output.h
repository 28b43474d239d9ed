// Where a tile's sums go: to the output, or if it is split, to scratch memory to be merged.
#pragma once

#include "attention/rows.h"
#include "attention/softmax.h"

namespace llm_kernels {

// A softmax over some keys: their largest logit, and the sum of their weights relative to it.
struct alignas(8) Mass {
  float peak = kNoPeak, total = 0;
};

// Four adjacent channels of a row, over some keys.
struct alignas(16) Quad {
  Pack<float, 4> sums{};
  Mass mass;

  DEVICE void add(const Quad& other) {
    const float peak = device::fmax(mass.peak, other.mass.peak);
    const float own = device::fast_exp2(mass.peak - peak);
    const float its = device::fast_exp2(other.mass.peak - peak);
    sums =
        Pack<float, 4>::of([&](int i) { return device::fma(other.sums[i], its, sums[i] * own); });
    mass = {peak, device::fma(other.mass.total, its, mass.total * own)};
  }

  // Adds up each aligned run of `lanes` lanes, a power of two.
  DEVICE void add_lanes(int lanes) {
    float peak = mass.peak;
    for (int mask = 1; mask < lanes; mask *= 2) peak = device::fmax(peak, shuffle_xor(peak, mask));
    const float own = device::fast_exp2(mass.peak - peak);
    sums = Pack<float, 4>::of([&](int i) { return sums[i] * own; });
    mass = {peak, mass.total * own};
    for (int mask = 1; mask < lanes; mask *= 2) {
      sums = Pack<float, 4>::of([&](int i) { return sums[i] + shuffle_xor(sums[i], mask); });
      mass.total += shuffle_xor(mass.total, mask);
    }
  }
};

// The results of split tiles' parts.
struct Partials {
  float* sums;   // [slots, rows of a tile, value_size]
  Mass* masses;  // [slots, rows of a tile]

  static DEVICE int place(const Batch& batch, int slot, int row) {
    return (slot << batch.tile_log) + row;
  }

  DEVICE float* sums_of(const Batch& batch, int slot, int row) const {
    return sums + place(batch, slot, row) * int(batch.args.cache.values.size);
  }
};

// One row's result, over all of its keys.
class RowOutput {
 public:
  // One of the row's threads `leads`, and writes its lse.
  DEVICE RowOutput(const Batch& batch, const Work& work, int row, Mass mass, bool leads) {
    const AttentionArgs& args = batch.args;
    const Work::Row place = work.row(batch, row);
    float decay = 1;
    if (args.sinks.data) {
      const float sink = sink_of(args, place.head) * kLog2E, peak = device::fmax(mass.peak, sink);
      decay = device::fast_exp2(mass.peak - peak);
      mass = {peak, device::fma(mass.total, decay, device::fast_exp2(sink - peak))};
    }
    const float scale = decay * cache_scale(args.cache.values, work.kv_head);
    factor_ = mass.total == 0 ? 0 : scale * device::fast_reciprocal(mass.total);
    out_ = address_of(args.out, place);
    if (leads && args.lse.data) {
      args.lse.data[place.token * args.lse.token_stride + place.head * args.lse.head_stride] =
          (mass.peak + __log2f(mass.total)) * kLn2;
    }
  }

  DEVICE float factor() const { return factor_; }  // from a sum to its result

  DEVICE void store(int channel, uint32_t low_pair, uint32_t high_pair) const {
    *reinterpret_cast<uint64_t*>(out_ + 2 * channel) = uint64_t{high_pair} << 32 | low_pair;
  }

  DEVICE void store(int channel, const Pack<float, 4>& sums, Float type) const {
    const auto pair = [&](int i) {
      const float low = sums[i] * factor_, high = sums[i + 1] * factor_;
      return type == Float::f16 ? device::round_to_f16x2(low, high)
                                : device::round_to_bf16x2(low, high);
    };
    store(channel, pair(0), pair(2));
  }

 private:
  static DEVICE float sink_of(const AttentionArgs& args, int32_t head) {
    const auto load = [&](auto element) {
      return load_float(static_cast<const decltype(element)*>(args.sinks.data) +
                        head * args.sinks.stride);
    };
    const Float type = args.sinks_type;
    return type == Float::f32 ? load(float{}) : type == Float::f16 ? load(F16{}) : load(Bf16{});
  }

  char* out_;
  float factor_;
};

DEVICE void store_result(const Batch& batch, const Work& work, int row, int channel,
                         const Quad& quad) {
  RowOutput(batch, work, row, quad.mass, channel == 0).store(channel, quad.sums, batch.args.type);
}

}  // namespace llm_kernels
