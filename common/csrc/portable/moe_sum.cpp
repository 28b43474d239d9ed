#include "launch/moe.h"
#include "portable/lean.h"

namespace llm_kernels {
namespace {

// The weights of a token's slots from `first` on. One that is not wanted gets 0.
template <int kBatch>
DEVICE void load_weights(const WeightedSumArgs& args, int64_t token, int64_t first,
                         const bool (&wanted)[kBatch], float (&weights)[kBatch]) {
  const auto load = [&](auto element) {
    using Weight = decltype(element);
    const Weight* next = static_cast<const Weight*>(args.weights) +
                         token * args.weights_token_stride + first * args.weights_slot_stride;
#pragma unroll
    for (int i = 0; i < kBatch; ++i, next += args.weights_slot_stride) {
      weights[i] = Pack<Weight, 1>::load_or_zeros(next, wanted[i])[0];
    }
  };
  if (args.weights_type == Float::f32) return load(float{});
  args.weights_type == Float::f16 ? load(F16{}) : load(Bf16{});
}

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
        load_weights(args, token, first, wanted, weights);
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

struct NoWeights {
  explicit NoWeights(const MoeSumArgs&) {}
};

// For up to kSlots slots, which are all read. Weights is NoWeights or WeightedSumArgs. In unaligned
// rows a thread's columns lie a row's items apart, so that a warp's accesses are adjacent.
template <class T, bool kAligned, int kSlots, class Weights>
struct LeanSum : Kernel {
  static constexpr int kThreads = kLeanThreads * (kAligned ? 1 : 2);
  static constexpr int N = kLeanElements, kRun = kAligned ? N : 1;
  static constexpr bool kWeighted = std::is_same_v<Weights, WeightedSumArgs>;
  T* out;
  const T* input;
  LeanGrid grid;
  uint32_t out_stride, token_stride, slot_stride, k, hidden;
  float scale;
  Weights weighted;

  DEVICE void operator()(Shared&) const {
    const auto [token, item, exists] = grid.place(kThreads);
    const T* slots = lean_row(input, token, token_stride);
    T* own_out = lean_row(out, token, out_stride);
    await_inputs(slots, own_out);
    uint32_t columns[N / kRun];  // those past the row repeat its last
    bool wanted[kSlots];
    Pack<T, kRun> packs[N / kRun][kSlots];
#pragma unroll
    for (int run = 0; run < N / kRun; ++run) {
      columns[run] = kAligned ? item * N : min(item + run * grid.row_items, hidden - 1);
#pragma unroll
      for (int i = 0; i < kSlots; ++i) {
        packs[run][i] = Pack<T, kRun>::load_or_zeros(lean_row(slots + columns[run], i, slot_stride),
                                                     wanted[i] = i < k);
      }
    }
    [[maybe_unused]] float weights[kSlots];
    if constexpr (kWeighted) load_weights(weighted, token, 0, wanted, weights);
#pragma unroll
    for (int run = 0; run < N / kRun; ++run) {
      const auto sums = Pack<T, kRun>::of([&](int j) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < kSlots; ++i) {
          sum = kWeighted ? device::fma(packs[run][i][j], weights[i], sum) : sum + packs[run][i][j];
        }
        return sum * scale;
      });
      if (exists) sums.store(own_out + columns[run]);
    }
  }
};

template <class T, bool kAligned, class Args>
bool try_lean(const Args& args, Context& context) {
  const int64_t elements = args.tokens * args.hidden;
  if (args.topk_ids.data || args.k > 8 || args.column_stride != 1 ||
      (kAligned && !is_small(elements, context)) ||
      !suits_lean(elements, args.out.stride, args.token_stride, args.slot_stride)) {
    return false;
  }
  using Weights = std::conditional_t<std::is_same_v<Args, MoeSumArgs>, NoWeights, Args>;
  const auto run = [&](auto slots) {
    launch_lean(
        LeanSum<T, kAligned, decltype(slots)::value, Weights>{
            {},
            static_cast<T*>(args.out.data),
            static_cast<const T*>(args.input),
            {args.tokens, ceil_div(args.hidden, kLeanElements)},
            uint32_t(args.out.stride),
            uint32_t(args.token_stride),
            uint32_t(args.slot_stride),
            uint32_t(args.k),
            uint32_t(args.hidden),
            args.scale,
            Weights(args)},
        context);
  };
  args.k <= 4 ? run(Int<4>{}) : run(Int<8>{});
  return true;
}

template <class Args>
void launch_sum(const Args& args, Context& context) {
  const bool wide =
      args.column_stride == 1 && wide_rows(args.type, args.out, args.hidden) &&
      aligned(16, size_of(args.type), args.input, args.token_stride, args.slot_stride);
  with_pack(args.type, wide, [&](auto element, auto count) {
    constexpr int N = decltype(count)::value;
    if (try_lean<decltype(element), (N > 1)>(args, context)) return;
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
