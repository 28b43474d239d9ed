// Threads take whole rows, so that the second pass finds its row in cache.
#include "launch/norm.h"

#include "dispatch.h"
#include "kernels/fp8.h"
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
  T* out = row_of<T>(args.out, args.outer, row);
  const auto write = [=](auto scaled) {
    for_lanes(args.hidden, [=](int64_t i, auto count) {
      store(out + i, weigh(scaled(load(x + i, count)), i, count), count);
    });
  };
  const float mean = static_cast<float>(squares / args.hidden) + args.eps;
  if (mean < kMinMeanSquare || mean == kInfinity) {
    const float lift = mean < 1.0f ? kNormLift : 1.0f / kNormLift;
    const float first = mean < 1.0f ? kNormLift : kNormDrop;
    squares = sum_of_squares(args.hidden,
                             [=](int64_t i, auto count) { return load(x + i, count) * lift; });
    const double rms = __builtin_sqrt(squares / lift / lift / args.hidden + args.eps);
    return write(
        [=, rest = static_cast<float>(1 / (rms * first))](F32 v) { return v * first * rest; });
  }
  write([factor = 1.0f / __builtin_sqrtf(mean)](F32 v) { return v * factor; });
}

void normalise_row(const RmsNormArgs& args, int64_t row) {
  with_type(args.type, [&](auto element) {
    using T = decltype(element);
    const T* weight = static_cast<const T*>(args.weight);
    normalise<T>(args, row, [=](F32 v, int64_t i, auto count) {
      return weight ? v * load(weight + i, count) : v;
    });
  });
}

void normalise_row(const OffsetNormArgs& args, int64_t row) {
  with_type(args.type, [&](auto element) {
    using T = decltype(element);
    const auto run_with = [&](const auto* weight) {
      normalise<T>(args, row, [weight, offset = args.weight_offset](F32 v, int64_t i, auto count) {
        return v * (load(weight + i, count) + offset);
      });
    };
    args.weight_type == Float::f32 ? run_with(static_cast<const float*>(args.weight))
                                   : run_with(static_cast<const T*>(args.weight));
  });
}

template <class Args>
void normalise_rows(const Args& args) {
  parallel_for(args.outer.rows, args.hidden, [&](int64_t row) { normalise_row(args, row); });
}

template <class Args>
void normalise_and_quantise(const Args& steps, int64_t row) {
  normalise_row(steps.norm, row);
  quantise_token(steps.quant, row);
}

void normalise_and_quantise(const NormGroupFp8Args& steps, int64_t row) {
  const RmsNormArgs& plain = steps.norm;
  steps.is_plain() ? normalise_row(plain, row) : normalise_row(steps.norm, row);
  quantise_groups(steps.quant, {row, row + 1, 0, steps.quant.columns / steps.quant.group_size});
}

// With a stride of 0, every row passes through the thread's scratch.
template <class Args>
void normalise_to_fp8(const Args& args, Context& context) {
  const int64_t hidden = args.norm.hidden, bytes = hidden * sizeof(float);
  parallel_with_scratch(args.quant.rows, 2 * hidden, bytes, context,
                        [&](int64_t row, void* scratch) {
                          Args steps = args;
                          steps.norm.out = {scratch, 0, 0, 0};
                          steps.quant.input = {scratch, 0};
                          normalise_and_quantise(steps, row);
                        });
}

}  // namespace

template <>
void run(const RmsNormArgs& args, Context&) {
  normalise_rows(args);
}

template <>
void run(const OffsetNormArgs& args, Context&) {
  normalise_rows(args);
}

template <>
void run(const RmsNormFp8Args& args, Context& context) {
  normalise_to_fp8(args, context);
}

template <>
void run(const OffsetNormFp8Args& args, Context& context) {
  normalise_to_fp8(args, context);
}

template <>
void run(const NormGroupFp8Args& args, Context& context) {
  normalise_to_fp8(args, context);
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA

LLM_KERNELS_LAUNCH(RmsNormArgs)
LLM_KERNELS_LAUNCH(OffsetNormArgs)
LLM_KERNELS_LAUNCH(RmsNormFp8Args)
LLM_KERNELS_LAUNCH(OffsetNormFp8Args)
LLM_KERNELS_LAUNCH(NormGroupFp8Args)
