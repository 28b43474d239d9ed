#include <utility>

#include "launch/rotary.h"
#include "portable/cache_write.h"
#include "portable/rms.h"
#include "portable/rotation.h"

namespace llm_kernels {
namespace {

// A block has only queries, only keys or only values, so that its branches are uniform. A thread
// holds two packs of a head: the two halves of N NeoX pairs, or else adjacent channels. So it turns
// them on its own, and a team exchanges only the sum of squares of each 16-byte item. With N = 8 a
// thread's packs are such items. With N = 4 it loads one more item, only to sum it.
//
// The longest chain is the position, then its angles, then the store. All other loads start with
// the position's, and the norm runs while the angles are on their way.
template <class T, class Angle, int N>
struct NormRotaryCache : Kernel {
  static constexpr int kThreads = kLeanThreads;
  static constexpr int kResidentBlocks = N < kHeadItem ? 0 : sizeof(Angle) == 2 ? 8 : 7;
  static constexpr int kSummed = 2 * N / kHeadItem;  // items of a thread
  using Packs = Pack<T, N>[2];
  using Item = Pack<T, kHeadItem>;

  struct Shared {
    alignas(16) float squares[kSummed * kThreads];
  };

  struct Route : HeadRoute<T> {
    const T* weight;
    uint32_t turning;  // threads of a team
    uint32_t apart;    // as for PackPair
  };

  // A thread's items, and where their sums go among its team's.
  struct Summands {
    Item items[kSummed];
    uint32_t places[kSummed];
    float* squares;
    int count;  // of the team
  };

  uint32_t first_key_block, first_value_block;
  LeanIndices positions, slots;
  const Angle* cos_sin;
  uint32_t cos_sin_stride, cos_sin_rows;
  float eps, per_column, weight_offset;
  bool neox;
  SlotWriter writer;
  Route routes[3];

  // A team has whole runs of short_row_total().
  static constexpr int64_t team_for(int64_t size) {
    return ceil_div(max<int64_t>(size, 2 * kShortTeam * kHeadItem), 2 * N);
  }

  static void launch(const NormRotaryCacheArgs& args, Context& context) {
    const KvCache& cache = args.cache;

    const auto route = [&](const TokenHeads& from, int64_t heads, int64_t size,
                           const PagedHeads& to, const void* weight, int64_t pairs) {
      const HeadTeams teams(args.tokens, heads, size, team_for(size));
      const uint32_t turning = uint32_t(pairs / N), apart = !turning    ? teams.threads()
                                                            : args.neox ? turning
                                                                        : 0;
      return Route{{teams, from, to}, static_cast<const T*>(weight), turning, apart};
    };
    const int64_t size = cache.keys.size;
    const Route queries = route(args.query, args.heads, size, {}, args.q_weight.data, args.pairs);
    const Route keys =
        route(args.key, cache.kv_heads, size, cache.keys, args.k_weight.data, args.pairs);
    const Route values =
        route(args.value, cache.kv_heads, cache.values.size, cache.values, nullptr, 0);
    // Adding -0 changes no weight, where 0 would change a weight of -0.
    const float weight_offset = args.weight_offset == 0 ? -0.0f : args.weight_offset;
    const NormRotaryCache kernel{{},
                                 queries.teams.blocks(),
                                 queries.teams.blocks() + keys.teams.blocks(),
                                 LeanIndices(args.positions),
                                 LeanIndices(args.slots),
                                 static_cast<const Angle*>(args.cos_sin.data),
                                 uint32_t(args.cos_sin.stride),
                                 uint32_t(args.cos_sin_rows),
                                 args.eps,
                                 float(1.0 / size),
                                 weight_offset,
                                 args.neox,
                                 {cache, context},
                                 {queries, keys, values}};
    device::launch(kernel, kernel.first_value_block + values.teams.blocks(), kThreads, context);
  }

  // The head's mean square plus eps, once its values are scaled.
  template <class Scale>
  DEVICE float mean_square(const Summands& own, Scale scale) const {
#pragma unroll
    for (int i = 0; i < kSummed; ++i) {
      own.squares[own.places[i]] =
          sum_of_squares<kHeadItem>([&](int n) { return scale(own.items[i][n]); });
    }
    device::sync_warp();
    return device::fma(short_row_total(own.squares, own.count), per_column, scale(scale(eps)));
  }

  DEVICE void normalise(const Summands& own, const Packs& weights, Packs& packs) const {
    const float mean = mean_square(own, [](float value) { return value; });
    float factor = device::rsqrt(mean);
    if constexpr (kSquaresMayLeaveRange<T>) {
      const SquaresRange range(mean);
      if (__builtin_expect(device::ballot(range.is_left()) != 0, false)) {
        device::sync_warp();
        const float scaled_mean = mean_square(own, Times{range.scale()});
        if (range.is_left()) {
          factor = range.factor(scaled_mean);
#pragma unroll
          for (auto& pack : packs) pack = pack.of([&](int n) { return pack[n] * range.lift(); });
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      packs[i] = Pack<T, N>::of(
          [&](int n) { return packs[i][n] * factor * (weight_offset + weights[i][n]); });
    }
  }

  DEVICE void operator()(Shared& shared) const {
    const uint32_t block = device::block();
    const bool is_cached = block >= first_key_block, is_value = block >= first_value_block;
    const Route& route = device::pick(routes, is_cached + is_value);
    const uint32_t first_block = is_value ? first_value_block : is_cached ? first_key_block : 0;
    const HeadTeams::Place place = route.teams.place(block - first_block);

    const PackPair<N> pair(place, route.apart);
    T* head = route.head_at(place);
    const uint32_t *own_position = positions.at(place.token), *own_slot = slots.at(place.token);
    await_inputs(head, own_position);

    Packs packs, weights;
    pair.load(head, packs);
    Summands own;
    own.squares = shared.squares + kSummed * (device::thread() - place.member);
    own.count = kSummed * route.teams.threads();
    if constexpr (N == kHeadItem) {
#pragma unroll
      for (int i = 0; i < 2; ++i) own.items[i] = packs[i], own.places[i] = pair.channels[i] / N;
    } else {
      const uint32_t channel = place.member * kHeadItem;
      own.items[0] = Item::load_or_zeros(head + channel, route.weight && channel < place.size);
      own.places[0] = place.member;
    }
    pair.load(route.weight, weights, route.weight);
    const LeanIndices::Entry slot = slots.load(own_slot);
    const float scale = route.load_scale(place.head);
    device::keep_load_order();

    const LeanIndices::Entry position = positions.load(own_position);
    const bool turns = (place.member < route.turning) & position.is_below(cos_sin_rows);
    const Angle* angles = lean_row(cos_sin + place.member * N, position.low, cos_sin_stride);
    const auto cosines = Pack<Angle, N>::load_or_zeros(angles, turns);
    const auto sines = Pack<Angle, N>::load_or_zeros(angles + route.turning * N, turns);
    device::keep_load_order();

    if (route.weight) normalise(own, weights, packs);
    if (turns) {
      float turned[2][N];
      neox ? turn_pairs<true>(packs, cosines, sines, false, turned)
           : turn_pairs<false>(packs, cosines, sines, false, turned);
      packs[0] = Pack<T, N>::round(turned[0]), packs[1] = Pack<T, N>::round(turned[1]);
    }
    is_cached ? writer.store(route, slot, place.head, scale, pair, packs) : pair.store(head, packs);
  }
};

bool suits_one_launch(const NormRotaryCacheArgs& args) {
  const auto suits = [&](const HeadWeight& weight) {
    return !weight.data || (weight.type == args.type && aligned(16, 1, weight.data));
  };
  const int64_t size = args.cache.keys.size;
  return suits_lean_write(args) && !is_latent(args.cache) && size <= kShortItems * kHeadItem &&
         suits_lean_heads(args.query, args.tokens, args.heads, size) && suits(args.q_weight) &&
         suits(args.k_weight) && args.pairs % kHeadItem == 0 &&
         (args.cos_sin_type == args.type || args.cos_sin_type == Float::f32) &&
         wide_rows(args.cos_sin_type, args.cos_sin) &&
         suits_lean(args.cos_sin_rows, args.cos_sin.stride, args.positions.stride);
}

// Up to here, half the channels a thread are faster.
constexpr double kSpreadWaves = 0.5;

template <class T, class Angle>
void launch_fused(const NormRotaryCacheArgs& args, Context& context) {
  using Spread = NormRotaryCache<T, Angle, kHeadItem / 2>;
  const int64_t size = args.cache.keys.size;
  const int64_t elements = args.tokens * (args.heads + 2 * args.cache.kv_heads) * size;
  if (is_small(elements, context, kSpreadWaves) &&
      Spread::team_for(size) <= device::traits(context).warp)
    return Spread::launch(args, context);
  NormRotaryCache<T, Angle, kHeadItem>::launch(args, context);
}

void launch_head_norm(const NormRotaryCacheArgs& args, const TokenHeads& out,
                      const TokenHeads& input, int64_t heads, const HeadWeight& weight,
                      Context& context) {
  const auto rows_of = [](const TokenHeads& each) {
    return Rows{each.data, each.token_stride, each.head_stride, 0};
  };
  const RmsNormArgs norm{
      rows_of(out),         rows_of(input), {},        {args.tokens * heads, heads, 1},
      args.cache.keys.size, weight.data,    args.type, args.eps};
  if (weight.type == args.type && args.weight_offset == 0) return launch(norm, context);
  launch(OffsetNormArgs{norm, weight.type, args.weight_offset}, context);
}

// The keys pass through scratch memory, since the caller's stay as they are.
void launch_steps(const NormRotaryCacheArgs& args, Context& context) {
  const int64_t size = args.cache.keys.size, kv_heads = args.cache.kv_heads;
  WriteKvArgs write = args;
  if (args.heads && args.q_weight.data)
    launch_head_norm(args, args.query, args.query, args.heads, args.q_weight, context);
  if (kv_heads && args.k_weight.data) {
    write.key = scratch_heads(args.tokens, kv_heads, size, args.type, context);
    launch_head_norm(args, write.key, args.key, kv_heads, args.k_weight, context);
  } else if (kv_heads) {
    write.key = copy_to_scratch(args.key, args.tokens, kv_heads, size, args.type, context);
  }
  if (args.pairs && args.cos_sin_rows) {
    const auto heads_of = [](const TokenHeads& each, int64_t count) {
      return Heads{each.data, 0, each.token_stride, each.head_stride, count};
    };
    Heads first = heads_of(args.query, args.heads), second = heads_of(write.key, kv_heads);
    if (!args.heads) std::swap(first, second);  // the kernels may count on a query head
    const IndexTable positions{args.positions.data, 0, args.positions.stride, args.positions.wide};
    launch(RotaryArgs{positions, 1, args.tokens, first, second, args.cos_sin, args.cos_sin_rows,
                      args.pairs, args.type, args.cos_sin_type, args.neox, false},
           context);
  }
  launch(write, context);
}

}  // namespace

void launch(const NormRotaryCacheArgs& args, Context& context) {
  if (args.cache.keys.size == 0) return launch(static_cast<const WriteKvArgs&>(args), context);
  if (!suits_one_launch(args)) return launch_steps(args, context);
  with_half_type(args.type, [&](auto element) {
    using T = decltype(element);
    args.cos_sin_type == Float::f32 ? launch_fused<T, float>(args, context)
                                    : launch_fused<T, T>(args, context);
  });
}

}  // namespace llm_kernels
