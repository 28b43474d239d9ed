#include "launch/rotary.h"

#include "portable/indexing.h"
#include "portable/pack.h"

namespace llm_kernels {
namespace {

// A token is a row of items: the query's heads, then the key's, each cut into parts. A thread
// turns one part, which is two packs of N channels: the two halves of N NeoX pairs, or N adjacent
// GPT-J pairs. It asks for its channels ahead of the position, so that their latencies overlap.
template <class T, class Cache, int N, bool kNeox>
struct Rotary : Kernel {
  static constexpr int kThreads = 256;
  static constexpr int kResidentBlocks = 5;
  RotaryArgs args;
  RowGrid grid;
  Divisor length, parts;

  DEVICE void operator()(Shared&) const {
    const auto [token, item] = grid.place(device::block());
    const auto [batch, step] = length.divide(token);
    const auto [head, part] = parts.divide(item);
    const bool is_key = head >= args.query.count;
    const auto offset = [&, batch = batch, step = step](const Heads& heads, int64_t index) {
      return static_cast<T*>(heads.data) + batch * heads.batch_stride + step * heads.token_stride +
             index * heads.head_stride;
    };
    T* first = (is_key ? offset(args.key, head - args.query.count) : offset(args.query, head)) +
               part * (kNeox ? N : 2 * N);
    T* second = first + (kNeox ? args.pairs : N);
    const IndexEntry own_position = entry(args.positions, batch, step);
    if (!grid.holds(token, item)) return;
    await_inputs(first, second, own_position.words);

    const Pack<T, N> packs[2] = {Pack<T, N>::load(first), Pack<T, N>::load(second)};
    device::keep_load_order();
    const int64_t position = own_position.read();
    const bool known = in_range(position, args.cache_rows);
    const Cache* angles = row_of<Cache>(args.cache, known ? position : 0) + part * N;
    const auto cosines = Pack<Cache, N>::load(angles);
    const auto sines = Pack<Cache, N>::load(angles + args.pairs);

    float turned[2][N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int at_x = kNeox ? i : 2 * i, at_y = kNeox ? N + i : 2 * i + 1;
      const float x = packs[at_x / N][at_x % N], y = packs[at_y / N][at_y % N];
      const float cosine = cosines[i], sine = args.inverse ? -sines[i] : sines[i];
      turned[at_x / N][at_x % N] = device::fma(x, cosine, -(y * sine));
      turned[at_y / N][at_y % N] = device::fma(y, cosine, x * sine);
    }
    // Writing an unknown position's bits back keeps the loads above free of any branch.
    (known ? Pack<T, N>::round(turned[0]) : packs[0]).store(first);
    (known ? Pack<T, N>::round(turned[1]) : packs[1]).store(second);
  }
};

bool wide_heads(Float type, const Heads& heads) {
  return heads.count == 0 || aligned(16, size_of(type), heads.data, heads.batch_stride,
                                     heads.token_stride, heads.head_stride);
}

}  // namespace

void launch(const RotaryArgs& args, Context& context) {
  const bool wide = wide_heads(args.type, args.query) && wide_heads(args.type, args.key) &&
                    args.pairs * size_of(args.type) % 16 == 0 &&
                    wide_rows(args.cache_type, args.cache, args.pairs);
  with_pack(args.type, wide, [&](auto element, auto count) {
    with_type(args.cache_type, [&](auto angle) {
      using T = decltype(element);
      using Cache = decltype(angle);
      constexpr int N = decltype(count)::value;
      const Divisor length(args.length), parts(args.pairs / N);
      const RowGrid grid(args.batch * args.length,
                         (args.query.count + args.key.count) * parts.value(), 128);
      if (args.neox) {
        launch_rows(Rotary<T, Cache, N, true>{{}, args, grid, length, parts}, context);
      } else {
        launch_rows(Rotary<T, Cache, N, false>{{}, args, grid, length, parts}, context);
      }
    });
  });
}

}  // namespace llm_kernels
