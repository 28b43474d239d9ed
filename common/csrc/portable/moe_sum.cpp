#include "launch/moe.h"
#include "portable/indexing.h"
#include "portable/pack.h"

namespace llm_kernels {
namespace {

// A thread sums one pack of one token, loading kBatch slots before it adds them in order.
template <class T, int N, int kBatch>
struct MoeSum : Kernel {
  static constexpr int kThreads = 256;
  MoeSumArgs args;
  RowGrid grid;

  // Clears `wanted` for the slots from `first` on whose experts did not run here.
  DEVICE void drop_absent(int64_t token, int64_t first, bool (&wanted)[kBatch]) const {
    int64_t ids[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      ids[i] = read(args.topk_ids, token, least(first + i, args.k - 1));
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
    await_inputs();
    if (!grid.holds(token, item)) return;

    float sums[N] = {};
#pragma unroll 1
    for (int64_t first = 0; first < args.k; first += kBatch) {
      bool wanted[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) wanted[i] = i < args.k - first;
      if (args.topk_ids.data) drop_absent(token, first, wanted);
      Pack<T, N> packs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        packs[i] = Pack<T, N>::load_or_zeros(slots + (first + i) * args.slot_stride, wanted[i]);
      }
#pragma unroll
      for (const auto& pack : packs) {
#pragma unroll
        for (int j = 0; j < N; ++j) sums[j] += pack[j];
      }
    }
#pragma unroll
    for (float& sum : sums) sum *= args.scale;
    Pack<T, N>::round(sums).store(out);
  }
};

}  // namespace

void launch(const MoeSumArgs& args, Context& context) {
  const bool wide =
      args.column_stride == 1 && wide_rows(args.type, args.out, args.hidden) &&
      aligned(16, size_of(args.type), args.input, args.token_stride, args.slot_stride);
  with_pack(args.type, wide, [&](auto element, auto count) {
    const auto run = [&](auto batch) {
      constexpr int N = decltype(count)::value;
      const RowGrid grid(args.tokens, args.hidden / N, TUNE(threads, 128));
      launch_rows(MoeSum<decltype(element), N, batch>{{}, args, grid}, context);
    };
    TUNE(depth, int(args.k)) <= 4 ? run(Int<4>{}) : run(Int<8>{});
  });
}

}  // namespace llm_kernels
