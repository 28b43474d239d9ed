// Linear layers for a few tokens, at the speed at which their weights can be read. The two kernels
// differ in the order in which a warp takes its steps.
#pragma once

#include "linear/stream_held_input.h"
#include "linear/stream_shared_input.h"
#include "linear/stream_tiles.h"

namespace llm_kernels {

// With the whole input in shared memory, a warp finishes its steps of a tile before the next tile.
template <class Format, bool kLongGroups>
struct TileByTile : StreamedTiles<Format, 8, kLongGroups> {
  using Tiles = StreamedTiles<Format, 8, kLongGroups>;
  using Input = SharedInput<Format, kStreamWarps>;
  using Tiles::source, Tiles::stream, Tiles::Tiles;

  int64_t input_bytes() const { return Input::bytes_for(source.tokens, stream.steps()); }

  struct Order {
    int tiles, steps;
    ShortDivisor by_steps;

    DEVICE StreamPosition wrapped(int tile, int step) const {
      const int passed = by_steps.divide(step);
      return {tile + passed, step - passed * steps};
    }
    DEVICE StreamPosition following(StreamPosition at) const {
      return wrapped(at.tile, at.step + kStreamWarps);
    }
    DEVICE bool exists(StreamPosition at) const { return at.tile < tiles; }
  };

  DEVICE void operator()(typename Tiles::Shared& shared) const {
    const int own_warp = device::shuffle(warp(), 0);
    const Order order{this->own_tiles(), stream.steps(), this->steps};
    StreamPosition at = order.wrapped(0, own_warp);

    // The first weights have the longest way, so their copies go ahead of the input's.
    typename Tiles::template Feed<Order> feed(*this, shared, own_warp, order, at);
    const Input input(Tiles::template at<void>(shared, this->input_offset), source.tokens,
                      stream.steps(), stream.has_blocks());
    input.start(source);
    cp_async_commit();
#pragma unroll 1
    for (int stage = 1; stage < this->depth; ++stage) feed.fill(stage), cp_async_commit();
    this->copy_table(shared);
    this->await_oldest_stage();
    input.finish(source);

    float* const all_sums = Tiles::template at<float>(shared, this->sums_offset);
    typename Tiles::Sums sums = {};
#pragma unroll 1
    while (order.exists(at)) {
      stream.multiply(sums, feed.take(), input.step(at.step));
      if ((at.step += kStreamWarps) < stream.steps()) continue;
      this->store_sums(all_sums, at.tile, at.step, sums);
      for (float& sum : sums[0]) sum = 0;
      at = order.wrapped(at.tile, at.step);
    }
    this->finish(shared);
  }
};

// With one step of the input in its registers, a warp takes that step of every tile, and adds to
// its sums in shared memory. So an SM reads the input once, and needs no room for all of it.
template <class Format, int kTokens, bool kLongGroups>
struct StepByStep : StreamedTiles<Format, kTokens, kLongGroups> {
  using Tiles = StreamedTiles<Format, kTokens, kLongGroups>;
  using Input = HeldInput<Format, kTokens>;
  using Buffer = typename Input::Buffer;
  using Tiles::source, Tiles::stream;
  static constexpr bool kTakesSpareTiles = true;

  // A warp's buffers reach at least as far ahead as its ring, so a wait for the weights of a step
  // also covers its input.
  int buffers;

  StepByStep(const Product& product, bool quantised, const StreamPlan& plan)
      : Tiles(product, quantised, plan),
        buffers(int(min(ceil_div(plan.depth, plan.most_tiles()),
                        ceil_div(stream.steps(), kStreamWarps)))) {}

  int64_t input_bytes() const { return kStreamWarps * buffers * sizeof(Buffer); }

  // A block with a tile less takes a spare one, so that its buffers reach as far.
  struct Order {
    int tiles, steps;

    DEVICE StreamPosition following(StreamPosition at) const {
      const bool last = at.tile + 1 == tiles;
      return {last ? 0 : at.tile + 1, at.step + (last ? kStreamWarps : 0)};
    }
    DEVICE bool exists(StreamPosition at) const { return at.step < steps; }
  };

  DEVICE void operator()(typename Tiles::Shared& shared) const {
    const int own_warp = device::shuffle(warp(), 0), tiles = this->most_tiles;
    typename Tiles::template Feed<Order> feed(*this, shared, own_warp, {tiles, stream.steps()},
                                              {0, own_warp});
    Buffer* const inputs =
        Tiles::template at<Buffer>(shared, this->input_offset) + own_warp * buffers;
    const auto start_input = [&](int buffer, int step) {
      if (step < stream.steps()) Input::start(inputs[buffer], source, step);
    };
#pragma unroll 1
    for (int i = 0; i < this->depth; ++i) {
      if (i > 0) feed.fill(i);
      if (i < buffers) start_input(i, own_warp + i * kStreamWarps);
      cp_async_commit();
    }
    this->copy_table(shared);

    float* const all_sums = Tiles::template at<float>(shared, this->sums_offset);
    int buffer = 0;
#pragma unroll 1
    for (int step = own_warp; step < stream.steps(); step += kStreamWarps) {
      this->await_oldest_stage();
      const Input input(inputs[buffer]);
      start_input(buffer, step + buffers * kStreamWarps);
      buffer = buffer + 1 == buffers ? 0 : buffer + 1;
#pragma unroll 1
      for (int tile = 0; tile < tiles; ++tile) {
        typename Tiles::Sums sums = {};
        this->load_sums(all_sums, tile, own_warp, sums, step >= kStreamWarps);
        stream.multiply(sums, feed.take(), input);
        this->store_sums(all_sums, tile, own_warp, sums);
      }
    }
    this->finish(shared);
  }
};

}  // namespace llm_kernels
