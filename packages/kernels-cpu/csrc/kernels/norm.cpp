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
    const int64_t end = least(i + kRun, size);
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

template <class T>
void normalise(const RmsNormArgs& args, int64_t row) {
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
  const T* weight = static_cast<const T*>(args.weight);
  T* out = row_of<T>(args.out, args.outer, row);
  for_lanes(args.hidden, [=](int64_t i, auto count) {
    const F32 v = load(x + i, count) * factor;
    store(out + i, weight ? v * load(weight + i, count) : v, count);
  });
}

}  // namespace

template <>
void run(const RmsNormArgs& args, Context&) {
  with_type(args.type, [&](auto element) {
    parallel_for(args.outer.rows, args.hidden,
                 [&](int64_t row) { normalise<decltype(element)>(args, row); });
  });
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
