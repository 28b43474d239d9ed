// What both streamed products share: which tiles a block takes, and how their sums become results.
//
// Blocks take the tiles of 16 rows in turn, and a block's warps take a tile's steps in turn, so the
// whole GPU reads one moving window of the weight. On an H100 that is 2 to 3% faster than a range
// for each. A warp leaves its sums in shared memory, and after one barrier they are added in order.
#pragma once

#include "linear/stream.h"
#include "portable/collective.h"
#include "portable/early_launch.h"
#include "portable/linear/gate.h"

namespace llm_kernels {

// Division where the product of both numbers is below 2^31, in a quarter of a Divisor's bytes.
class ShortDivisor {
 public:
  explicit ShortDivisor(int value) : magic_(uint32_t(ceil_div(int64_t{1} << 31, value))) {}
  DEVICE int divide(int n) const { return __umulhi(2 * n, magic_); }

 private:
  uint32_t magic_;
};

// On an H200, 12 or 16 warps take up to 0.6 us longer for a small int4 weight, and gain at most 7%
// on a large one. A decoder layer takes about as long with each.
constexpr int kStreamWarps = 8;

// Stages in a warp's ring. On an H100 two are 3% slower than three. Four gain only while a block
// quantises its input, and then 0.3 to 0.7 us.
constexpr int kShallow = 3, kDeep = 4;

// How a launch is divided. A block's shared memory has a table of its rows, each warp's ring, the
// sums and the input.
struct StreamPlan {
  int tiles, blocks;
  int depth;       // kShallow or kDeep
  int prefetched;  // steps of a warp, ahead of the wait for the previous kernel

  constexpr int most_tiles() const { return int(ceil_div(tiles, blocks)); }
};

// A step of one of the block's tiles.
struct StreamPosition {
  int tile, step;
};

// The members that the first copies need come first, since each 64 bytes of them are a cache miss.
template <class Format, int kTokens, bool kLongGroups>
struct StreamedTiles : Kernel {
  using Stream = WeightStream<Format, kTokens, kLongGroups>;
  using Sums = typename Stream::Sums;
  using Stage = typename Stream::Stage;
  static constexpr int kWarps = kStreamWarps, kThreads = kWarps * device::kWarp;
  static constexpr int kResidentBlocks = 1, kMaxTiles = kThreads / 8;
  static constexpr bool kTakesSpareTiles = false;  // if so, blocks should have equal shares

  // For each two rows of the block's tiles.
  struct alignas(128) Shared {
    float2 scales[kThreads];
    uint32_t biases[kThreads];
  };

  // With a gate, a tile has 8 columns of the result, and its second eight rows are their partners.
  int tile_width, last_column;
  int most_tiles, larger_blocks;  // the other blocks have one less
  int depth, prefetched;
  bool paired;
  Stream stream;
  ShortDivisor steps;
  int sums_offset, input_offset;
  StreamSource source;
  ShortDivisor teams;
  int token_sums;  // the sums are [tokens, tiles, warps, 16], with padding after each token
  Gate gate;
  int row_scale_stride;
  const float* row_scales;
  const uint32_t* bias;
  Matrix out;

  StreamedTiles(const Product& product, bool quantised, const StreamPlan& plan)
      : tile_width(product.gate == Gate::none ? kTileRows : kTileRows / 2),
        last_column(int(width_of(product.weight, product.gate)) - tile_width),
        most_tiles(plan.most_tiles()),
        larger_blocks(plan.tiles - (most_tiles - 1) * plan.blocks),
        depth(plan.depth),
        prefetched(plan.prefetched),
        paired(product.paired),
        stream(product.weight, product.gate == Gate::none ? 8 : int(product.weight.rows / 2)),
        steps(stream.steps()),
        sums_offset(sizeof(Shared) + kWarps * depth * sizeof(Stage)),
        source{product.input,       int(product.weight.columns),
               int(product.tokens), product.input_scales,
               product.type,        quantised},
        teams(most_tiles),
        token_sums(most_tiles * kWarps * kTileRows + 4),
        gate(product.gate),
        row_scale_stride(int(product.weight.scale_row_stride)),
        row_scales(product.weight.format == WeightFormat::fp8
                       ? static_cast<const float*>(product.weight.scales)
                       : nullptr),
        bias(static_cast<const uint32_t*>(product.bias.data)),
        out(product.out) {
    input_offset = sums_offset + int(round_up(source.tokens * token_sums * sizeof(float), 128));
    if (!stream.has_blocks()) source.scales.group_stride = 0;
  }

  template <class T>
  static DEVICE T* at(Shared& shared, int offset) {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(&shared) + offset);
  }

  // With a group of copies for each stage.
  DEVICE void await_oldest_stage() const {
    cp_async_wait<kDeep - 1>();
    if (depth == kShallow) cp_async_wait<kShallow - 1>();
  }

  DEVICE int own_tiles() const { return most_tiles - (device::block() >= larger_blocks); }

  // `tile` counts within the block, here and below. A tile that would pass the end overlaps the one
  // before it, and gives those columns the same bits.
  DEVICE int first_column(int tile) const {
    return min((device::block() + tile * device::blocks()) * tile_width, last_column);
  }

  DEVICE typename Stream::Copies copies_at(StreamPosition at) const {
    return stream.copies(first_column(at.tile), at.step);
  }

  // A warp's ring and the next step to copy into it. Order has following(position), and
  // exists(position), which is false from the end on.
  template <class Order>
  class Feed {
   public:
    // Waits for the previous kernel, and starts the first step as early as it may.
    DEVICE Feed(const StreamedTiles& tiles, Shared& shared, int own_warp, Order order,
                StreamPosition first)
        : tiles_(tiles),
          order_(order),
          ring_(at<Stage>(shared, sizeof(Shared)) + own_warp * tiles.depth),
          next_(first) {
#pragma unroll 1
      for (int i = 0; i < tiles.prefetched && order.exists(first);
           ++i, first = order.following(first)) {
        tiles.stream.prefetch(tiles.copies_at(first));
      }
      if (!tiles.paired) await_inputs();
      fill(0);
      if (tiles.paired) await_inputs();
    }

    // Leaves the commit to the caller.
    DEVICE void fill(int stage) {
      if (!order_.exists(next_)) return;
      tiles_.stream.start(ring_[stage], tiles_.copies_at(next_));
      next_ = order_.following(next_);
    }

    // The oldest step, whose stage is filled again.
    DEVICE typename Stream::Step take() {
      tiles_.await_oldest_stage();
      const auto step = tiles_.stream.take(ring_[oldest_]);
      fill(oldest_);
      cp_async_commit();
      oldest_ = oldest_ + 1 == tiles_.depth ? 0 : oldest_ + 1;
      return step;
    }

   private:
    const StreamedTiles& tiles_;
    const Order order_;
    Stage* const ring_;
    StreamPosition next_;
    int oldest_ = 0;
  };

  // A load into registers would queue behind the weights, and hold up its warp.
  DEVICE void copy_table(Shared& table) const {
    if (!bias && !(Format::kFp8 && row_scales)) return;
    const int tile = unsigned(device::thread()) / 8;
    if (tile >= most_tiles) return;
    const int row = first_column(tile) + lane() % 4 * 2 + (lane() & 4 ? stream.apart() : 0);
    if (bias) cp_async_first<4>(&table.biases[device::thread()], bias + row / 2, 4);
    if (Format::kFp8 && row_scales) {
      float2& scales = table.scales[device::thread()];
      cp_async_first<4>(&scales.x, row_scales + row * row_scale_stride, 4);
      cp_async_first<4>(&scales.y, row_scales + (row + 1) * row_scale_stride, 4);
    }
  }

  // Calls visit(the two rows' sums in shared memory, and in registers) for each of a lane's tokens.
  template <class Visit>
  DEVICE void each_pair(float* all, int tile, int step, Sums& sums, bool wanted,
                        Visit visit) const {
    float* own = all + (tile * kWarps + unsigned(step) % kWarps) * kTileRows + 2 * fragment_row();
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const int token = i / 2 * 8 + 2 * fragment_part() + i % 2;
      if (token >= (wanted ? source.tokens : 0)) continue;
      visit(*reinterpret_cast<float2*>(own + token * token_sums), sums[i / 2][i % 2],
            sums[i / 2][2 + i % 2]);
    }
  }

  // `step` is any that the warp took of that tile.
  DEVICE void store_sums(float* all, int tile, int step, Sums& sums) const {
    each_pair(all, tile, step, sums, true, [](float2& pair, float x, float y) { pair = {x, y}; });
  }

  DEVICE void load_sums(float* all, int tile, int step, Sums& sums, bool wanted) const {
    each_pair(all, tile, step, sums, wanted,
              [](float2 pair, float& x, float& y) { x = pair.x, y = pair.y; });
  }

  // A team of eight threads finishes one token of one tile at a time, and each thread two rows.
  struct Task {
    bool writes;
    int entry;  // in the table
    float* sums;
    F16* to;
  };

  DEVICE Task task_of(Shared& shared, int team) const {
    const int own = min(team, most_tiles * source.tokens - 1), pair = lane() % 8;
    const int token = teams.divide(own), tile = own - token * most_tiles;
    return {
        own == team && tile < own_tiles() && 2 * pair < tile_width, tile * 8 + pair,
        at<float>(shared, sums_offset) + token * token_sums + tile * kWarps * kTileRows + 2 * pair,
        row_of<F16>(out, token) + first_column(tile) + 2 * pair};
  }

  DEVICE void finish(Shared& shared) const {
    const int count = most_tiles * source.tokens;
    int team = unsigned(device::thread()) / 8;
    if (stream.steps() < kWarps) clear_idle_sums(shared, count);
    Task task = task_of(shared, team);
    cp_async_commit();
    cp_async_wait<0>();
    device::barrier();
    if (team - lane() / 8 >= count) return;
#pragma unroll 1
    for (;; task = task_of(shared, team)) {
      write(shared, task);
      if ((team += kThreads / 8) - lane() / 8 >= count) return;
    }
  }

  // A short row has no step for some warps.
  DEVICE void clear_idle_sums(Shared& shared, int count) const {
#pragma unroll 1
    for (int team = unsigned(device::thread()) / 8; team < count; team += kThreads / 8) {
      auto* sums = reinterpret_cast<float2*>(task_of(shared, team).sums);
#pragma unroll
      for (int i = 1; i < kWarps; ++i) {
        if (i >= stream.steps()) sums[i * kTileRows / 2] = {0, 0};
      }
    }
  }

  DEVICE void write(const Shared& table, const Task& task) const {
    float x[kWarps], y[kWarps];
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      const float2 pair = *reinterpret_cast<const float2*>(task.sums + i * kTileRows);
      x[i] = pair.x, y[i] = pair.y;
    }
    const float2 scales = Format::kFp8 && row_scales ? table.scales[task.entry]
                                                     : float2{Stream::kFactor, Stream::kFactor};
    const uint32_t biases = bias ? table.biases[task.entry] : 0;
    const float sums[] = {__fmul_rn(tree_sum<kWarps>(x), scales.x),
                          __fmul_rn(tree_sum<kWarps>(y), scales.y)};
    Format::with_data(source.type, [&](auto element) {
      using Pair = Pack<decltype(element), 2>;
      Pair result = Pair::of([&](int i) { return sums[i] + Pair{{biases}}[i]; });
      if (gate != Gate::none) {
        result = gated(gate, result, {{device::shuffle_xor(result.words[0], 4)}});
      }
      if (task.writes) *reinterpret_cast<Pair*>(task.to) = result;
    });
  }
};

}  // namespace llm_kernels
