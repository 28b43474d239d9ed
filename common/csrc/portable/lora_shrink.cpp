#include "portable/lora_rows.h"
#include "portable/lora_slices.h"

namespace llm_kernels {
namespace {

// A block computes kTokens x kRanks outputs, its threads lying along the hidden dimension with
// kDepth packs in flight. For few tokens that puts every weight in flight at once, across all
// SMs. Adjacent tokens with one adapter share the weights they load.
template <class T, int N, class Config>
struct Shrink : Kernel {
  static constexpr int kTokens = Config::kTokens, kRanks = Config::kRanks;
  // Single elements need more loads in flight. More than eight spill registers.
  static constexpr int kDepth = N == 1 && kTokens == 1 ? 8 : Config::kDepth;
  static constexpr int kThreads = kTokens == 1 ? 512 : kAnyWarp;
  static constexpr int kResidentBlocks = kTokens == 1 ? 2 : 0;
  static constexpr int kOutputs = kTokens * kRanks, kWarps = kThreads / device::kWarp;
  struct alignas(16) Shared {
    float sums[kOutputs][kWarps];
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
    const auto token = [&](int t) { return min(first_token + t, int32_t(args.rows.tokens) - 1); };
    const int step = device::threads() * N, own_column = device::thread() * N;

    const T *inputs[kTokens], *weights[kRanks];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) inputs[t] = row_of<T>(slice.full, token(t)) + own_column;
#pragma unroll
    for (int r = 0; r < kRanks; ++r) {
      weights[r] = weight_row<T>(slice, 0, min(first_rank + r, slice.rank - 1)) + own_column;
    }
    const int64_t own_row = int64_t{first_token} + device::thread() / kRanks;
    const int own_rank = first_rank + device::thread() % kRanks;
    const bool writes =
        device::thread() < kOutputs && own_row < args.rows.tokens && own_rank < slice.rank;
    char* out = low_rank_at(slice, args.low_rank_type, own_row, own_rank);
    // Warps that the block does not have add nothing.
    for (int w = warps(); device::thread() < kOutputs && w < kWarps; ++w) {
      shared.sums[device::thread()][w] = 0;
    }
    const AdapterQuery query(args.rows, token(0));
    pairing.first_awaits_inputs(query.own.words, inputs[0], weights[0], weights[kRanks - 1], out);

    int32_t adapters[kTokens] = {query.answer(args.rows)};
#pragma unroll
    for (int t = 1; t < kTokens; ++t)
      adapters[t] = AdapterQuery(args.rows, token(t)).answer(args.rows);
    if (kTokens == 1 && adapters[0] < 0) {
      if (writes) store_low_rank<T>(out, args.low_rank_type, 0);
      return;
    }

    float sums[kTokens][kRanks] = {};
#pragma unroll 1
    for (int64_t first = 0; first < slice.width - own_column; first += kDepth * step) {
      Pack<T, N> x[kDepth], w[kDepth][kRanks];
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        const bool fresh = t == 0 || adapters[t] != adapters[max(t - 1, 0)];
#pragma unroll
        for (int d = 0; d < kDepth; ++d) {
          const int64_t column = first + d * step;
          const bool present =
              (d == 0 || column < slice.width - own_column) && (kTokens == 1 || adapters[t] >= 0);
#pragma unroll
          for (int r = 0; r < kRanks; ++r) {
            const T* from = weights[r] + (adapters[t] * slice.adapter_stride + column);
            if (fresh) w[d][r] = Pack<T, N>::load_or_zeros(from, present);
          }
          x[d] = Pack<T, N>::load_or_zeros(inputs[t] + column, present);
        }
#pragma unroll
        for (int i = 0; i < kDepth * N; ++i) {
#pragma unroll
          for (int r = 0; r < kRanks; ++r) {
            sums[t][r] = device::fma(x[i / N][i % N], w[i / N][r][i % N], sums[t][r]);
          }
        }
        device::settle(sums[t]);
      }
    }

#pragma unroll
    for (int i = 0; i < kOutputs; ++i) {
      sums[i / kRanks][i % kRanks] = lanes_sum<device::kWarp>(sums[i / kRanks][i % kRanks]);
    }
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) {
      const int t = i / kRanks;
      if (lane() == 0)
        shared.sums[i][warp()] = adapters[t] < 0 ? 0 : sums[t][i % kRanks] * args.scale;
    }
    device::barrier();
    if (writes)
      store_low_rank<T>(out, args.low_rank_type, tree_sum<kWarps>(shared.sums[device::thread()]));
  }
};

struct OneRank {
  static constexpr int kTokens = 1, kRanks = 1, kDepth = 2;
};
struct TwoRanks {
  static constexpr int kTokens = 1, kRanks = 2, kDepth = 2;
};
struct PrefillShrink {
  static constexpr int kTokens = 4, kRanks = 8, kDepth = 1;
};

}  // namespace

void launch_portable(const ShrinkArgs& args, Pairing pairing, Context& context) {
  with_pack(args.type, wide_operands(args), [&](auto element, auto count) {
    constexpr int N = decltype(count)::value;
    const auto run = [&](auto config) {
      const Pieces pieces(args, [&](const LoraSlice& slice) {
        return ceil_div(slice.rank, decltype(config)::kRanks);
      });
      const Shrink<decltype(element), N, decltype(config)> kernel{
          {}, args, pairing, pieces, Divisor(pieces.total())};
      device::launch(
          kernel, ceil_div(args.rows.tokens, kernel.kTokens) * pieces.total(),
          threads_for(ceil_div(args.slices[0].width, N * kernel.kDepth), kernel.kThreads), context);
    };
    const int64_t outputs = args.rows.tokens * top_rank(args) * args.slice_count;
    // More ranks a block save reading the input again, but are slower while SMs stand idle.
    if (outputs <= sm_count(context)) return run(OneRank{});
    // Those two add in the same order, and the last in another.
    if (outputs <= 64 * sm_count(context) || context.batch_invariant) return run(TwoRanks{});
    run(PrefillShrink{});
  });
}

}  // namespace llm_kernels
