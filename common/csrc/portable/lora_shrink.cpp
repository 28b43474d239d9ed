#include "portable/lora_rows.h"
#include "portable/lora_slices.h"

namespace llm_kernels {
namespace {

// A block computes kTokens x kRanks outputs, its threads lying along the hidden dimension with
// kDepth packs in flight. For few tokens that puts every weight in flight at once, across all
// cores. Adjacent tokens with one adapter share the weights they load.
template <class T, int N, int kTokens, int kRanks, int kDepth>
struct Shrink : Kernel {
  static constexpr int kThreads = 512;
  static constexpr int kOutputs = kTokens * kRanks;
  struct Shared {
    float sums[kOutputs][kThreads / device::kWarp];
  };
  ShrinkArgs args;
  Pairing pairing;
  Pieces pieces;
  Divisor piece_count;

  DEVICE void operator()(Shared& shared) const {
    const auto [token_group, number] = piece_count.divide(device::block());
    const auto piece = pieces.find(args, number);
    const LoraSlice& slice = piece.slice;
    const int32_t first_token = token_group * kTokens, first_rank = piece.index * kRanks;
    const auto token = [&](int t) { return least(first_token + t, int32_t(args.rows.tokens) - 1); };
    const int step = device::threads() * N;
    pairing.shrink_awaits_inputs();

    int32_t adapters[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) adapters[t] = adapter_of(args.rows, token(t));

    float sums[kTokens][kRanks] = {};
#pragma unroll 1
    for (int64_t first = device::thread() * N; first < slice.width; first += kDepth * step) {
      Pack<T, N> inputs[kDepth], weights[kDepth][kRanks];
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        const bool fresh = t == 0 || adapters[t] != adapters[most(t - 1, 0)];
#pragma unroll
        for (int d = 0; d < kDepth; ++d) {
          const int64_t column = first + d * step;
          const bool present = column < slice.width && adapters[t] >= 0;
          inputs[d] = Pack<T, N>::load_or_zeros(row_of<T>(slice.full, token(t)) + column, present);
#pragma unroll
          for (int r = 0; r < kRanks; ++r) {
            const T* row = weight_row<T>(slice, adapters[t], least(first_rank + r, slice.rank - 1));
            if (fresh) weights[d][r] = Pack<T, N>::load_or_zeros(row + column, present);
          }
        }
#pragma unroll
        for (int i = 0; i < kDepth * N; ++i) {
#pragma unroll
          for (int r = 0; r < kRanks; ++r) {
            sums[t][r] = device::fma(inputs[i / N][i % N], weights[i / N][r][i % N], sums[t][r]);
          }
        }
      }
    }

#pragma unroll
    for (int i = 0; i < kOutputs; ++i) {
      const int t = i / kRanks;
      const float sum = lanes_sum<device::kWarp>(sums[t][i % kRanks]);
      if (lane() == 0) shared.sums[i][warp()] = adapters[t] < 0 ? 0 : sum * args.scale;
    }
    device::barrier();
    const int i = device::thread();
    const int64_t row = int64_t{first_token} + i / kRanks;
    const int column = first_rank + i % kRanks;
    if (i >= kOutputs || row >= args.rows.tokens || column >= slice.rank) return;
    float sum = 0;
#pragma unroll
    for (int w = 0; w < kThreads / device::kWarp; ++w) sum += w < warps() ? shared.sums[i][w] : 0;
    store_low_rank<T>(slice, args.low_rank_type, row, column, sum);
  }
};

}  // namespace

void launch_portable(const ShrinkArgs& args, Pairing pairing, Context& context) {
  with_pack(args.type, wide_operands(args), [&](auto element, auto count) {
    const auto run = [&](auto tokens, auto ranks, auto depth, int max_threads) {
      constexpr int N = decltype(count)::value;
      const Pieces pieces(args,
                          [&](const LoraSlice& slice) { return ceil_div(slice.rank, ranks); });
      const Shrink<decltype(element), N, tokens, ranks, depth> kernel{
          {}, args, pairing, pieces, Divisor(pieces.total())};
      device::launch(kernel, ceil_div(args.rows.tokens, tokens) * pieces.total(),
                     threads_for(ceil_div(args.slices[0].width, N * depth), max_threads), context);
    };
    const int64_t outputs = args.rows.tokens * top_rank(args) * args.slice_count;
    const int cores = device::traits(context).cores;
    const int form = TUNE(form, outputs <= 2 * cores ? 1 : outputs <= 64 * cores ? 4 : 0);
    if (form == 1) {
      run(Int<1>{}, Int<1>{}, Int<4>{}, 512);
    } else if (form == 11) {
      run(Int<1>{}, Int<1>{}, Int<2>{}, 512);
    } else if (form == 2) {
      run(Int<1>{}, Int<2>{}, Int<2>{}, 512);
    } else if (form == 4) {
      run(Int<1>{}, Int<4>{}, Int<2>{}, 512);
    } else {
      run(Int<4>{}, Int<8>{}, Int<1>{}, 64);
    }
  });
}

}  // namespace llm_kernels
