// The parts that the lean kernels which write to a KV cache share. They take aligned 16-bit heads,
// with 32-bit strides and slots. A thread holds two items of 16 bytes.
#pragma once

#include "launch/kv_cache.h"
#include "portable/fp8_codec.h"
#include "portable/lean.h"

namespace llm_kernels {

constexpr int kHeadItem = kWide<F16>;  // channels

template <class T>
using HeadItem = Pack<T, kHeadItem>;

// Numbers the heads of all tokens in turn, and gives each a team with a thread for every two items.
// Its size is a power of two.
class HeadTeams {
 public:
  struct Place {
    uint32_t token, head, member;
    uint32_t size;  // of the head; 0 for a spare team, which has the place of the last
  };

  HeadTeams(int64_t tokens, int64_t heads, int64_t size, int64_t min_threads = 1)
      : heads_(max<int64_t>(heads, 1)),
        teams_(size ? uint32_t(tokens * heads) : 0),
        size_(uint32_t(size)),
        threads_log_(ceil_log2(max(ceil_div(size, 2 * kHeadItem), min_threads))) {}

  static bool suit(int64_t tokens, int64_t heads, int64_t size) {
    return size % kHeadItem == 0 && suits_lean(tokens, heads, size) && suits_lean(tokens * heads) &&
           suits_lean(tokens * heads * (size / kHeadItem));
  }

  uint32_t blocks() const { return uint32_t(ceil_div(teams_ << threads_log_, kLeanThreads)); }
  constexpr uint32_t threads() const { return 1u << threads_log_; }

  DEVICE Place place(uint32_t block) const {
    const uint32_t thread = block * kLeanThreads + device::thread(), team = thread >> threads_log_;
    const auto [token, head] = heads_.divide(int32_t(min(team, teams_ - 1)));
    return {uint32_t(token), uint32_t(head), thread & (threads() - 1), team < teams_ ? size_ : 0};
  }

 private:
  Divisor heads_;
  uint32_t teams_, size_, threads_log_;
};

// Where a thread's two items lie in its head.
struct ItemPair {
  uint32_t channels[2];
  bool exists[2];

  // The first `apart` threads take items that lie so many apart, and the others adjacent ones.
  DEVICE ItemPair(const HeadTeams::Place& place, uint32_t apart) {
    const bool is_split = place.member < apart;
    channels[0] = place.member * (is_split ? kHeadItem : 2 * kHeadItem);
    channels[1] = channels[0] + (is_split ? apart * kHeadItem : kHeadItem);
    exists[0] = channels[0] < place.size, exists[1] = channels[1] < place.size;
  }

  template <class T>
  DEVICE void load(const T* head, HeadItem<T> (&items)[2], bool wanted = true) const {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      items[i] = HeadItem<T>::load_or_zeros(head + channels[i], wanted && exists[i]);
  }

  template <class T>
  DEVICE void store(T* head, const HeadItem<T> (&items)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (exists[i]) items[i].store(head + channels[i]);
    }
  }
};

// A vector of indices into at most 2^31 things.
class LeanIndices {
 public:
  // An entry as it was loaded. Nothing waits for the load until it is looked at.
  struct Entry {
    uint32_t low, high;

    DEVICE bool is_below(uint32_t limit) const { return (high == 0) & (low < limit); }
  };

  explicit LeanIndices(const Indices& indices)
      : words_(static_cast<const uint32_t*>(indices.data)),
        stride_(uint32_t(indices.stride << int(indices.wide))),
        wide_(indices.wide) {}

  DEVICE const uint32_t* at(uint32_t i) const { return lean_row(words_, i, stride_); }
  DEVICE Entry load(const uint32_t* entry) const { return {entry[0], wide_ ? entry[1] : 0}; }

 private:
  const uint32_t* words_;
  uint32_t stride_;
  bool wide_;
};

// The heads that a run of blocks takes, and the cache that they go to, if any.
template <class T>
struct HeadRoute {
  HeadTeams teams;
  T* heads;
  uint32_t token_stride, head_stride;
  void* cache;
  uint32_t page_stride, row_stride, cache_head_stride;  // in items
  uint32_t scale_stride;
  const float* scales;

  HeadRoute(const HeadTeams& teams, const TokenHeads& from, const PagedHeads& to)
      : teams(teams),
        heads(static_cast<T*>(from.data)),
        token_stride(uint32_t(from.token_stride)),
        head_stride(uint32_t(from.head_stride)),
        cache(to.data),
        page_stride(uint32_t(to.page_stride / kHeadItem)),
        row_stride(uint32_t(to.row_stride / kHeadItem)),
        cache_head_stride(uint32_t(to.head_stride / kHeadItem)),
        scale_stride(uint32_t(to.scales.stride)),
        scales(to.scales.data) {}

  DEVICE T* head_at(const HeadTeams::Place& place) const {
    return heads + (uint64_t{place.token} * token_stride + uint64_t{place.head} * head_stride);
  }

  DEVICE float load_scale(uint32_t head) const {
    return scales ? *lean_row(scales, head, scale_stride) : 1;
  }
};

// Stores a thread's items in the row of a cache that a slot names.
class SlotWriter {
 public:
  SlotWriter(const KvCache& cache, const Context& context)
      : page_size_(max<int64_t>(cache.page_size, 1)),
        capacity_(uint32_t(cache.pages * cache.page_size)),
        quantised_(cache.quantised),
        converts_(device::traits(context).converts(cache.format)),
        format_(cache.format) {}

  template <class T>
  DEVICE void store(const HeadRoute<T>& route, LeanIndices::Entry slot, uint32_t head, float scale,
                    const ItemPair& pair, const HeadItem<T> (&items)[2]) const {
    if (!slot.is_below(capacity_)) return;
    const auto [page, row] = page_size_.divide(int32_t(slot.low));
    const uint64_t first = kHeadItem * (uint64_t{uint32_t(page)} * route.page_stride +
                                        uint64_t{uint32_t(row)} * route.row_stride +
                                        uint64_t{head} * route.cache_head_stride);
    if (__builtin_expect(!quantised_, true))
      return pair.store(static_cast<T*>(route.cache) + first, items);

    // Scaling first leaves one copy of each encoder in the code.
    HeadItem<float> scaled[2];
    with_reciprocal(scale, [&](auto times) __attribute__((always_inline)) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        scaled[i] = HeadItem<float>::of([&](int n) { return times(items[i][n]); });
    });
    uint8_t* codes = static_cast<uint8_t*>(route.cache) + first;
    if constexpr (device::kMayConvertFp8) {
      if (converts_) return encode<device::kMayConvertFp8>(codes, pair, scaled);
    }
    encode<false>(codes, pair, scaled);
  }

 private:
  template <bool kNative>
  DEVICE void encode(uint8_t* codes, const ItemPair& pair,
                     const HeadItem<float> (&scaled)[2]) const {
    const Fp8Codec<float, kHeadItem, kNative> codec{{}, {}, format_};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (pair.exists[i])
        codec.store(codes + pair.channels[i], 0, scaled[i], [](float value) { return value; });
    }
  }

  Divisor page_size_;
  uint32_t capacity_;
  bool quantised_, converts_;
  Fp8 format_;
};

inline bool suits_lean_heads(const TokenHeads& from, int64_t tokens, int64_t heads, int64_t size) {
  return aligned(16, sizeof(F16), from.data, from.token_stride, from.head_stride) &&
         suits_lean(from.token_stride, from.head_stride) && HeadTeams::suit(tokens, heads, size);
}

inline bool suits_lean_write(const WriteKvArgs& args) {
  const KvCache& cache = args.cache;
  const auto suit = [&](const TokenHeads& from, const PagedHeads& to) {
    const int element = cache.quantised ? 1 : sizeof(F16);
    const int64_t strides = to.page_stride | to.row_stride | to.head_stride;
    return suits_lean_heads(from, args.tokens, cache.kv_heads, to.size) &&
           aligned(kHeadItem * element, element, to.data, strides) &&
           strides / kHeadItem <= UINT32_MAX && suits_lean(to.scales.stride);
  };
  return args.type != Float::f32 && cache.pages * cache.page_size <= INT32_MAX &&
         suits_lean(args.slots.stride) && suit(args.key, cache.keys) &&
         suit(args.value, cache.values);
}

// Whether the values are the first channels of the keys.
inline bool is_latent(const KvCache& cache) {
  return cache.keys.size && cache.values.size && cache.keys.data == cache.values.data;
}

inline TokenHeads scratch_heads(int64_t tokens, int64_t heads, int64_t size, Float type,
                                Context& context) {
  return {context.scratch(tokens * heads * size * size_of(type)), heads * size, size};
}

// Copies [tokens, heads, size] of any layout to scratch memory.
TokenHeads copy_to_scratch(const TokenHeads& from, int64_t tokens, int64_t heads, int64_t size,
                           Float type, Context& context);

}  // namespace llm_kernels
