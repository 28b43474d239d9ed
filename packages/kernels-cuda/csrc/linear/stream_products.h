// Linear layers for a few tokens, at the speed at which their weights can be read.
#pragma once

#include "linear/stream_held_input.h"
#include "linear/stream_shared_input.h"
#include "linear/stream_tiles.h"
#include "portable/early_launch.h"

namespace llm_kernels {

struct Knobs { bool exclusive; int per_sm; };
inline Knobs knobs{true, 1};

// With the whole input in shared memory, a warp finishes its steps of a tile before the next tile.
template <class Format, bool kLongGroups, int kWarps = 8, int kDepth = 4, int kMode = 0>
struct TileByTile : StreamedTiles<Format, 8, kLongGroups, kWarps> {
  using Tiles = StreamedTiles<Format, 8, kLongGroups, kWarps>;
  using Input = SharedInput<Format, kWarps>;
  using Tiles::source, Tiles::stream, Tiles::Tiles;

  // Behind this come the sums and the input.
  struct Shared {
    typename Tiles::Stream::Stage stages[kWarps][kDepth];
    typename Tiles::RowTable table;
  };

  static int64_t input_bytes(int tokens, int steps) { return Input::bytes_for(tokens, steps); }

  struct Position {
    int tile, step;
  };

  DEVICE Position wrapped(Position at) const {
    const int passed = this->steps.divide(at.step);
    return {at.tile + passed, at.step - passed * stream.steps()};
  }

  DEVICE void operator()(Shared& shared) const {
    const int own_warp = kMode & 1 ? warp() : device::shuffle(warp(), 0), tiles = this->own_tiles();
    Position taking = wrapped({0, own_warp}), copying = taking;
    auto tile = this->tile_at(copying.tile);
    auto& ring = shared.stages[own_warp];
    const auto fill = [&](int stage) {
      if (copying.tile < tiles) {
        stream.copy(ring[stage], tile, copying.step);
        if ((copying.step += kWarps) >= stream.steps()) {
          copying = wrapped(copying);
          tile = this->tile_at(copying.tile);
        }
      }
      cp_async_commit();
    };
    if constexpr (kMode & 6) {
#pragma unroll 1
      for (int i = 0; i < (kMode & 6) / 2 && copying.tile < tiles; ++i) stream.prefetch(tile, copying.step + i * kWarps);
    }

    // The first weights have the longest way, so their copies go ahead of the input's.
    if (!this->paired) await_inputs();
    fill(0);
    if (this->paired) await_inputs();
    auto* const all_sums = reinterpret_cast<float*>(&shared + 1);
    const Input input(reinterpret_cast<char*>(all_sums) + this->sums_bytes(source.tokens, this->most_tiles),
                      source.tokens, stream.steps(), stream.has_blocks());
    input.start(source);
    cp_async_commit();
#pragma unroll 1
    for (int stage = 1; stage < kDepth; ++stage) fill(stage);
    this->copy_table(shared.table);
    cp_async_wait<kDepth - 1>();
    input.finish(source);

    typename Tiles::Sums sums = {};
#pragma unroll 1
    for (int stage = 0; taking.tile < tiles; stage = stage + 1 == kDepth ? 0 : stage + 1) {
      cp_async_wait<kDepth - 1>();
      const auto weights = stream.take(ring[stage]);
      fill(stage);
      stream.multiply(sums, weights, input.step(taking.step));
      if ((taking.step += kWarps) < stream.steps()) continue;
      this->store_sums(all_sums, taking.tile, taking.step, sums);
      for (float& sum : sums[0]) sum = 0;
      taking = wrapped(taking);
    }
    this->finish(shared.table, all_sums);
  }
};

// With one step of the input in its registers, a warp takes that step of every tile, and adds to its
// sums in shared memory. The input goes through the same ring, ahead of each such pass. So an SM
// reads it once, and needs no room for all of it.
template <class Format, bool kLongGroups, int kWarps = 8, int kDepth = 7, int kMode = 0>
struct StepByStep : StreamedTiles<Format, 16, kLongGroups, kWarps> {
  using Tiles = StreamedTiles<Format, 16, kLongGroups, kWarps>;
  using Input = HeldInput<Format>;
  using Tiles::source, Tiles::stream, Tiles::Tiles;
  static constexpr int kParts = Input::kParts;

  union Stage {
    typename Tiles::Stream::Stage weights;
    typename Input::Part input;
  };

  // Behind this come the sums.
  struct Shared {
    Stage stages[kWarps][kDepth];
    typename Tiles::RowTable table;
  };

  static int64_t input_bytes(int, int) { return 0; }

  // The input's parts count as the tiles from -kParts on.
  struct Position {
    int tile, step;
  };

  static DEVICE int following(int stage) { return stage + 1 == kDepth ? 0 : stage + 1; }

  DEVICE void operator()(Shared& shared) const {
    const int own_warp = kMode & 1 ? warp() : device::shuffle(warp(), 0), tiles = this->own_tiles();
    auto& ring = shared.stages[own_warp];
    const bool works = own_warp < stream.steps();

    // The first weights have the longest way, so their copies go ahead of the input's.
    const int ahead = works ? min(tiles, kMode & 2 ? 1 : min(2, kDepth - kParts)) : 0;
    if (!this->paired) await_inputs();
#pragma unroll 1
    for (int tile = 0; tile < ahead; ++tile) {
      stream.copy(ring[kParts + tile].weights, this->tile_at(tile), own_warp);
    }
    if (this->paired) await_inputs();

    Position copying{-kParts, own_warp};
    int filling = 0;
    const auto fill = [&] {
      if (copying.step < stream.steps()) {
        if (copying.tile < 0) {
          Input::copy(ring[filling].input, source, copying.step, copying.tile + kParts);
        } else if (copying.tile >= ahead || copying.step >= kWarps) {
          stream.copy(ring[filling].weights, this->tile_at(copying.tile), copying.step);
        }
        if (++copying.tile == tiles) copying = {-kParts, copying.step + kWarps};
      }
      cp_async_commit();
      filling = following(filling);
    };
#pragma unroll 1
    for (int i = 0; i < kDepth; ++i) fill();
    this->copy_table(shared.table);

    auto* const all_sums = reinterpret_cast<float*>(&shared + 1);
#pragma unroll 1
    for (int step = own_warp; step < stream.steps(); step += kWarps) {
      Input input;
      cp_async_wait<kDepth - kParts>();
      device::sync_warp();
#pragma unroll
      for (int part = 0, stage = filling; part < kParts; ++part, stage = following(stage)) {
        input.take(ring[stage].input, part);
      }
      device::sync_warp();
#pragma unroll 1
      for (int part = 0; part < kParts; ++part) fill();

#pragma unroll 1
      for (int tile = 0; tile < tiles; ++tile) {
        typename Tiles::Sums sums = {};
        if (step >= kWarps) this->load_sums(all_sums, tile, own_warp, sums);
        cp_async_wait<kDepth - 1>();
        const auto weights = stream.take(ring[filling].weights);
        fill();
        stream.multiply(sums, weights, input);
        this->store_sums(all_sums, tile, own_warp, sums);
      }
    }
    this->finish(shared.table, all_sums);
  }
};

// Launches one block for each SM, or several in turn if their sums would not fit shared memory.
// Returns false if a block cannot take `least_tiles`.
template <class Streamed>
bool try_launch(const Product& product, bool quantised, Context& context) {
  const int tokens = int(product.tokens), steps = typename Streamed::Stream(product.weight).steps();
  const int64_t fixed = sizeof(typename Streamed::Shared) + Streamed::input_bytes(tokens, steps);
  const int64_t room = device::traits(context).shared_bytes - 1;
  const int64_t tile_bytes = tokens * Streamed::token_sums_for(1) * sizeof(float);
  const int64_t fitting = min<int64_t>((room - fixed - 128) / tile_bytes, Streamed::kMaxTiles);
  if (fitting < 1) return false;
  const int64_t tiles = ceil_div(product.weight.rows, kTileRows), sms = sm_count(context) * knobs.per_sm;
  const int64_t blocks = min(tiles, sms * ceil_div(tiles, sms * fitting));
  const Streamed kernel(product, quantised, int(tiles), int(blocks));
  const size_t shared_bytes = fixed + Streamed::sums_bytes(tokens, kernel.most_tiles);
  device::launch(kernel, {blocks, Streamed::kThreads, max<size_t>(shared_bytes, knobs.exclusive ? room / 2 + 1024 : 0)}, context);
  return true;
}

}  // namespace llm_kernels
