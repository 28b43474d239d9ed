// What both streamed products share: which tiles a block takes, and how their sums become results.
//
// Blocks take the tiles of 16 rows in turn, and a block's warps take a tile's steps in turn, so the
// whole GPU reads one moving window of the weight. On an H100 that is 2 to 3% faster than a range for
// each. A warp leaves its sums in shared memory, and after one barrier they are added in order.
#pragma once

#include "linear/gate.h"
#include "linear/stream.h"
#include "portable/collective.h"

namespace llm_kernels {

// Division where the product of both numbers is below 2^31, in a quarter of a Divisor's bytes.
class ShortDivisor {
 public:
  explicit ShortDivisor(int value) : magic_(uint32_t(ceil_div(int64_t{1} << 31, value))) {}
  DEVICE int divide(int n) const { return __umulhi(2 * n, magic_); }

 private:
  uint32_t magic_;
};

// The members that the first copies need come first, since each 64 bytes of them are a cache miss.
template <class Format, int kTokens, bool kLongGroups, int kWarps>
struct StreamedTiles : Kernel {
  using Stream = WeightStream<Format, kTokens, kLongGroups>;
  using Sums = typename Stream::Sums;
  static constexpr int kThreads = kWarps * device::kWarp, kResidentBlocks = 1;
  static constexpr int kMaxTiles = kThreads / 8;

  // For each two rows of the block's tiles.
  struct RowTable {
    float2 scales[kThreads];
    uint32_t biases[kThreads];
  };

  // With a gate, a tile has 8 columns of the result, and its last 8 rows are `partners` further on.
  int width, tile_width, partners;
  int most_tiles, larger_blocks;  // the other blocks have one less
  ShortDivisor steps;
  Stream stream;
  bool paired;
  StreamSource source;
  ShortDivisor teams;
  int token_sums;  // the sums are [tokens, tiles, warps, 16], with padding after each token
  Gate gate;
  int row_scale_stride;
  const float* row_scales;
  const uint32_t* bias;
  Matrix out;

  static constexpr int token_sums_for(int tiles) { return tiles * kWarps * kTileRows + 4; }

  static constexpr int sums_bytes(int tokens, int tiles) {
    return round_up(tokens * token_sums_for(tiles) * sizeof(float), 128);
  }

  StreamedTiles(const Product& product, bool quantised, int tiles, int blocks)
      : width(int(width_of(product.weight, product.gate))),
        tile_width(product.gate == Gate::none ? kTileRows : kTileRows / 2),
        partners(product.gate == Gate::none ? 0 : width),
        most_tiles(int(ceil_div(tiles, blocks))),
        larger_blocks(tiles - (most_tiles - 1) * blocks),
        steps(Stream(product.weight).steps()),
        stream(product.weight),
        paired(product.paired),
        source{product.input,        int(product.weight.columns), int(product.tokens),
               product.input_scales, product.type,                quantised},
        teams(most_tiles),
        token_sums(token_sums_for(most_tiles)),
        gate(product.gate),
        row_scale_stride(int(product.weight.scale_row_stride)),
        row_scales(product.weight.format == WeightFormat::fp8
                       ? static_cast<const float*>(product.weight.scales)
                       : nullptr),
        bias(static_cast<const uint32_t*>(product.bias.data)),
        out(product.out) {
    if (!stream.has_blocks()) source.scales.group_stride = 0;
  }

  DEVICE int own_tiles() const { return most_tiles - (device::block() >= larger_blocks); }

  // `tile` counts within the block, here and below.
  DEVICE int first_column(int tile) const {
    return (device::block() + tile * device::blocks()) * tile_width;
  }

  // A last half that is past the end repeats the first.
  DEVICE typename Stream::Tile tile_at(int tile) const {
    const int first = first_column(tile);
    return stream.tile(first, partners ? first + partners : min(first + 8, width - 8));
  }

  // Of the two rows that a thread finishes.
  DEVICE int own_column(int tile) const { return first_column(tile) + (2 * lane() & tile_width - 1); }

  // A load into registers would queue behind the weights, and hold up its warp.
  DEVICE void copy_table(RowTable& table) const {
    if (!bias && !(Format::kFp8 && row_scales)) return;
    const int tile = unsigned(device::thread()) / 8, column = own_column(tile);
    if (tile >= most_tiles || column >= width) return;
    const int row = column + (lane() & 4 ? partners : 0);
    if (bias) cp_async_first<4>(&table.biases[device::thread()], bias + row / 2, 4);
    if (Format::kFp8 && row_scales) {
      float2& scales = table.scales[device::thread()];
      cp_async_first<4>(&scales.x, row_scales + row * row_scale_stride, 4);
      cp_async_first<4>(&scales.y, row_scales + (row + 1) * row_scale_stride, 4);
    }
  }

  // Calls visit(the two rows' sums in shared memory, and in registers) for each of a lane's tokens.
  template <class Visit>
  DEVICE void each_pair(float* all, int tile, int step, Sums& sums, Visit visit) const {
    float* own = all + (tile * kWarps + unsigned(step) % kWarps) * kTileRows + 2 * fragment_row();
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const int token = i / 2 * 8 + 2 * fragment_part() + i % 2;
      if (token >= source.tokens) continue;
      visit(*reinterpret_cast<float2*>(own + token * token_sums), sums[i / 2][i % 2],
            sums[i / 2][2 + i % 2]);
    }
  }

  // `step` is any that the warp took of that tile.
  DEVICE void store_sums(float* all, int tile, int step, Sums& sums) const {
    each_pair(all, tile, step, sums, [](float2& pair, float x, float y) { pair = {x, y}; });
  }

  DEVICE void load_sums(float* all, int tile, int step, Sums& sums) const {
    each_pair(all, tile, step, sums, [](float2 pair, float& x, float& y) { x = pair.x, y = pair.y; });
  }

  // A team of eight threads takes one token of one tile at a time.
  DEVICE void finish(const RowTable& table, const float* all) const {
    struct Task {
      bool exists;
      int entry, sums;
      F16* to;
    };
    const auto task_of = [&](int team) {
      const int token = teams.divide(team), tile = team - token * most_tiles;
      const int column = own_column(tile);
      return Task{token < source.tokens && column < width, tile * 8 + lane() % 8,
                  token * token_sums + tile * kWarps * kTileRows + lane() % 8 * 2,
                  row_of<F16>(out, token) + column};
    };
    int team = unsigned(device::thread()) / 8;
    Task task = task_of(team);
    const bool writes = lane() % 8 * 2 < tile_width;
    cp_async_commit();
    cp_async_wait<0>();
    device::barrier();
#pragma unroll 1
    for (; team - lane() / 8 < most_tiles * source.tokens; task = task_of(team += kThreads / 8)) {
      float x[kWarps], y[kWarps];
#pragma unroll
      for (int i = 0; i < kWarps; ++i) {
        float2 pair{};
        if (task.exists && i < stream.steps()) {
          pair = *reinterpret_cast<const float2*>(all + task.sums + i * kTileRows);
        }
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
        if (task.exists && writes) *reinterpret_cast<Pair*>(task.to) = result;
      });
    }
  }
};

}  // namespace llm_kernels
