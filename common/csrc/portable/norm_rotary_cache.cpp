#include <utility>

#include "launch/rotary.h"
#include "portable/cache_write.h"
#include "portable/rms.h"
#include "portable/rotation.h"

namespace llm_kernels {
namespace {

// A call of more waves runs its blocks from the last, so that the scattered writes to the cache
// come first. On an H200 that takes 6 to 9% off from 512 tokens of 48 heads, and adds 0.08 us
// below.
constexpr double kMaxForwardWaves = 2;

// A block has only queries, only keys or only values, so that its branches are uniform. A thread
// holds two items of a head: the two halves of eight NeoX pairs, or else adjacent items. So it
// turns them on its own, and a team exchanges only each item's sum of squares. On an H200, half as
// many channels a thread save 0.08 us for one token, and lose from 32 on.
//
// The longest chain is the position, then its angles, then the store. All other loads start with
// the position's, and the norm runs while the angles are on their way.
template <class T, class Angle>
struct NormRotaryCache : Kernel {
  static constexpr int kThreads = kLeanThreads;
  static constexpr int kResidentBlocks = sizeof(Angle) == 2 ? 8 : 7;  // any more would spill
  static constexpr int kMinTeam = kShortTeam;  // whose sums fill one run of short_row_total()
  using Items = HeadItem<T>[2];

  struct Shared {
    alignas(16) float squares[2 * kThreads];  // of each item
  };

  struct Route : HeadRoute<T> {
    const T* weight;
    uint32_t turning;  // threads of a team
    uint32_t apart;    // as for ItemPair
  };

  uint32_t first_key_block, first_value_block;
  LeanIndices positions, slots;
  const Angle* cos_sin;
  uint32_t cos_sin_stride, cos_sin_rows;
  float eps, per_column, weight_offset;
  bool neox, from_end;
  SlotWriter writer;
  Route routes[3];

  static void launch(const NormRotaryCacheArgs& args, Context& context) {
    const KvCache& cache = args.cache;
    const auto route = [&](const TokenHeads& from, int64_t heads, int64_t size,
                           const PagedHeads& to, const void* weight, int64_t pairs) {
      const HeadTeams teams(args.tokens, heads, size, kMinTeam);
      const uint32_t turning = uint32_t(pairs / kHeadItem);
      const uint32_t apart = !turning ? teams.threads() : args.neox ? turning : 0;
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
    const int64_t elements = args.tokens * (args.heads + 2 * cache.kv_heads) * size;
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
                                 !is_small(elements, context, kMaxForwardWaves),
                                 {cache, context},
                                 {queries, keys, values}};
    device::launch(kernel, kernel.first_value_block + values.teams.blocks(), kThreads, context);
  }

  // The head's mean square plus eps, once its values are scaled. `squares` holds the team's `count`
  // sums.
  template <class Scale>
  DEVICE float mean_square(float* squares, int count, const ItemPair& pair, const Items& items,
                           Scale scale) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      squares[pair.channels[i] / kHeadItem] =
          sum_of_squares<kHeadItem>([&](int n) { return scale(items[i][n]); });
    }
    device::sync_warp();
    return device::fma(short_row_total(squares, count), per_column, scale(scale(eps)));
  }

  DEVICE void normalise(float* squares, int count, const ItemPair& pair, const Items& weights,
                        Items& items) const {
    const float mean = mean_square(squares, count, pair, items, [](float value) { return value; });
    float factor = device::rsqrt(mean);
    if constexpr (kSquaresMayLeaveRange<T>) {
      const SquaresRange range(mean);
      if (__builtin_expect(device::ballot(range.is_left()) != 0, false)) {
        device::sync_warp();
        const float scaled_mean = mean_square(squares, count, pair, items, Times{range.scale()});
        if (range.is_left()) {
          factor = range.factor(scaled_mean);
#pragma unroll
          for (auto& item : items)
            item = HeadItem<T>::of([&](int n) { return item[n] * range.lift(); });
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      items[i] = HeadItem<T>::of(
          [&](int n) { return items[i][n] * factor * (weight_offset + weights[i][n]); });
    }
  }

  DEVICE void operator()(Shared& shared) const {
    const uint32_t block = from_end ? device::blocks() - 1 - device::block() : device::block();
    const bool is_cached = block >= first_key_block, is_value = block >= first_value_block;
    const Route& route = device::pick(routes, is_cached + is_value);
    const uint32_t first_block = is_value ? first_value_block : is_cached ? first_key_block : 0;
    const HeadTeams::Place place = route.teams.place(block - first_block);
    const ItemPair pair(place, route.apart);
    T* head = route.head_at(place);
    const uint32_t *own_position = positions.at(place.token), *own_slot = slots.at(place.token);
    await_inputs(head, own_position);

    const LeanIndices::Entry position = positions.load(own_position);
    Items items, weights;
    pair.load(head, items);
    pair.load(route.weight, weights, route.weight);
    const LeanIndices::Entry slot = slots.load(own_slot);
    const float scale = route.load_scale(place.head);
    device::keep_load_order();

    const bool turns = (place.member < route.turning) & position.is_below(cos_sin_rows);
    const Angle* angles =
        lean_row(cos_sin + place.member * kHeadItem, position.low, cos_sin_stride);
    const auto cosines = HeadItem<Angle>::load_or_zeros(angles, turns);
    const auto sines = HeadItem<Angle>::load_or_zeros(angles + route.turning * kHeadItem, turns);
    device::keep_load_order();

    if (route.weight) {
      float* squares = shared.squares + 2 * (device::thread() - place.member);
      normalise(squares, 2 * route.teams.threads(), pair, weights, items);
    }
    if (turns) {
      float turned[2][kHeadItem];
      neox ? turn_pairs<true>(items, cosines, sines, false, turned)
           : turn_pairs<false>(items, cosines, sines, false, turned);
      items[0] = HeadItem<T>::round(turned[0]), items[1] = HeadItem<T>::round(turned[1]);
    }
    is_cached ? writer.store(route, slot, place.head, scale, pair, items) : pair.store(head, items);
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
    args.cos_sin_type == Float::f32 ? NormRotaryCache<T, float>::launch(args, context)
                                    : NormRotaryCache<T, T>::launch(args, context);
  });
}

}  // namespace llm_kernels
