// Threads take tokens. A token's cosines and sines are converted once, for all of its heads.
#include "launch/rotary.h"

#include "dispatch.h"
#include "simd/simd.h"
#include "threads.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {
namespace {

// Pairs whose angles are held at once. Real heads have fewer.
constexpr int64_t kPairs = 256;

// Pairs `first` to `first + pairs` of one position. For NeoX there is an entry per pair. For GPT-J
// there is one per channel: (c, c) and (-s, s).
struct Angles {
  int64_t first, pairs;
  float cos[2 * kPairs], sin[2 * kPairs];
};

void read_angles(const RotaryArgs& args, int64_t position, int64_t first, Angles& angles) {
  const int64_t pairs = least(kPairs, args.pairs - first);
  angles.first = first;
  angles.pairs = pairs;
  widen(angles.cos, args.cache, args.cache_type, position, first, pairs);
  widen(angles.sin, args.cache, args.cache_type, position, args.pairs + first, pairs);
  if (args.inverse) {
    for (int64_t i = 0; i < pairs; i += kLanes) store(angles.sin + i, -load(angles.sin + i));
  }
  if (args.neox) return;
  for (int64_t i = round_up(pairs, kLanes) - 1; i >= 0; --i) {
    const float c = angles.cos[i], s = angles.sin[i];
    angles.cos[2 * i] = angles.cos[2 * i + 1] = c;
    angles.sin[2 * i] = -s;
    angles.sin[2 * i + 1] = s;
  }
}

template <class T>
void rotate_halves(T* xs, T* ys, const Angles& angles) {
  for_lanes(angles.pairs, [&](int64_t i, auto count) {
    const F32 x = load(xs + i, count), y = load(ys + i, count);
    const F32 c = load(angles.cos + i), s = load(angles.sin + i);
    store(xs + i, x * c - y * s, count);
    store(ys + i, y * c + x * s, count);
  });
}

template <class T>
void rotate_neighbours(T* channels, const Angles& angles) {
  for_lanes(2 * angles.pairs, [&](int64_t i, auto count) {
    const F32 v = load(channels + i, count);
    store(channels + i, v * load(angles.cos + i) + swap_pairs(v) * load(angles.sin + i), count);
  });
}

void rotate(const RotaryArgs& args, const Heads& heads, int64_t batch, int64_t token,
            const Angles& angles) {
  const int64_t start = batch * heads.batch_stride + token * heads.token_stride;
  with_type(args.type, [&](auto element) {
    for (int64_t h = 0; h < heads.count; ++h) {
      auto* head = static_cast<decltype(element)*>(heads.data) + start + h * heads.head_stride;
      if (args.neox) {
        rotate_halves(head + angles.first, head + args.pairs + angles.first, angles);
      } else {
        rotate_neighbours(head + 2 * angles.first, angles);
      }
    }
  });
}

}  // namespace

template <>
void run(const RotaryArgs& args, Context&) {
  const int64_t channels = (args.query.count + args.key.count) * 2 * args.pairs;
  parallel_for(args.batch * args.length, channels, [&](int64_t i) {
    const int64_t batch = i / args.length, token = i % args.length;
    const int64_t position = index_at(args.positions, batch, token);
    if (!in_range(position, args.cache_rows)) return;
    Angles angles;
    for (int64_t first = 0; first < args.pairs; first += kPairs) {
      read_angles(args, position, first, angles);
      rotate(args, args.query, batch, token, angles);
      rotate(args, args.key, batch, token, angles);
    }
  });
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
