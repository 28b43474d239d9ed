#include "launch/moe.h"
#include "portable/indexing.h"
#include "portable/pack.h"

namespace llm_kernels {
namespace {

// A thread sums one pack of one token, loading kBatch slots before it adds them in order. With
// kWhole the batch is all slots and all are read, which leaves nothing to test.
template <class T, int N, int kBatch, bool kWhole, class Args>
struct MoeSum : Kernel {
  static constexpr int kThreads = 256;
  static constexpr bool kWeighted = std::is_same_v<Args, WeightedSumArgs>;
  static constexpr int kResidentBlocks = kWeighted && !kWhole && N == 8 ? 3 : 4;
  Args args;
  RowGrid grid;

  // Clears `wanted` for the slots from `first` on whose experts did not run here.
  DEVICE void drop_absent(int64_t token, int64_t first, bool (&wanted)[kBatch]) const {
    int64_t ids[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      ids[i] = entry(args.topk_ids, token, min(first + i, args.k - 1)).read();
    }
    if (args.expert_map.data) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const bool mapped = in_range(ids[i], args.experts);
        wanted[i] &= mapped;
        ids[i] = read(args.expert_map, mapped ? ids[i] : 0);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) wanted[i] &= ids[i] >= 0;
  }

  // A slot that is not wanted gets 0, whatever its weight.
  template <class Weight>
  DEVICE void load_weights(int64_t token, int64_t first, const bool (&wanted)[kBatch],
                           float (&weights)[kBatch]) const {
    const Weight* next = static_cast<const Weight*>(args.weights) +
                         token * args.weights_token_stride + first * args.weights_slot_stride;
#pragma unroll
    for (int i = 0; i < kBatch; ++i, next += args.weights_slot_stride) {
      weights[i] = Pack<Weight, 1>::load_or_zeros(next, wanted[i])[0];
    }
  }

  DEVICE void operator()(Shared&) const {
    const auto [token, item] = grid.place(device::block());
    const T* slots = static_cast<const T*>(args.input) + token * args.token_stride +
                     item * N * args.column_stride;
    T* out = row_of<T>(args.out, token) + item * N;
    if (!grid.holds(token, item)) return;
    await_inputs(slots, out);

    const int64_t k = kWhole ? kBatch : args.k;
    float sums[N] = {};
    for (int64_t first = 0; first < k; first += kBatch) {
      bool wanted[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) wanted[i] = i < int(min<int64_t>(k - first, kBatch));
      if (!kWhole && args.topk_ids.data) drop_absent(token, first, wanted);
      Pack<T, N> packs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i, slots += args.slot_stride) {
        packs[i] = Pack<T, N>::load_or_zeros(slots, wanted[i]);
      }
      if constexpr (kWeighted) {
        device::keep_load_order();  // the slots are in flight while the weights arrive
        float weights[kBatch];
        if (args.weights_type == Float::f32) {
          load_weights<float>(token, first, wanted, weights);
        } else if (args.weights_type == Float::f16) {
          load_weights<F16>(token, first, wanted, weights);
        } else {
          load_weights<Bf16>(token, first, wanted, weights);
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
#pragma unroll
          for (int j = 0; j < N; ++j) sums[j] = device::fma(packs[i][j], weights[i], sums[j]);
        }
      } else {
#pragma unroll
        for (const auto& pack : packs) {
#pragma unroll
          for (int j = 0; j < N; ++j) sums[j] += pack[j];
        }
      }
    }
#pragma unroll
    for (float& sum : sums) sum *= args.scale;
    Pack<T, N>::round(sums).store(out);
  }
};

template <class Args>
void launch_sum(const Args& args, Context& context) {
  const bool wide =
      args.column_stride == 1 && wide_rows(args.type, args.out, args.hidden) &&
      aligned(16, size_of(args.type), args.input, args.token_stride, args.slot_stride);
  with_pack(args.type, wide, [&](auto element, auto count) {
    constexpr int N = decltype(count)::value;
    const auto run = [&](auto batch, auto whole) {
      const RowGrid grid(args.tokens, args.hidden / N, 256);
      launch_rows(MoeSum<decltype(element), N, batch, whole, Args>{{}, args, grid}, context);
    };
    if constexpr (N > 1) {
      switch (args.topk_ids.data ? 0 : args.k) {
        case 2:
          return run(Int<2>{}, std::true_type{});
        case 4:
          return run(Int<4>{}, std::true_type{});
        case 6:
          return run(Int<6>{}, std::true_type{});
        case 8:
          return run(Int<8>{}, std::true_type{});
      }
    }
    run(Int<8>{}, std::false_type{});
  });
}

}  // namespace

void launch(const MoeSumArgs& args, Context& context) { launch_sum(args, context); }
void launch(const WeightedSumArgs& args, Context& context) { launch_sum(args, context); }

}  // namespace llm_kernels
