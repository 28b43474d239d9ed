// Each slot reads its own expert. A block takes one tile of 16 rows, mostly with one span a warp,
// and exits: the GPU's own scheduler then keeps all SMs loading, and starts down's blocks as room
// comes free. Those load their weights while gate_up ends, and then wait for the gated rows.
#include "experts/streamed.h"

#include "experts/warp_gemv.h"
#include "linear/kernels.h"
#include "portable/experts/adapters.h"
#include "portable/linear/gate.h"
#include "portable/linear/staging.h"
#include "ptx/barrier.h"

namespace llm_kernels {
namespace {

constexpr int kMaxWarps = 24, kTileHeight = 16;

// The adapters of one product. A slot's row of `low_rank` has each pair's ranks, side by side.
struct SlotAdapters {
  AdapterPair pairs[2];
  float* low_rank;  // null if the product has no adapters
  int ranks;        // of both pairs
  float scale;
};

// low_rank = a * x. A block takes one rank of one slot.
template <class T>
struct ShrinkSlots : Kernel {
  static constexpr int kThreads = 256, kBatch = 4;
  using Shared = PerWarp<float, kThreads>;
  Routing routing;
  SlotAdapters adapters;
  Divisor ranks;
  Matrix input;
  int columns;
  bool for_down;

  DEVICE void operator()(Shared& shared) const {
    const auto [slot, rank] = ranks.divide(device::block());
    const bool second = rank >= adapters.pairs[0].rank;
    const AdapterStack& stack = adapters.pairs[second].a;
    const int token = routing.token_of(slot);
    const T* x = row_of<T>(input, for_down ? slot : token);
    for_down ? device::release_next() : await_inputs();
    const int64_t id = routing.id_of(slot).read();
    const int adapter = routing.adapter_of(token), expert = routing.expert_for(id);
    const T* a = matrix_of<T>(stack, adapter, expert) +
                 (rank - (second ? adapters.pairs[0].rank : 0)) * stack.row_stride;
    if (adapter < 0 || expert < 0) return device::await_previous();

    float sum = 0;
    const int stride = device::threads() * 8;
#pragma unroll 1
    for (int base = 0; base < columns; base += kBatch * stride) {
      Pack<T, 8> left[kBatch], right[kBatch];
      const auto load = [&](Pack<T, 8>(&to)[kBatch], const T* from) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int column = base + i * stride + device::thread() * 8;
          to[i] = Pack<T, 8>::load_or_zeros(from + column, column < columns);
        }
      };
      load(left, a);
      device::await_previous();
      load(right, x);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (base + i * stride >= columns) break;
#pragma unroll
        for (int j = 0; j < 8; ++j) sum = device::fma(left[i][j], right[i][j], sum);
      }
    }
    sum = block_sum(sum, shared);
    if (device::thread() == 0) adapters.low_rank[device::block()] = sum;
  }
};

// The start of down's weights, of which each of gate_up's tiles asks L2 for a piece when it is
// done.
struct Prefetch {
  const char* codes;
  int64_t expert_bytes;
  uint32_t tile_bytes;
};

// A quarter of the weights bridges the start of down's blocks: on an H100 it takes one fp8 token of
// Qwen3-30B-A3B from 17.4 to 16.5 us. More holds up gate_up.
Prefetch prefetch_of(const Weight& down, int64_t slots, int64_t tiles) {
  constexpr int64_t kMostBytes = 6 << 20;
  const int64_t row_bytes = down.columns * (down.is_4_bit() ? 4 : down.is_fp8() ? 8 : 16) / 8;
  const int64_t bytes = min(down.rows * row_bytes / 4, kMostBytes / slots);
  return {static_cast<const char*>(down.codes), down.expert_bytes,
          down.row_bytes == row_bytes ? uint32_t(bytes / tiles / 16 * 16) : 0};
}

// What the kernels of the two products have in common.
struct SlotProduct : Kernel {
  struct Shared {
    float sums[kMaxWarps][kTileHeight], results[kMaxWarps][kTileHeight];
    float topk_weights[kMaxWarps];
    uint32_t maxima[kMaxWarps];
    uint16_t biases[kMaxWarps][device::kWarp];
  };

  Routing routing;
  Divisor out_rows;  // slots for gate_up, and tokens for down
  int team_warps;    // that share a slot's tile
  GemvWeight weight;
  int spans, width;
  Matrix input, out, bias;
  Float type, weights_type;
  Gate gate;
  const void* topk_weights;
  int64_t weights_token_stride, weights_slot_stride;
  SlotAdapters adapters;
  Prefetch ahead;
};

// A team of warps splits the spans of a slot's tile. For gate_up a block is one team, and a tile is
// eight rows of the gate and their partners. For down a block has a team for each slot of its
// token, so that it can add them up in order.
template <class Format, bool kLongGroups, bool kDown>
struct SlotTile : SlotProduct {
  using Gemv = WarpGemv<Format, kLongGroups>;

  // The 4-bit decoders would spill with 64 registers. Only int4's down gains more from having all
  // its blocks resident.
  static constexpr int kThreads =
      (Format::kBits > 4 || (kDown && kLongGroups) ? 32 : kMaxWarps) * device::kWarp;

  // Of the result. Rows past the end repeat earlier ones.
  DEVICE int column_of(int tile, int row) const {
    if constexpr (!kDown) return tile * 8 + row % 8;
    const int column = tile * kTileHeight + row;
    return column < width ? column : column - 8;
  }

  static DEVICE bool is_up(int row) { return !kDown && row >= 8; }

  DEVICE int weight_row(int tile, int row) const {
    return column_of(tile, row) + (is_up(row) ? width : 0);
  }

  DEVICE float topk_weight(int token, int j) const {
    const int64_t at = token * weights_token_stride + j * weights_slot_stride;
    return weights_type == Float::f32   ? static_cast<const float*>(topk_weights)[at]
           : weights_type == Float::f16 ? load_float(static_cast<const F16*>(topk_weights) + at)
                                        : load_float(static_cast<const Bf16*>(topk_weights) + at);
  }

  // The amax of the team's token, if its fp8 codes have one scale.
  DEVICE float token_amax(Shared& shared, const Gemv& gemv, int team, int member,
                          int own_spans) const {
    const int size = team_warps;
    float amax = 0;
#pragma unroll 1
    for (int span = member; span < own_spans; span += size) {
      amax = device::fmax(amax, Gemv::amax(gemv.channels(span), type));
    }
    const uint32_t bits = device::warp_max(device::bits_of(amax));
    if (lane() == 0) shared.maxima[team * size + member] = bits;
    device::barrier();
    return device::float_of(
        device::warp_max(lane() < size ? shared.maxima[team * size + lane()] : 0));
  }

  DEVICE void operator()(Shared& shared) const {
    const auto in_grid = out_rows.divide(device::block());
    const int tile = in_grid.whole, out_row = in_grid.rest;
    const int own_warp = device::shuffle(warp(), 0), size = team_warps;
    const auto in_block = kDown ? routing.k.divide(own_warp) : Quotient<int>{own_warp, 0};
    const auto in_ids = kDown ? Quotient<int>{out_row, in_block.rest} : routing.k.divide(out_row);
    const int token = in_ids.whole, j = in_ids.rest, team = in_block.rest, member = in_block.whole;
    const int slot = token * int(routing.k.value()) + j;
    const IndexEntry id = entry(routing.ids, token, j);

    // Only the op's first launch must wait for its inputs. That is the adapters', if they run.
    if (!kDown && !adapters.low_rank) await_with(id.words);
    const int64_t own_id = id.read();
    Gemv gemv(weight, weight_row(tile, 2 * fragment_row()),
              row_of<F16>(input, kDown ? slot : token));
    const int expert = routing.expert_for(own_id);
    if (!kDown && expert < 0) return device::await_previous();

    gemv.choose(max(expert, 0));
    const int own_spans = expert < 0 ? 0 : spans;
    typename Gemv::Span loaded;
    if (expert >= 0) gemv.load(loaded, member);
    if (!kDown && member + size >= spans) device::release_next();

    // The team's first warp finishes its rows.
    const int row = lane() % kTileHeight;
    const bool finishes = member == 0 && expert >= 0;
    int adapter = -1;
    if (finishes) {
      if (bias.data) {
        shared.biases[team][lane()] = row_of<uint16_t>(bias, expert)[weight_row(tile, row)];
      }
      if (adapters.low_rank) adapter = routing.adapter_of(token);
      if (adapter >= 0) prefetch_l2(adapter_row<F16>(adapter, expert, tile, row));
    }
    if constexpr (kDown) {
      if (member == 0 && lane() == 0) shared.topk_weights[j] = finishes ? topk_weight(token, j) : 0;
      await_inputs();
    }

    float amax = 0, sums[2] = {};
    if constexpr (Format::kFp8) {
      if (weight.per_row) amax = token_amax(shared, gemv, team, member, own_spans);
    }
#pragma unroll 1
    for (int span = member; span < own_spans;) {
      auto channels = gemv.channels(span);
      float token_scale = 1;
      if constexpr (Format::kFp8) token_scale = gemv.quantise(channels, type, amax);
      gemv.multiply(sums, loaded, span, channels, token_scale);
      if ((span += size) >= own_spans) break;
      gemv.load(loaded, span);
      if (!kDown && span + size >= spans) device::release_next();
    }
    if (!kDown && ahead.tile_bytes && device::thread() == 0) {
      prefetch_l2_bulk(ahead.codes + expert * ahead.expert_bytes + tile * ahead.tile_bytes,
                       ahead.tile_bytes);
    }
    const float total = Gemv::total(sums);
    if (fragment_part() < 2) {
      shared.sums[team * size + member][2 * fragment_row() + fragment_part()] = total;
    }

    float delta = 0;
    if (adapters.low_rank) {
      if (!kDown && member == 0) device::await_previous();
      Format::with_data(type, [&](auto element) {
        if (adapter >= 0) delta = expand<decltype(element)>(adapter, expert, slot, tile, row);
      });
    }
    F16* to = row_of<F16>(out, out_row) + column_of(tile, row);
    const bool writes = column_of(tile, row) == tile * (kDown ? kTileHeight : 8) + lane();
    device::barrier();
    if (member > 0) return;

    // The halves of the warp take every other warp's sums.
    const uint16_t bias_bits = bias.data && finishes ? shared.biases[team][lane()] : 0;
    float sum = 0;
    const float* from = &shared.sums[team * size][0] + lane();
#pragma unroll 1
    for (int left = size - lane() / kTileHeight; left > 0; left -= 8, from += 8 * kTileHeight) {
      float some[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) some[i] = 2 * i < left ? from[2 * i * kTileHeight] : 0;
      sum += tree_sum<4>(some);
    }
    sum += shuffle_xor(sum, kTileHeight);

    Format::with_data(type, [&](auto element) {
      using T = decltype(element);
      auto result = Pack<T, 1>::round({sum + Pack<T, 1>{{bias_bits}}[0]});
      if (adapters.low_rank) result = Pack<T, 1>::round({result[0] + delta});
      if constexpr (kDown) {
        if (lane() < kTileHeight) shared.results[j][row] = result[0];
        named_barrier_sync(1, int(routing.k.value()) * device::kWarp);
        if (j > 0) return;
        result = Pack<T, 1>::round({weighted_sum(shared, row)});
      } else {
        result = gated(gate, result, {{uint16_t(device::shuffle_xor(result.words[0], 8))}});
      }
      if (writes) result.store(reinterpret_cast<T*>(to));
    });
  }

  DEVICE float weighted_sum(const Shared& shared, int row) const {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < kMaxWarps; ++j) {
      if (j % 8 == 0 && j >= int(routing.k.value())) break;
      const float result = shared.results[j][row], topk_weight = shared.topk_weights[j];
      if (j < int(routing.k.value())) sum = device::fma(result, topk_weight, sum);
    }
    return sum;
  }

  template <class T>
  DEVICE const T* adapter_row(int adapter, int expert, int tile, int row) const {
    const AdapterStack& b = adapters.pairs[is_up(row)].b;
    return matrix_of<T>(b, adapter, expert) + column_of(tile, row) * b.row_stride;
  }

  // A row's delta. The halves of the warp take every other eight ranks.
  template <class T>
  DEVICE float expand(int adapter, int expert, int slot, int tile, int row) const {
    const T* b = adapter_row<T>(adapter, expert, tile, row);
    const float* low_rank =
        adapters.low_rank + slot * adapters.ranks + (is_up(row) ? adapters.pairs[0].rank : 0);
    float sum = 0;
#pragma unroll 1
    for (int rank = lane() / kTileHeight * 8; rank < adapters.pairs[is_up(row)].rank; rank += 16) {
      const auto left = Pack<T, 8>::load(b + rank);
      const auto right = Pack<float, 8>::load(low_rank + rank);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum = device::fma(left[i], right[i], sum);
    }
    return (sum + shuffle_xor(sum, kTileHeight)) * adapters.scale;
  }
};

template <bool kDown>
void launch_product(const ExpertsArgs& args, const Routing& routing, Matrix input, Matrix out,
                    Context& context) {
  const Weight& weight = kDown ? args.down : args.gate_up;
  const ExpertsLora& lora = args.lora;
  SlotAdapters adapters{{kDown ? lora.down : lora.gate, kDown ? AdapterPair{} : lora.up}};
  if (targets(lora, adapters.pairs[0])) {
    adapters.ranks = adapters.pairs[0].rank + adapters.pairs[1].rank, adapters.scale = lora.scale;
    const int64_t blocks = int64_t{routing.slots} * adapters.ranks;
    adapters.low_rank = static_cast<float*>(context.scratch(blocks * sizeof(float)));
    with_half_type(args.type, [&](auto element) {
      using Shrink = ShrinkSlots<decltype(element)>;
      device::launch(
          Shrink{{}, routing, adapters, Divisor(adapters.ranks), input, int(weight.columns), kDown},
          blocks, threads_for(ceil_div(weight.columns, 8 * Shrink::kBatch), Shrink::kThreads),
          context);
    });
  }

  const GemvWeight lean(weight, args.type);
  const int teams = kDown ? int(args.k) : 1, out_rows = routing.slots / teams;
  const int64_t tiles = ceil_div(weight.rows, kTileHeight);
  const SlotProduct product{{},
                            routing,
                            Divisor(out_rows),
                            0,
                            lean,
                            lean.spans(),
                            int(kDown ? weight.rows : weight.rows / 2),
                            input,
                            out,
                            kDown ? args.down_bias : args.gate_up_bias,
                            args.type,
                            args.weights_type,
                            args.gate,
                            args.topk_weights,
                            args.weights_token_stride,
                            args.weights_slot_stride,
                            adapters,
                            prefetch_of(args.down, routing.slots, tiles)};
  const auto run = [&](auto kernel) {
    // Blocks are as large as lets all be resident, but gate_up leaves down room to start. Among
    // many waves, a warp that takes more than kMostRounds spans only lengthens the last.
    constexpr int kLeastWarps = 4, kMostRounds = 2;
    const int64_t resident =
        kernel.kThreads / device::kWarp * sm_count(context) / (tiles * out_rows);
    const int64_t least =
        max<int64_t>(kLeastWarps, kDown ? 0 : ceil_div(lean.spans(), kMostRounds));
    const int64_t warps = min<int64_t>(max(resident, least), kDown               ? kMaxWarps
                                                             : weight.is_4_bit() ? 8
                                                                                 : 16);
    kernel.team_warps =
        int(ceil_div(lean.spans(), ceil_div(lean.spans(), max<int64_t>(warps / teams, 1))));
    device::launch(kernel, tiles * out_rows, teams * kernel.team_warps * device::kWarp, context);
  };
  with_format(weight, args.type, [&](auto format) {
    using Format = decltype(format);
    if (Format::kInt4 && lean.has_long_groups())
      return run(SlotTile<Format, Format::kInt4, kDown>{product});
    run(SlotTile<Format, false, kDown>{product});
  });
}

bool suits(const Weight& weight, Gate gate, Float type) {
  const int64_t groups = weight.is_4_bit() ? ((weight.columns - 1) >> weight.group_shift) + 1
                                           : ceil_div(weight.columns, kFp8Block);
  const int64_t farthest =
      max(max(weight.scale_group_stride, weight.zero_group_stride) * groups,
          max(weight.scale_row_stride * weight.rows, max(weight.row_bytes, weight.columns)));
  return suits_tiles(weight, gate, type) && !weight.order && farthest < 1 << 28 &&
         weight.columns % (weight.is_fp8() ? 16 : 8) == 0;
}

bool suits(const ExpertsLora& lora, const AdapterPair& pair) {
  return !targets(lora, pair) ||
         (rows_start_on(16, pair.a) && rows_start_on(16, pair.b, pair.rank));
}

}  // namespace

bool try_streamed(const ExpertsArgs& args, const Routing& routing, Context& context) {
  const ExpertsLora& lora = args.lora;
  if (context.batch_invariant || !are_few(args, routing) || args.k > kMaxWarps ||
      !suits(args.gate_up, args.gate, args.type) || !suits(args.down, Gate::none, args.type) ||
      !wide_rows(args.type, args.input) || !suits(lora, lora.gate) || !suits(lora, lora.up) ||
      !suits(lora, lora.down)) {
    return false;
  }
  const Matrix gated = scratch_rows(routing.slots, args.down.columns, size_of(args.type), context);
  launch_product<false>(args, routing, args.input, gated, context);
  launch_product<true>(args, routing, gated, args.out, context);
  return true;
}

}  // namespace llm_kernels
