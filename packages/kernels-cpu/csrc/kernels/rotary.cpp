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

void read_pairs(const RotaryArgs& args, int64_t position, Angles& angles) {
  const int64_t first = angles.first;
  widen(angles.cos, args.cache, args.cache_type, position, first, angles.pairs);
  widen(angles.sin, args.cache, args.cache_type, position, args.pairs + first, angles.pairs);
}

void arrange(const RotaryArgs& args, Angles& angles) {
  const int64_t pairs = angles.pairs;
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

// read(batch, token, angles) fills in the entries of some pairs, or returns false to skip the
// token.
template <class Read>
void rotate_tokens(const RotaryArgs& args, Read read) {
  const int64_t channels = (args.query.count + args.key.count) * 2 * args.pairs;
  parallel_for(args.batch * args.length, channels, [&](int64_t i) {
    const int64_t batch = i / args.length, token = i % args.length;
    Angles angles;
    for (angles.first = 0; angles.first < args.pairs; angles.first += kPairs) {
      angles.pairs = min(kPairs, args.pairs - angles.first);
      if (!read(batch, token, angles)) return;
      arrange(args, angles);
      rotate(args, args.query, batch, token, angles);
      rotate(args, args.key, batch, token, angles);
    }
  });
}

}  // namespace

template <>
void run(const RotaryArgs& args, Context&) {
  rotate_tokens(args, [&](int64_t batch, int64_t token, Angles& angles) {
    const int64_t position = index_at(args.positions, batch, token);
    if (!in_range(position, args.cache_rows)) return false;
    read_pairs(args, position, angles);
    return true;
  });
}

template <>
void run(const MropeArgs& args, Context&) {
  rotate_tokens(args, [&](int64_t batch, int64_t token, Angles& angles) {
    const IndexTable& table = args.positions;
    const int64_t place = batch * table.row_stride + token * table.column_stride;
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t position = read_index(table.data, place + axis * args.axis_stride, table.wide);
      if (!in_range(position, args.cache_rows)) return false;
      Angles own;
      own.first = angles.first, own.pairs = angles.pairs;
      read_pairs(args, position, axis == 0 ? angles : own);
      for (int64_t i = 0; axis > 0 && i < angles.pairs; ++i) {
        if (axis_of(args, int32_t(angles.first + i)) != axis) continue;
        angles.cos[i] = own.cos[i], angles.sin[i] = own.sin[i];
      }
    }
    return true;
  });
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA

LLM_KERNELS_LAUNCH(RotaryArgs)
LLM_KERNELS_LAUNCH(MropeArgs)
