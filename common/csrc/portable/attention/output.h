// From sums to results, and the merging of sums over different keys.
#pragma once

#include "portable/attention/logits.h"
#include "portable/attention/plan.h"

namespace llm_kernels::attention {

// A softmax over some keys: their largest logit, and the sum of their weights relative to it.
struct alignas(8) Mass {
  float peak = kNoPeak, total = 0;
};

// Four adjacent channels of a row, over some keys.
struct Quad {
  Pack<float, 4> sums{};
  Mass mass;

  template <int N>
  DEVICE void add(const Quad (&others)[N]) {
    float peak = mass.peak;
#pragma unroll
    for (int n = 0; n < N; ++n) peak = device::fmax(peak, others[n].mass.peak);
    lower_to(peak);
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const Quad& other = others[n];
      const float weight = device::fast_exp2(other.mass.peak - peak);
      sums = Pack<float, 4>::of([&](int i) { return device::fma(other.sums[i], weight, sums[i]); });
      mass.total = device::fma(other.mass.total, weight, mass.total);
    }
  }

  // Adds up each aligned run of `lanes` lanes, a power of two.
  DEVICE void add_lanes(int lanes) {
    float peak = mass.peak;
#pragma unroll 1
    for (int mask = 1; mask < lanes; mask *= 2) peak = device::fmax(peak, shuffle_xor(peak, mask));
    lower_to(peak);
#pragma unroll 1
    for (int mask = 1; mask < lanes; mask *= 2) {
      sums = Pack<float, 4>::of([&](int i) { return sums[i] + shuffle_xor(sums[i], mask); });
      mass.total += shuffle_xor(mass.total, mask);
    }
  }

 private:
  DEVICE void lower_to(float peak) {
    const float decay = device::fast_exp2(mass.peak - peak);
    sums = Pack<float, 4>::of([&](int i) { return sums[i] * decay; });
    mass = {peak, mass.total * decay};
  }
};

// Adds the parts first, first + stride and so on. load(part) gives a Quad.
template <int kAtOnce, class Load>
DEVICE Quad add_parts(int first, int stride, int parts, Load load) {
  Quad sum;
#pragma unroll 1
  do {
    Quad loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i, first += stride) {
      loaded[i] = load(min(first, parts - 1));
      if (first >= parts) loaded[i].mass.peak = -INFINITY;
    }
    sum.add(loaded);
  } while (first < parts);
  return sum;
}

// The sums of split tiles' parts, in scratch memory.
struct Partials {
  float* sums;   // [slots, rows of a tile, value_size]
  Mass* masses;  // [slots, rows of a tile]

  DEVICE Mass& mass_of(const Batch& batch, int slot, int row) const {
    return masses[(slot << batch.tile_log) + row];
  }

  DEVICE float* sums_of(const Batch& batch, int slot, int row) const {
    return sums + ((slot << batch.tile_log) + row) * int(batch.args.cache.values.size);
  }
};

// Takes a row's mass over all of its keys, and gives the factor from a sum to its result. One of
// the row's threads `leads`, and writes its lse. find() gives the Row.
template <class Find>
DEVICE float finish_row(const AttentionArgs& args, Mass mass, float value_scale, bool leads,
                        Find find) {
  if (args.sinks.data || args.lse.data) {
    const Row row = find();
    if (args.sinks.data) {
      const float sink =
          load_as(args.sinks_type, args.sinks.data, row.head * args.sinks.stride) * kLog2E;
      const float peak = device::fmax(mass.peak, sink);
      const float decay = device::fast_exp2(mass.peak - peak);
      mass = {peak, device::fma(mass.total, decay, device::fast_exp2(sink - peak))};
      value_scale *= decay;
    }
    if (leads && args.lse.data) {
      args.lse.data[row.token * args.lse.token_stride + row.head * args.lse.head_stride] =
          (mass.peak + device::log2(mass.total)) * kLn2;
    }
  }
  return mass.total == 0 ? 0 : value_scale * device::fast_reciprocal(mass.total);
}

DEVICE char* out_row(const Batch& batch, uint32_t offset) {
  return batch.out.data + uint64_t{offset} * batch.out.unit;
}

DEVICE void store_quad(const Batch& batch, Row row, int channel, const Quad& quad,
                       float value_scale) {
  const float factor =
      finish_row(batch.args, quad.mass, value_scale, channel == 0, [&] { return row; });
  const auto pair = [&](int i) -> uint64_t {
    const float low = quad.sums[i] * factor, high = quad.sums[i + 1] * factor;
    return batch.args.type == Float::f16 ? device::round_to_f16x2(low, high)
                                         : device::round_to_bf16x2(low, high);
  };
  char* to = out_row(batch, batch.out.offset(row.token, row.head)) + 2 * channel;
  *reinterpret_cast<uint64_t*>(to) = pair(2) << 32 | pair(0);
}

// The tokens that belong to no sequence. Each block's first `warps` warps call this.
DEVICE void store_padding(const Batch& batch, const Survey& survey, int warps) {
  const int32_t inside = survey.end_token - survey.first_token;
  const uint32_t heads = batch.args.heads, rows = (int32_t(batch.args.tokens) - inside) * heads;
  if (rows == 0 || batch.min_queries > 1) return;  // then another kernel does it
#pragma unroll 1
  for (uint32_t n = device::block() * warps + warp(); n < rows; n += device::blocks() * warps) {
    const int32_t token = n / heads;
    const Row row{token < survey.first_token ? token : token + inside, int32_t(n % heads)};
#pragma unroll 1
    for (int channel = 4 * lane(); channel < batch.args.cache.values.size;
         channel += 4 * device::kWarp) {
      store_quad(batch, row, channel, {}, 0);
    }
  }
}

}  // namespace llm_kernels::attention
