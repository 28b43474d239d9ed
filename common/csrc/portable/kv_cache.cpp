#include "portable/cache_write.h"

namespace llm_kernels {
namespace {

// The first blocks move the keys, and the others the values. A thread's items lie a team apart, so
// that a warp's accesses are adjacent. The slot loads along with them.
template <class T>
struct LeanWrite : Kernel {
  static constexpr int kThreads = kLeanThreads;
  uint32_t key_blocks;
  LeanIndices slots;
  SlotWriter writer;
  HeadRoute<T> routes[2];

  static void launch(const WriteKvArgs& args, Context& context) {
    const auto route = [&](const TokenHeads& from, const PagedHeads& to) {
      return HeadRoute<T>(HeadTeams(args.tokens, args.cache.kv_heads, to.size), from, to);
    };
    const auto keys = route(args.key, args.cache.keys),
               values = route(args.value, args.cache.values);
    const LeanWrite kernel{
        {}, keys.teams.blocks(), LeanIndices(args.slots), {args.cache, context}, {keys, values}};
    device::launch(kernel, kernel.key_blocks + values.teams.blocks(), kThreads, context);
  }

  DEVICE void operator()(Shared&) const {
    const uint32_t block = device::block();
    const bool is_value = block >= key_blocks;
    const HeadRoute<T>& route = device::pick(routes, is_value);
    const HeadTeams::Place place = route.teams.place(is_value ? block - key_blocks : block);
    const ItemPair pair(place, route.teams.threads());
    const T* head = route.head_at(place);
    const uint32_t* own_slot = slots.at(place.token);
    await_inputs(head, own_slot);

    HeadItem<T> items[2];
    pair.load(head, items);
    const LeanIndices::Entry slot = slots.load(own_slot);
    const float scale = route.load_scale(place.head);
    device::keep_load_order();
    writer.store(route, slot, place.head, scale, pair, items);
  }
};

// For any layout. A row is one head's key and then its value, and a thread moves elements that lie
// apart, so that a warp's accesses are adjacent. With no slots, a token's slot is its number.
template <class T>
struct NarrowWrite : Kernel {
  static constexpr int kThreads = 256, kDepth = 4;
  WriteKvArgs args;
  RowGrid grid;
  Divisor heads, page_size;

  static void launch(const WriteKvArgs& args, Context& context) {
    const KvCache& cache = args.cache;
    const RowGrid grid(args.tokens * cache.kv_heads, cache.keys.size + cache.values.size, kThreads,
                       kDepth);
    launch_rows(NarrowWrite{{}, args, grid, Divisor(cache.kv_heads), Divisor(cache.page_size)},
                context);
  }

  // Moves those of the thread's elements, counted from `first`, that lie in this head.
  DEVICE void move(const TokenHeads& heads, const PagedHeads& cache, int64_t token, int64_t head,
                   Quotient<int64_t> slot, int64_t first) const {
    const T* from =
        static_cast<const T*>(heads.data) + token * heads.token_stride + head * heads.head_stride;
    const int64_t to =
        slot.whole * cache.page_stride + slot.rest * cache.row_stride + head * cache.head_stride;
    const auto each = [&](auto visit) __attribute__((always_inline)) {
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        if (in_range(first + i * grid.span(), cache.size)) visit(i, first + i * grid.span());
      }
    };
    Pack<T, 1> values[kDepth] = {};
    each([&](int i, int64_t channel) { values[i] = Pack<T, 1>::load(from + channel); });
    if (!args.cache.quantised) {
      return each([&](int i, int64_t channel) {
        values[i].store(static_cast<T*>(cache.data) + to + channel);
      });
    }
    const Fp8Codec<T, 1, false> codec{{}, {}, args.cache.format};
    const float scale = cache.scales.data ? cache.scales.data[head * cache.scales.stride] : 1;
    with_reciprocal(scale, [&](auto times) __attribute__((always_inline)) {
      each([&](int i, int64_t channel) {
        codec.store(static_cast<uint8_t*>(cache.data) + to, channel, values[i], times);
      });
    });
  }

  DEVICE void operator()(Shared&) const {
    const auto [row, item] = grid.place(device::block());
    if (!grid.holds(row, item)) return;
    const auto [token, head] = heads.divide(row);
    const IndexEntry own_slot = entry(args.slots, token);
    await_inputs(own_slot.words);
    const KvCache& cache = args.cache;
    const int64_t slot = args.slots.data ? own_slot.read() : token;
    if (!in_range(slot, cache.pages * cache.page_size)) return;
    const Quotient<int64_t> place = page_size.divide(slot);
    move(args.key, cache.keys, token, head, place, item);
    move(args.value, cache.values, token, head, place, item - cache.keys.size);
  }
};

void launch_narrow_write(const WriteKvArgs& args, Context& context) {
  with_type(args.type,
            [&](auto element) { NarrowWrite<decltype(element)>::launch(args, context); });
}

// Leaves out the channels of the keys that the values would overwrite.
WriteKvArgs without_overlap(WriteKvArgs args) {
  if (!is_latent(args.cache)) return args;
  PagedHeads& keys = args.cache.keys;
  const int64_t shared = min(keys.size, args.cache.values.size), element = size_of(args.type);
  args.key.data = static_cast<char*>(args.key.data) + shared * element;
  keys.data = static_cast<char*>(keys.data) + shared * (args.cache.quantised ? 1 : element);
  keys.size -= shared;
  return args;
}

}  // namespace

TokenHeads copy_to_scratch(const TokenHeads& from, int64_t tokens, int64_t heads, int64_t size,
                           Float type, Context& context) {
  const TokenHeads copy = scratch_heads(tokens, heads, size, type, context);
  const PagedHeads one_page{copy.data, 0, copy.token_stride, copy.head_stride, size, {}};
  launch_narrow_write({from, {}, {one_page, {}, 1, tokens, heads, false, {}}, {}, tokens, type},
                      context);
  return copy;
}

void launch(const WriteKvArgs& given, Context& context) {
  if (given.cache.pages == 0) return;
  const WriteKvArgs args = without_overlap(given);
  if (!suits_lean_write(args)) return launch_narrow_write(args, context);
  with_half_type(args.type,
                 [&](auto element) { LeanWrite<decltype(element)>::launch(args, context); });
}

}  // namespace llm_kernels
