#include "launch/rotary.h"

#include "portable/indexing.h"
#include "portable/rotation.h"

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
      turn_pairs<kNeox>(packs, cosines, sines, args.inverse, turned);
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

// The cosines and sines of N pairs from `first` on, out of a cache of any type and alignment.
template <int N>
struct NarrowAngles {
  bool known = true;
  float cosines[N], sines[N];

  template <class Args>
  DEVICE NarrowAngles(const Args& args, IndexEntry next, int64_t first) {
    constexpr int kAxes = std::is_same_v<Args, MropeArgs> ? 3 : 1;
    int64_t positions[kAxes], offsets[N];
#pragma unroll
    for (int64_t& position : positions) {
      position = next.read();
      known &= in_range(position, args.cache_rows);
      if constexpr (kAxes > 1) next.words += args.axis_stride * (next.wide ? 2 : 1);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      int64_t position = positions[0];
      if constexpr (kAxes > 1) {
        const int axis = axis_of(args, int32_t(first) + i);
        position = axis == 0 ? position : axis == 1 ? positions[1] : positions[2];
      }
      offsets[i] = (known ? position : 0) * args.cache.stride + first + i;
    }
    const auto load = [&](auto angle) {
      const auto* cache = static_cast<const decltype(angle)*>(args.cache.data);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        cosines[i] = load_float(cache + offsets[i]);
        sines[i] = load_float(cache + offsets[i] + args.pairs);
      }
    };
    const Float type = args.cache_type;
    type == Float::f32 ? load(float{}) : type == Float::f16 ? load(F16{}) : load(Bf16{});
  }
};

// For packs under 16 bytes. A thread turns the same part of a run of heads, which share its angles
// and keep enough loads in flight. A GPT-J part is one pack if that holds a pair, so that a warp's
// stores leave no gaps.
template <class T, int N, bool kNeox, class Args>
struct NarrowRotary : Kernel {
  static constexpr int kThreads = 256;
  static constexpr int kResidentBlocks = std::is_same_v<Args, MropeArgs> && N == 1 ? 3 : 4;
  static constexpr int kPacks = kNeox || N == 1 ? 2 : 1, kPairs = kPacks * N / 2;
  static constexpr int kRun = kPairs == 1 ? 8 : 4;
  Args args;
  RowGrid grid;
  Divisor length, parts;
  int64_t query_runs;

  static void launch(const Args& args, Context& context) {
    const Divisor length(args.length), parts(args.pairs / kPairs);
    const int64_t query_runs = ceil_div(args.query.count, kRun);
    const RowGrid grid(args.batch * args.length,
                       (query_runs + ceil_div(args.key.count, kRun)) * parts.value(), kThreads);
    launch_rows(NarrowRotary{{}, args, grid, length, parts, query_runs}, context);
  }

  // nvcc would store a pack of two words in two halves, each with gaps.
  static DEVICE void store(const Pack<T, N>& pack, T* to) {
    if constexpr (Pack<T, N>::kWords == 2) {
      *reinterpret_cast<uint64_t*>(Pack<T, N>::at(to)) =
          uint64_t{pack.words[1]} << 32 | pack.words[0];
    } else {
      pack.store(to);
    }
  }

  DEVICE void operator()(Shared&) const {
    const auto [token, item] = grid.place(device::block());
    const auto [batch, step] = length.divide(token);
    const auto [run, part] = parts.divide(item);
    const bool is_key = run >= query_runs;
    const Heads heads = is_key ? Heads(args.key) : Heads(args.query);
    const int64_t head = (is_key ? run - query_runs : run) * kRun, apart = kNeox ? args.pairs : N;
    const int count = int(min<int64_t>(heads.count - head, int64_t{kRun}));
    T* first = static_cast<T*>(heads.data) + batch * heads.batch_stride +
               step * heads.token_stride + head * heads.head_stride +
               part * (kNeox ? N : 2 * kPairs);
    const IndexEntry own_position = entry(args.positions, batch, step);
    if (!grid.holds(token, item)) return;
    await_inputs(first, own_position.words);

    Pack<T, N> packs[kRun][kPacks];
    const T* from = first;
#pragma unroll
    for (int h = 0; h < kRun; ++h, from += heads.head_stride) {
#pragma unroll
      for (int p = 0; p < kPacks; ++p)
        packs[h][p] = Pack<T, N>::load_or_zeros(from + p * apart, h < count);
    }
    device::keep_load_order();
    const NarrowAngles<kPairs> angles(args, own_position, part * kPairs);
#pragma unroll
    for (int h = 0; h < kRun; ++h, first += heads.head_stride) {
      float turned[kPacks][N];
      turn_pairs<kNeox>(packs[h], angles.cosines, angles.sines, args.inverse, turned);
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
        const Pack<T, N> pack = angles.known ? Pack<T, N>::round(turned[p]) : packs[h][p];
        if (h < count) store(pack, first + p * apart);
      }
    }
  }
};

// Whether accesses of `bytes` work at every multiple of `channels` in every head.
bool heads_allow(int bytes, const RotaryArgs& args, int64_t channels) {
  const auto allow = [&](const Heads& heads) {
    return heads.count == 0 || aligned(bytes, size_of(args.type), heads.data, heads.batch_stride,
                                       heads.token_stride, heads.head_stride, channels);
  };
  return allow(args.query) && allow(args.key);
}

// Takes the widest pack that works, of at most N elements.
template <class T, int N, class Args>
void launch_narrow(const Args& args, Context& context) {
  if constexpr (N > 1) {
    if (!heads_allow(N * sizeof(T), args, args.neox ? args.pairs : 2 * args.pairs))
      return launch_narrow<T, N / 2>(args, context);
  }
  args.neox ? NarrowRotary<T, N, true, Args>::launch(args, context)
            : NarrowRotary<T, N, false, Args>::launch(args, context);
}

template <class Args>
void launch_rotary(const Args& args, Context& context) {
  const bool wide =
      heads_allow(16, args, args.pairs) && wide_rows(args.cache_type, args.cache, args.pairs);
  with_type(args.type, [&](auto element) {
    using T = decltype(element);
    constexpr int N = kWide<T>;
    if (!wide) return launch_narrow<T, N / 2>(args, context);
    with_type(args.cache_type, [&](auto angle) {
      using Cache = decltype(angle);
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
