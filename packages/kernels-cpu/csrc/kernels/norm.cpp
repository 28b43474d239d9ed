// Threads take whole rows, so that the second pass finds its row in cache.
#include "launch/norm.h"

#include "dispatch.h"
#include "simd/simd.h"
#include "threads.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {
namespace {

// Summing by runs of this many keeps the rounding error of a long row small.
constexpr int64_t kRun = 512;

// The sum of the squares of value(i, count) over a row. Its order depends on the length alone.
template <class Value>
double sum_of_squares(int64_t size, Value value) {
  constexpr int kChains = 4;  // hides the latency of the sum
  double total = 0;
  for (int64_t i = 0; i < size;) {
    const int64_t end = min(i + kRun, size);
    F32 sums[kChains] = {};
    const auto add = [&](F32& sum, F32 v) { sum = multiply_add(v, v, sum); };
    for (; i + kChains * kLanes <= end; i += kChains * kLanes) {
#pragma GCC unroll 4
      for (int j = 0; j < kChains; ++j) add(sums[j], value(i + j * kLanes, All{}));
    }
    for_lanes(end - i, [&](int64_t j, auto count) { add(sums[0], value(i + j, count)); });
    total += sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
    i = end;
  }
  return total;
}

// weigh(values, i, count) multiplies by the weights from column i on.
template <class T, class Weigh>
void normalise(const RmsNormArgs& args, int64_t row, Weigh weigh) {
  const T* x = row_of<T>(args.input, args.outer, row);
  double squares;
  if (args.residual.data) {
    T* residual = row_of<T>(args.residual, args.outer, row);
    squares = sum_of_squares(args.hidden, [=](int64_t i, auto count) {
      store(residual + i, load(x + i, count) + load(residual + i, count), count);
      return load(residual + i, count);
    });
    x = residual;
  } else {
    squares =
        sum_of_squares(args.hidden, [=](int64_t i, auto count) { return load(x + i, count); });
  }
  const float factor = 1.0f / __builtin_sqrtf(static_cast<float>(squares / args.hidden) + args.eps);
  T* out = row_of<T>(args.out, args.outer, row);
  for_lanes(args.hidden, [=](int64_t i, auto count) {
    store(out + i, weigh(load(x + i, count) * factor, i, count), count);
  });
}

template <class T, class Weigh>
void normalise_rows(const RmsNormArgs& args, Weigh weigh) {
  parallel_for(args.outer.rows, args.hidden, [&](int64_t row) { normalise<T>(args, row, weigh); });
}

}  // namespace

template <>
void run(const RmsNormArgs& args, Context&) {
  with_type(args.type, [&](auto element) {
    using T = decltype(element);
    normalise_rows<T>(args,
                      [weight = static_cast<const T*>(args.weight)](F32 v, int64_t i, auto count) {
                        return weight ? v * load(weight + i, count) : v;
                      });
  });
}

template <>
void run(const OffsetNormArgs& args, Context&) {
  with_type(args.type, [&](auto element) {
    using T = decltype(element);
    const auto run_with = [&](const auto* weight) {
      normalise_rows<T>(args, [weight, offset = args.weight_offset](F32 v, int64_t i, auto count) {
        return v * (load(weight + i, count) + offset);
      });
    };
    args.weight_type == Float::f32 ? run_with(static_cast<const float*>(args.weight))
                                   : run_with(static_cast<const T*>(args.weight));
  });
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA

LLM_KERNELS_LAUNCH(RmsNormArgs)
LLM_KERNELS_LAUNCH(OffsetNormArgs)
