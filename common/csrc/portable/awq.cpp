#include "launch/awq.h"

#include "portable/lean.h"

namespace llm_kernels {
namespace {

// 2^23 + the nibble of column j, built without a conversion. The offsets cancel in q - z.
DEVICE float offset_nibble(uint32_t word, int j) {
  return device::float_of(0x4B000000u | (word >> 4 * awq_nibble(j) & 0xF));
}

// A thread unpacks one word in each of kRows rows of one group, which share scales and zeros.
template <class T, int N, int kRows>
struct Awq : Kernel {
  static constexpr int kThreads = 256;
  AwqArgs args;
  RowGrid grid;
  Divisor group_runs;  // runs of kRows rows in a group

  DEVICE void operator()(Shared&) const {
    const auto [run, word] = grid.place(device::block());
    const int64_t group = group_runs.divide(run).whole;
    const uint32_t* words = row_of<uint32_t>(args.qweight, run * kRows) + word;
    const uint32_t* group_zeros = row_of<uint32_t>(args.zeros, group) + word;
    const T* group_scales = row_of<T>(args.scales, group) + word * 8;
    T* out = row_of<T>(args.out, run * kRows) + word * 8;
    if (!grid.holds(run, word)) return;
    await_inputs(words, group_zeros, group_scales, out);

    uint32_t packed[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) packed[i] = words[i * args.qweight.stride];
    const uint32_t zeros = *group_zeros;
#pragma unroll
    for (int first = 0; first < 8; first += N) {
      const auto scales = Pack<T, N>::load(group_scales + first);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        float values[N];
#pragma unroll
        for (int j = 0; j < N; ++j) {
          const float steps = offset_nibble(packed[i], first + j) - offset_nibble(zeros, first + j);
          values[j] = device::fma(steps, scales[j], 0);  // adding 0 turns -0 into +0
        }
        Pack<T, N>::round(values).store(out + i * args.out.stride + first);
      }
    }
  }
};

}  // namespace

void launch(const AwqArgs& args, Context& context) {
  const bool wide = wide_rows(args.type, args.out) && wide_rows(args.type, args.scales);
  with_pack(args.type, wide, [&](auto element, auto count) {
    const auto run = [&](auto rows) {
      const RowGrid grid(args.rows / rows, args.words, 128);
      launch_rows(
          Awq<decltype(element), decltype(count)::value, rows>{
              {}, args, grid, Divisor(args.group_size / rows)},
          context);
    };
    const bool few = is_small(8 * args.rows * args.words, context);
    args.group_size % 4 == 0 && !few ? run(Int<4>{}) : run(Int<1>{});
  });
}

}  // namespace llm_kernels
