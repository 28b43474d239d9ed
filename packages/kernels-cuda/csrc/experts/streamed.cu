#include "experts/streamed.h"

#include "experts/lora.h"
#include "linear/gate.h"
#include "linear/staging.h"
#include "linear/stream.h"

#ifndef TRACE
#define TRACE(i, x)
#endif

namespace llm_kernels {
namespace {

constexpr int kWarps = 16;

// One of the two products, and how it is divided.
struct Pass : Kernel {
  Routing routing;
  Weight weight;
  Matrix input, out, bias, addend;
  const void* topk_weights;
  int64_t weights_token_stride, weights_slot_stride;
  Float type, weights_type;
  Gate gate;  // none for down
  int width, tiles, block_tiles;
  int teams;
  Divisor row_blocks, team_warps, steps, share;
  int depth;  // stages that a warp has
  int sums_offset, input_offset, team_bytes;
  int ahead, release, bulk, cross, next_part;
  const char* next_codes;
  int64_t next_bytes;

  DEVICE bool is_down() const { return gate == Gate::none; }
};

// A team of warps streams one slot's expert. For gate_up a block is one team, and a tile is eight
// rows of the gate with their partners. For down a block has a team for each slot of its token, all
// on the same tiles, so that it can add them up in order. The steps of a team's tiles, in a row,
// are cut into equal shares for its warps.
//
// A block takes half an SM. Down's blocks start as gate_up's near their end, and keep the memory
// busy with their weights until the gated rows are there.
template <class Format, bool kLongGroups>
struct StreamedExperts : Pass {
  using Stream = WeightStream<Format, 8, kLongGroups>;
  using Input = typename Stream::Input;
  static constexpr int kThreads = kWarps * device::kWarp, kResidentBlocks = 2;

  // What a thread needs to finish one row of its team's tiles.
  struct Ending {
    float scale, bias;
    int16_t first_part, parts;
    int32_t column;
  };

  // Behind this, each team has its warps' stages, their sums and its input. The part that holds a
  // warp's sums for a tile is the sum of their numbers.
  struct alignas(128) Shared {
    float results[kThreads], topk_weights[kWarps];
  };

  struct Position {
    int tile, step;
  };

  DEVICE void advance(Position& at) const {
    if (++at.step == int(steps.value())) at = {at.tile + 1, 0};
  }

  DEVICE int column_of(int tile, int row) const {
    return is_down() ? tile * kTileRows + row : tile * (kTileRows / 2) + row % 8;
  }

  DEVICE int half_of(int row) const { return !is_down() && row >= 8 ? width : 0; }

  // A last half that is past the end repeats the first.
  DEVICE typename Stream::Tile tile_at(const Stream& stream, int tile) const {
    const int first = column_of(tile, 0);
    return stream.tile(first, is_down() ? min(first + 8, width - 8) : first + width);
  }

  // Waits for all but the last `groups` of a thread's copies.
  static DEVICE void await_copies(int groups) {
    groups == 1 ? cp_async_wait<1>() : groups == 2 ? cp_async_wait<2>() : cp_async_wait<3>();
  }

  DEVICE Ending ending_of(int expert, int first_tile, int own_tiles, int member) const {
    const int tile = unsigned(member) / kTileRows, row = unsigned(member) % kTileRows;
    const int column = column_of(first_tile + tile, row);
    if (tile >= own_tiles || column >= width) return {0, 0, 0, 0, -1};
    if (expert < 0) return {0, 0, 0, 0, column};
    const int first_warp = share.divide(tile * int(steps.value())).whole;
    const int last_warp = share.divide((tile + 1) * int(steps.value()) - 1).whole;
    Ending ending{Stream::kFactor, 0, int16_t(first_warp + tile),
                  int16_t(last_warp - first_warp + 1), column};
    const int weight_row = half_of(row) + column;
    if (Format::kFp8 && weight.format == WeightFormat::fp8) {
      ending.scale = static_cast<const float*>(weight.scales)[expert * weight.scale_expert_stride +
                                                              weight_row * weight.scale_row_stride];
    }
    Format::with_data(type, [&](auto element) {
      if (bias.data) ending.bias = load_float(row_of<decltype(element)>(bias, expert) + weight_row);
    });
    return ending;
  }

  DEVICE float topk_weight(int token, int j) const {
    const int64_t at = token * weights_token_stride + j * weights_slot_stride;
    return weights_type == Float::f32   ? static_cast<const float*>(topk_weights)[at]
           : weights_type == Float::f16 ? load_float(static_cast<const F16*>(topk_weights) + at)
                                        : load_float(static_cast<const Bf16*>(topk_weights) + at);
  }

  DEVICE void operator()(Shared& shared) const {
    TRACE(0, 0);
    const auto in_grid = row_blocks.divide(device::block());
    const int out_row = in_grid.whole, row_block = in_grid.rest;
    const auto in_block = team_warps.divide(int(device::shuffle(warp(), 0)));
    const int team = in_block.whole, team_warp = in_block.rest;
    const int slot = out_row * teams + team, member = team_warp * device::kWarp + lane();
    const int first_tile = row_block * block_tiles,
              own_tiles = min(block_tiles, tiles - first_tile);
    const int first = team_warp * int(share.value());
    const auto start = steps.divide(first);
    Position loading{first_tile + start.whole, start.rest};
    int count = min(int(share.value()), own_tiles * int(steps.value()) - first);

    char* const memory = reinterpret_cast<char*>(&shared + 1) + team * team_bytes;
    const Input staged(memory + input_offset, 1, int(steps.value()),
                       weight.format == WeightFormat::fp8_blocks,
                       {member, int(team_warps.value()) * device::kWarp});
    const int input_row = is_down() ? slot : routing.token_of(slot);
    typename Input::Source source{input, {}, int(weight.columns), type, false};
    const auto start_input = [&] {
      staged.start(source, [&](int) { return input_row; });
      cp_async_commit();
    };

    // Only the op's first launch must wait for its inputs. That is the adapters', if they run.
    const IndexEntry id_entry = routing.id_of(slot);
    if (!is_down() && !addend.data) await_with(id_entry.words);
    const int64_t id = id_entry.read();
    if (!is_down()) start_input();
    const int expert = routing.expert_for(id);
    if (expert < 0) count = 0;

    const Stream stream(weight, max(expert, 0));
    TRACE(1, expert);
    const auto bulk_prefetch = [&](const char* from, int bytes) {
#if __CUDA_ARCH__ >= 900 && !defined(LLM_KERNELS_EMU)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
    };
    if (bulk && member < 2 - is_down() && expert >= 0) {
      bulk_prefetch(static_cast<const char*>(weight.codes) + expert * weight.expert_bytes +
                        (member * width + column_of(first_tile, 0)) * weight.row_bytes,
                    min(bulk, own_tiles * (is_down() ? 16 : 8) * int(weight.row_bytes)));
    }
    const int block_number = row_block;
    const auto near_end = [&] {
      device::release_next();
      if (cross && member == 0 && expert >= 0)
        bulk_prefetch(next_codes + expert * next_bytes + block_number * next_part,
                      min(cross, next_part));
    };
    auto* const ring = reinterpret_cast<typename Stream::Stage*>(memory) + team_warp * depth;
    auto tile = tile_at(stream, loading.tile);
    const auto fill = [&](int stage, bool wanted) {
      if (wanted) {
        stream.copy(ring[stage], tile, loading.step);
        advance(loading);
        if (loading.step == 0) tile = tile_at(stream, loading.tile);
      }
      cp_async_commit();
    };
#pragma unroll 1
    for (int i = 0; i < depth; ++i) fill(i, i < count);
    Position fetching = loading;
    int unfetched = count - depth;
    const auto prefetch = [&] {
      stream.prefetch(tile_at(stream, fetching.tile), fetching.step);
      advance(fetching), --unfetched;
    };
#pragma unroll 1
    for (int i = min(ahead, unfetched); i > 0; --i) prefetch();
    if (!is_down() && count <= release) near_end();

    const Ending ending = ending_of(expert, first_tile, own_tiles, member);
    if (is_down()) {
      if (member == 0) shared.topk_weights[team] = expert < 0 ? 0 : topk_weight(out_row, team);
      if (expert < 0) source.columns = 0;
      TRACE(2, 0);
      await_inputs();
      TRACE(3, 0);
      start_input();
      cp_async_wait<0>();
    }
    await_copies(depth);
    staged.finish(source);
    TRACE(4, 0);

    auto* const parts = reinterpret_cast<float*>(memory + sums_offset);
    float* part = parts + (team_warp + start.whole) * kTileRows;
    typename Stream::Sums sums = {};
#pragma unroll 1
    for (int left = count, stage = 0, step = start.rest; left > 0;) {
      if (ahead && unfetched > 0) prefetch();
      await_copies(depth - 1);
      const auto taken = stream.take(ring[stage]);
      fill(stage, left > depth);
      stage = stage + 1 == depth ? 0 : stage + 1;
      stream.multiply(sums, taken, staged, step);
      if (--left == 0 || ++step == stream.steps()) {
        if (fragment_part() == 0) {
          reinterpret_cast<float2*>(part)[fragment_row()] = {sums[0][0], sums[0][2]};
        }
        sums[0][0] = sums[0][2] = 0;
        part += kTileRows, step = 0;
      }
      if (left == release) near_end();
    }
    Format::with_data(type, [&](auto element) {
      finish<decltype(element)>(shared, ending, parts, out_row, slot, team);
    });
    TRACE(6, 0);
  }

  template <class T>
  DEVICE void finish(Shared& shared, const Ending& ending, const float* parts, int out_row,
                     int slot, int team) const {
    const int row = lane() % kTileRows;
    float delta = 0;
    if (addend.data) {
      device::await_previous();
      if (ending.parts) delta = load_float(row_of<T>(addend, slot) + half_of(row) + ending.column);
    }
    T* to = row_of<T>(out, out_row) + ending.column;
    const float* from = parts + ending.first_part * kTileRows + row;
    device::barrier();

    TRACE(5, 0);
    float sum = 0;
#pragma unroll 1
    for (int left = ending.parts; left > 0; left -= 8, from += 8 * kTileRows) {
      float some[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) some[i] = i < left ? from[i * kTileRows] : 0;
      sum += tree_sum<8>(some);
    }
    sum = __fmul_rn(sum, ending.scale);
    auto result = Pack<T, 1>::round({sum + ending.bias});
    if (addend.data) result = Pack<T, 1>::round({result[0] + delta});

    if (!is_down()) {
      result = gated(gate, result, {{uint16_t(device::shuffle_xor(result.words[0], 8))}});
      if (ending.parts && row < 8) result.store(to);
      return;
    }
    shared.results[device::thread()] = result[0];
    device::barrier();
    if (team > 0 || ending.column < 0) return;
    const int team_threads = int(team_warps.value()) * device::kWarp;
    float total = 0;
#pragma unroll 4
    for (int j = 0; j < teams; ++j) {
      total = device::fma(shared.results[j * team_threads + device::thread()],
                          shared.topk_weights[j], total);
    }
    store_float(to, total);
  }
};

template <class Visit>
void with_kernel(const Pass& pass, Visit visit) {
  with_format(pass.weight, pass.type, [&](auto format) {
    using Format = decltype(format);
    Format::kInt4&& has_long_groups(pass.weight, pass.type)
        ? visit(StreamedExperts<Format, Format::kInt4>{pass})
        : visit(StreamedExperts<Format, false>{pass});
  });
}

// A pass whose matrices are yet to be named.
struct Launch {
  Pass pass;
  device::Shape shape;
};

Launch divide(const ExpertsArgs& args, const Routing& routing, bool down, const Context& context) {
  const Weight& weight = down ? args.down : args.gate_up;
  Pass pass{{}, routing, weight};
  pass.bias = down ? args.down_bias : args.gate_up_bias;
  pass.topk_weights = args.topk_weights;
  pass.weights_token_stride = args.weights_token_stride;
  pass.weights_slot_stride = args.weights_slot_stride;
  pass.type = args.type, pass.weights_type = args.weights_type;
  pass.gate = down ? Gate::none : args.gate;
  pass.width = int(width_of(weight, pass.gate));
  pass.tiles = int(ceil_div(weight.rows, kTileRows));
  pass.teams = down ? int(args.k) : 1;
  pass.bulk = expert_knobs.bulk[down] * 1024, pass.cross = expert_knobs.cross * 1024;
  pass.ahead = expert_knobs.ahead[down], pass.release = down ? -1 : expert_knobs.release;

  // A thread finishes one row, which bounds a block's tiles.
  const int team_warps = kWarps / pass.teams, rows = routing.slots / pass.teams;
  const int wanted_blocks = max(sm_count(context) * expert_knobs.per_sm[down] / rows, 1);
  pass.block_tiles = int(
      min<int64_t>(ceil_div(pass.tiles, wanted_blocks), team_warps * device::kWarp / kTileRows));
  pass.row_blocks = Divisor(ceil_div(pass.tiles, pass.block_tiles));
  pass.next_codes = (const char*)args.down.codes, pass.next_bytes = args.down.expert_bytes,
  pass.next_part = args.down.expert_bytes / pass.row_blocks.value() / 16 * 16;
  pass.team_warps = Divisor(team_warps);
  pass.depth = expert_knobs.depth[down];

  size_t shared_bytes;
  with_kernel(pass, [&](auto kernel) {
    using Streamed = decltype(kernel);
    const int steps = typename Streamed::Stream(weight, 0).steps();
    pass.steps = Divisor(steps);
    pass.share = Divisor(ceil_div(int64_t{pass.block_tiles} * steps, team_warps));
    pass.sums_offset = team_warps * pass.depth * sizeof(typename Streamed::Stream::Stage);
    pass.input_offset =
        pass.sums_offset + (team_warps + pass.block_tiles) * kTileRows * sizeof(float);
    pass.team_bytes = int(round_up(pass.input_offset + Streamed::Input::bytes_for(1, steps), 128));
    shared_bytes = sizeof(typename Streamed::Shared) + size_t(pass.teams) * pass.team_bytes;
  });
  return {pass,
          {rows * pass.row_blocks.value(), pass.teams * team_warps * device::kWarp, shared_bytes}};
}

void launch(const Launch& chosen, Context& context) {
  with_kernel(chosen.pass, [&](auto kernel) { device::launch(kernel, chosen.shape, context); });
}

}  // namespace

bool try_streamed(const ExpertsArgs& args, const Routing& routing, Context& context) {
  constexpr int64_t kMaxColumns = 1 << 17;  // more would not fit shared memory
  const auto streams = [&](const Weight& weight, Gate gate) {
    return suits_stream(weight, gate, args.type) && !weight.order && weight.columns <= kMaxColumns;
  };
  if (context.batch_invariant || routing.slots > expert_knobs.most_slots || args.k > kWarps ||
      !streams(args.gate_up, args.gate) || !streams(args.down, Gate::none) ||
      !wide_rows(args.type, args.input)) {
    return false;
  }
  Launch gate_up = divide(args, routing, false, context),
         down = divide(args, routing, true, context);
  if (max(gate_up.shape.shared_bytes, down.shape.shared_bytes) >=
      device::traits(context).shared_bytes) {
    return false;
  }

  const auto slot_rows = [&](int64_t columns) {
    return scratch_rows(routing.slots, columns, size_of(args.type), context);
  };
  gate_up.pass.input = args.input;
  gate_up.pass.out = down.pass.input = slot_rows(args.down.columns);
  down.pass.out = args.out;
  if (targets(args.lora, args.lora.gate)) {
    gate_up.pass.addend = slot_rows(args.gate_up.rows);
    launch(Deltas::of_gate_up(args, gate_up.pass.addend), routing, nullptr, context);
  }
  if (expert_knobs.only & 1) launch(gate_up, context);
  if (targets(args.lora, args.lora.down)) {
    down.pass.addend = slot_rows(args.down.rows);
    launch(Deltas::of_down(args, down.pass.input, down.pass.addend, false), routing, nullptr,
           context);
  }
  if (expert_knobs.only & 2) launch(down, context);
  return true;
}

}  // namespace llm_kernels
