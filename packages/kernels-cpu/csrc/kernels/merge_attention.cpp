// Threads take heads.
#include "dispatch.h"
#include "heads.h"
#include "simd/simd.h"
#include "threads.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {
namespace {

template <class T>
void merge(const MergeAttentionArgs& args, int64_t token, int64_t head) {
  const float a_lse = lse_at(args.a_lse, token, head), b_lse = lse_at(args.b_lse, token, head);
  const bool has_a = !__builtin_isinf(a_lse), has_b = !__builtin_isinf(b_lse);
  const T *a = head_of<T>(args.a, token, head), *b = head_of<T>(args.b, token, head);
  T* out = head_of<T>(args.out, token, head);
  float& lse = lse_at(args.lse, token, head);
  const auto write = [&](auto value) {
    for_lanes(args.size, [=](int64_t i, auto count) { store(out + i, value(i, count), count); });
  };
  if (!has_a && !has_b) {
    lse = -kInfinity;
    return write([](int64_t, int) { return F32{}; });
  }
  if (!has_a || !has_b) {
    lse = has_a ? a_lse : b_lse;
    const float weight = lse == lse ? 1.0f : lse;
    return write([=](int64_t i, auto count) { return load((has_a ? a : b) + i, count) * weight; });
  }
  const bool a_leads = a_lse >= b_lse;
  const float ratio = __builtin_expf(-__builtin_fabsf(a_lse - b_lse));
  lse = (a_leads ? a_lse : b_lse) + __builtin_log1pf(ratio);
  const float larger = 1.0f / (1.0f + ratio), smaller = ratio * larger;
  const float a_weight = a_leads ? larger : smaller, b_weight = a_leads ? smaller : larger;
  write([=](int64_t i, auto count) {
    return load(a + i, count) * a_weight + load(b + i, count) * b_weight;
  });
}

}  // namespace

template <>
void run(const MergeAttentionArgs& args, Context&) {
  with_type(args.type, [&](auto element) {
    parallel_for(args.tokens * args.heads, 2 * args.size + 64, [&](int64_t i) {
      merge<decltype(element)>(args, i / args.heads, i % args.heads);
    });
  });
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA

LLM_KERNELS_LAUNCH(MergeAttentionArgs)
