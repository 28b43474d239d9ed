#include "portable/lean.h"
#include "portable/router.h"

namespace llm_kernels {
namespace {

template <class Routing>
struct Topk : Kernel {
  static constexpr int kLanes = Routing::kLanes, kThreads = Routing::kThreads;
  struct Shared {
    typename Routing::Row rows[kThreads / kLanes];
    typename Group<kLanes>::Shared group;
  };
  TopkArgs args;
  Divisor group_size;

  DEVICE void operator()(Shared& shared) const {
    const int row = unsigned(device::thread()) / kLanes;
    Routing router(args, group_size, int64_t{device::block()} * (kThreads / kLanes) + row,
                   shared.group);
    router.await();
    router.choose(shared.rows[row]);
    router.write(shared.rows[row]);
  }
};

constexpr int kLeanExperts = 8;

// Plain softmax routing among few experts, a token to a thread, for k up to kSlots. Its sums pair
// the even and the odd terms, as the router's two lanes do.
template <class T, int kSlots>
struct LeanTopk : Kernel {
  static constexpr int kThreads = 64;
  const T* logits;
  uint32_t logits_stride, tokens, experts, k;
  float* weights;
  int32_t *ids, *source_rows;
  uint32_t weights_stride, ids_stride, source_stride;
  float scale;
  bool renormalize;

  DEVICE void operator()(Shared&) const {
    const uint32_t token = device::block() * kThreads + device::thread();
    if (token >= tokens) return;
    const T* row = lean_row(logits, token, logits_stride);
    await_inputs(row);
    float scores[kLeanExperts], top = -INFINITY, totals[2] = {};
#pragma unroll
    for (int e = 0; e < kLeanExperts; ++e)
      scores[e] = e < experts ? load_float(row + e) : -INFINITY;
#pragma unroll
    for (const float logit : scores) top = device::fmax(top, device::fmin(logit, INFINITY));
#pragma unroll
    for (int e = 0; e < kLeanExperts; ++e)
      totals[e % 2] += scores[e] = device::exp(scores[e] - top);
    const float share = renormalize ? 1 : 1 / (totals[0] + totals[1]);

    // An insertion keeps the best first, and of equal scores the earlier. Absent ones score 0.
    float best[kSlots], sums[2] = {};
    int32_t chosen[kSlots] = {};
#pragma unroll
    for (float& score : best) score = -1;
#pragma unroll
    for (int e = 0; e < kLeanExperts; ++e) {
      const float score = device::fmax(scores[e] * share, 0);
#pragma unroll
      for (int slot = kSlots - 1; slot >= 0; --slot) {
        const int above = max(slot - 1, 0);
        const bool moves_down = slot > 0 && score > best[above], enters = score > best[slot];
        chosen[slot] = moves_down ? chosen[above] : enters ? e : chosen[slot];
        best[slot] = moves_down ? best[above] : enters ? score : best[slot];
      }
    }
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) sums[slot % 2] += slot < k ? best[slot] : 0;
    const float total = sums[0] + sums[1], divisor = renormalize && total > 0 ? total : 1;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (slot >= k) break;
      lean_row(ids, token, ids_stride)[slot] = chosen[slot];
      if (source_rows) lean_row(source_rows, token, source_stride)[slot] = slot * tokens + token;
      lean_row(weights, token, weights_stride)[slot] = best[slot] / divisor * scale;
    }
  }
};

bool try_lean(const TopkArgs& args, Context& context) {
  const bool plain = args.scoring == Scoring::softmax && args.groups == 1 && args.soft_cap == 0 &&
                     !args.bias.data && !args.logit_bias.data && !args.is_padding.data;
  if (!plain || args.experts > kLeanExperts || args.k > 4 || args.ids.wide ||
      args.ids.column_stride != 1 ||
      !suits_lean(args.tokens, args.logits.stride, args.weights.stride, args.ids.row_stride,
                  args.source_rows.stride)) {
    return false;
  }
  with_type(args.type, [&](auto element) {
    using T = decltype(element);
    const auto run = [&](auto slots) {
      const LeanTopk<T, slots> kernel{{},
                                      static_cast<const T*>(args.logits.data),
                                      uint32_t(args.logits.stride),
                                      uint32_t(args.tokens),
                                      uint32_t(args.experts),
                                      uint32_t(args.k),
                                      static_cast<float*>(args.weights.data),
                                      static_cast<int32_t*>(args.ids.data),
                                      static_cast<int32_t*>(args.source_rows.data),
                                      uint32_t(args.weights.stride),
                                      uint32_t(args.ids.row_stride),
                                      uint32_t(args.source_rows.stride),
                                      args.scale,
                                      args.renormalize};
      device::launch(kernel, ceil_div(args.tokens, kernel.kThreads), kernel.kThreads, context);
    };
    args.k <= 2 ? run(Int<2>{}) : run(Int<4>{});
  });
  return true;
}

}  // namespace

void launch(const TopkArgs& args, Context& context) {
  if (try_lean(args, context)) return;
  with_router(args, [&](auto* router) {
    using Routing = std::remove_pointer_t<decltype(router)>;
    device::launch(Topk<Routing>{{}, args, group_size_of(args)},
                   ceil_div(args.tokens, Routing::rows_per_block(context)), Routing::kThreads,
                   context);
  });
}

}  // namespace llm_kernels
