#include "launch/attention.h"
#include "portable/indexing.h"
#include "portable/pack.h"

namespace llm_kernels {
namespace {

// log(1 + x) for x in [0, 1], as 2 atanh(x / (2 + x)). The first term left out is under 2^-26 of
// it.
DEVICE float log1p_of_fraction(float x) {
  const float s = x / (2 + x);
  float series = 0;
#pragma unroll
  for (int power = 13; power > 0; power -= 2) series = device::fma(series, s * s, 2.0f / power);
  return s * series;
}

// A row is one head of a token, and a thread merges N of its channels. Each works out the weights
// for itself while its channels load, and the first also writes the lse.
template <class T, int N>
struct MergeAttention : Kernel {
  static constexpr int kThreads = 256;
  using Item = Pack<T, N>;
  MergeAttentionArgs args;
  RowGrid grid;
  Divisor heads;

  DEVICE void operator()(Shared&) const {
    const RowGrid::Place place = grid.place(device::block());
    if (!grid.holds(place.row, place.item)) return;
    const Quotient<int64_t> row = heads.divide(place.row);
    const auto offset = [&](const auto& tensor) {
      return row.whole * tensor.token_stride + row.rest * tensor.head_stride;
    };
    const auto channels = [&](const TokenHeads& tensor) {
      return static_cast<T*>(tensor.data) + offset(tensor) + place.item * N;
    };
    const T *a_from = channels(args.a), *b_from = channels(args.b);
    const float* a_lse_from = args.a_lse.data + offset(args.a_lse);
    const float* b_lse_from = args.b_lse.data + offset(args.b_lse);
    await_inputs(a_from, b_from, a_lse_from, b_lse_from);
    const float a_given = *a_lse_from, b_given = *b_lse_from;
    const Item a_loaded = Item::load_or_zeros(a_from, args.size > 0);
    const Item b_loaded = Item::load_or_zeros(b_from, args.size > 0);
    device::keep_load_order();

    const bool has_a = device::fabs(a_given) != INFINITY, has_b = device::fabs(b_given) != INFINITY;
    const float a_lse = has_a ? a_given : -INFINITY, b_lse = has_b ? b_given : -INFINITY;
    const bool a_leads = a_lse >= b_lse;
    const float ratio = has_a || has_b ? device::exp(-device::fabs(a_lse - b_lse)) : 0;
    const float larger = 1 / (1 + ratio), smaller = ratio * larger;
    const float a_weight = a_leads ? larger : smaller, b_weight = a_leads ? smaller : larger;
    const Item a = has_a ? a_loaded : Item{}, b = has_b ? b_loaded : Item{};
    if (args.size > 0) {
      Item::of([&](int i) {
        return device::fma(a[i], a_weight, b[i] * b_weight);
      }).store(channels(args.out));
    }
    if (place.item == 0)
      args.lse.data[offset(args.lse)] = (a_leads ? a_lse : b_lse) + log1p_of_fraction(ratio);
  }
};

}  // namespace

void launch(const MergeAttentionArgs& args, Context& context) {
  const auto is_wide = [&](const TokenHeads& heads) {
    return aligned(16, size_of(args.type), heads.data, heads.token_stride, heads.head_stride,
                   args.size);
  };
  const bool wide = is_wide(args.out) && is_wide(args.a) && is_wide(args.b);
  with_pack(args.type, wide, [&](auto element, auto count) {
    using Merge = MergeAttention<decltype(element), decltype(count)::value>;
    const RowGrid grid(args.tokens * args.heads, max<int64_t>(args.size / count, 1),
                       Merge::kThreads);
    launch_rows(Merge{{}, args, grid, Divisor(args.heads)}, context);
  });
}

}  // namespace llm_kernels
