#include "launch/rotary.h"

#include "portable/indexing.h"
#include "portable/pack.h"

namespace llm_kernels {
namespace {

// The cosines and sines of a part's N pairs under M-RoPE. Whole packs are loaded at each position
// that the part uses, and each pair picks its own.
template <class Cache, int N>
struct MropeAngles {
  static constexpr int kAxes = 3;
  bool known = true;
  float cosines[N], sines[N];

  DEVICE MropeAngles(const MropeArgs& args, IndexEntry next, int64_t part) {
    int64_t positions[kAxes];
#pragma unroll
    for (int64_t& position : positions) {
      position = next.read();
      known &= in_range(position, args.cache_rows);
      next.words += args.axis_stride * (next.wide ? 2 : 1);
    }
    uint32_t axes = 0;  // bit kAxes * i + a says that pair i takes axis a
    uint32_t used = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const uint32_t bit = 1u << axis_of(args, int32_t(part) * N + i);
      axes |= bit << kAxes * i;
      used |= bit;
    }
    Pack<Cache, N> axis_cosines[kAxes], axis_sines[kAxes];
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const Cache* angles = row_of<Cache>(args.cache, known ? positions[a] : 0) + part * N;
      axis_cosines[a] = Pack<Cache, N>::load_or_zeros(angles, used >> a & 1);
      axis_sines[a] = Pack<Cache, N>::load_or_zeros(angles + args.pairs, used >> a & 1);
    }
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const bool takes = a == 0 || axes >> (kAxes * i + a) & 1;
        if (takes) cosines[i] = axis_cosines[a][i], sines[i] = axis_sines[a][i];
      }
    }
  }
};

// A token is a row of items: the query's heads, then the key's, each cut into parts. A thread
// turns one part, which is two packs of N channels: the two halves of N NeoX pairs, or N adjacent
// GPT-J pairs. It asks for its channels ahead of the position, so that their latencies overlap.
template <class T, class Cache, int N, bool kNeox, class Args>
struct Rotary : Kernel {
  static constexpr int kThreads = 256;
  static constexpr bool kMrope = std::is_same_v<Args, MropeArgs>;
  static constexpr int kResidentBlocks = !kMrope ? 5 : sizeof(Cache) * N <= 16 ? 4 : 3;
  Args args;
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
    const auto turn = [&](bool known, const auto& cosines, const auto& sines) {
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
    };
    if constexpr (kMrope) {
      const MropeAngles<Cache, N> angles(args, own_position, part);
      turn(angles.known, angles.cosines, angles.sines);
    } else {
      const int64_t position = own_position.read();
      const bool known = in_range(position, args.cache_rows);
      const Cache* angles = row_of<Cache>(args.cache, known ? position : 0) + part * N;
      const auto cosines = Pack<Cache, N>::load(angles);
      turn(known, cosines, Pack<Cache, N>::load(angles + args.pairs));
    }
  }
};

bool wide_heads(Float type, const Heads& heads) {
  return heads.count == 0 || aligned(16, size_of(type), heads.data, heads.batch_stride,
                                     heads.token_stride, heads.head_stride);
}

template <class Args>
void launch_rotary(const Args& args, Context& context) {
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
        launch_rows(Rotary<T, Cache, N, true, Args>{{}, args, grid, length, parts}, context);
      } else {
        launch_rows(Rotary<T, Cache, N, false, Args>{{}, args, grid, length, parts}, context);
      }
    });
  });
}

}  // namespace

void launch(const RotaryArgs& args, Context& context) { launch_rotary(args, context); }
void launch(const MropeArgs& args, Context& context) { launch_rotary(args, context); }

}  // namespace llm_kernels
