// The tiled product on mma.sync, for sm_80 and later. A block takes one tile, and walks its columns
// through a ring of cp.async stages. Where tiles are too few for the SMs, several blocks split the
// columns, and a second launch adds their sums in order.
#include "linear/kernels.h"
#include "linear/mma_tile.h"
#include "portable/indexing.h"
#include "portable/linear/parts.h"

namespace llm_kernels {
namespace {

// Each fits the 99 KB of sm_86, sm_89 and sm_120, and the first does so twice.
struct FewTokens {
  static constexpr int kRows = 64, kTokens = 16, kWarpRows = 16, kWarpTokens = 16;
  static constexpr int k4BitColumns = 128, kStages = 4;
};

struct SomeTokens {
  static constexpr int kRows = 128, kTokens = 64, kWarpRows = 32, kWarpTokens = 32;
  static constexpr int k4BitColumns = 64, kStages = 4;
};

struct ManyTokens {
  static constexpr int kRows = 128, kTokens = 128, kWarpRows = 32, kWarpTokens = 64;
  static constexpr int k4BitColumns = 64, kStages = 3;
};

template <class Visit>
auto with_config(double tokens, Visit&& visit) {
  if (tokens <= 2 * FewTokens::kTokens) return visit(FewTokens{});
  return tokens <= SomeTokens::kTokens ? visit(SomeTokens{}) : visit(ManyTokens{});
}

// Blocks that run together take this many tiles of tokens, so that L2 holds both operands.
constexpr int kBand = 16;

// A part of fewer columns would write more sums than it reads weights.
constexpr int kMinSplitColumns = 512;

template <class Format, class Config>
struct MmaProduct : Kernel {
  using Tile = MmaTile<Format, Config>;
  static constexpr int kThreads = Tile::kThreads, kStages = Config::kStages;
  // That is 128 registers, but for fp8's largest tile, which has a second set of sums.
  static constexpr int kResidentBlocks = Format::kFp8 && Config::kTokens > 64 ? 1 : 512 / kThreads;
  static constexpr int kRows = Config::kRows, kTokens = Config::kTokens;

  union Shared {
    typename Tile::Stage stages[kStages];
    alignas(16) float sums[kTokens][kRows + 4];  // padded, so that a fragment covers all banks
  };

  static_assert(sizeof(Shared) < 99 * 1024);

  Product product;
  Parts split;
  int row_tiles, token_tiles, parts_per_tile;
  int part_steps;

  DEVICE void operator()(Shared& shared) const {
    const int part = device::block() % split.count, tile = device::block() / split.count;
    const int band = tile / (kBand * row_tiles), in_band = tile % (kBand * row_tiles);
    const int band_tiles = min(kBand, token_tiles - band * kBand);
    const int token_tile = band * kBand + in_band % band_tiles;
    const int first_column = in_band / band_tiles * tile_width();
    const int first_step = part * part_steps;
    const int steps =
        min(part_steps, int(ceil_div(product.weight.columns, Tile::kColumns)) - first_step);
    await_inputs();
    const Places places =
        places_of(product, token_tile / parts_per_tile, token_tile % parts_per_tile, kTokens);
    if (places.count <= 0) return;

    // The loop starts early, to fill the ring.
    const typename Tile::Loader loader(product, places, first_column);
    typename Tile::Warp own;
    int filled = 0;
#pragma unroll 1
    for (int step = 1 - kStages; step < steps; ++step) {
      cp_async_wait<kStages - 2>();
      device::barrier();
      const int ahead = step + kStages - 1;
      if (ahead < steps) loader.start(shared.stages[filled], first_step + ahead);
      cp_async_commit();
      filled = filled + 1 == kStages ? 0 : filled + 1;
      if (step >= 0) own.multiply(shared.stages[filled], product.weight);
    }

    device::barrier();
    own.each_sum([&](int row, int token, float sum) { shared.sums[token][row] = sum; });
    device::barrier();
    write(shared, places, first_column, part);
  }

  DEVICE int tile_width() const { return product.gate == Gate::none ? kRows : kRows / 2; }

  // A thread takes eight columns of a token at a time.
  DEVICE void write(Shared& shared, Places places, int first_column, int part) const {
    const int width = int(width_of(product.weight, product.gate)), eights = tile_width() / 8;
    const int offset = device::thread() % eights * 8, column = first_column + offset;
    if (column >= width) return;
#pragma unroll 1
    for (int token = device::thread() / eights; token < places.count; token += kThreads / eights) {
      const int place = places.first + token;
      const auto sums_of = [&](int half) {
        return Pack<float, 8>::load(&shared.sums[token][half * kRows / 2 + offset]);
      };
      if (split.sums) {
        const auto eight_at = [&](int row) {
          return reinterpret_cast<Pack<float, 8>*>(split.at(product, part, place, row));
        };
        *eight_at(column) = sums_of(0);
        if (product.gate != Gate::none) *eight_at(width + column) = sums_of(1);
      } else {
        Format::with_data(product.type, [&](auto element) {
          write_result<decltype(element), 8>(product, places.expert, place, column, sums_of);
        });
      }
    }
  }
};

template <class Format, class Config>
void launch_tiles(const Product& product, Context& context) {
  using Chosen = MmaProduct<Format, Config>;
  const Weight& weight = product.weight;
  const Groups& groups = product.groups;
  const int64_t row_tiles = ceil_div(weight.rows, Config::kRows);
  const int64_t parts_per_tile = groups.tiles ? ceil_div(groups.tile_tokens, Config::kTokens) : 1;
  const int64_t token_tiles =
      groups.tiles ? groups.max_tiles * parts_per_tile : ceil_div(product.tokens, Config::kTokens);
  const int64_t tiles = row_tiles * token_tiles;

  const int64_t fitting = device::traits(context).shared_bytes / sizeof(typename Chosen::Shared);
  const int64_t room = sm_count(context) * min<int64_t>(fitting, Chosen::kResidentBlocks) / tiles;
  const int64_t most =
      groups.tiles || context.batch_invariant ? 1 : weight.columns / kMinSplitColumns;
  const int64_t steps = ceil_div(weight.columns, Chosen::Tile::kColumns);
  const int64_t part_steps = ceil_div(steps, max<int64_t>(min(room, most), 1));
  const Parts split = make_parts(product, int(ceil_div(steps, part_steps)), context);
  device::launch(Chosen{{},
                        product,
                        split,
                        int(row_tiles),
                        int(token_tiles),
                        int(parts_per_tile),
                        int(part_steps)},
                 tiles * split.count, Chosen::kThreads, context);
  if (split.sums) launch_sum(product, split, context);
}

}  // namespace

int mma_tile_tokens(const Weight&, double mean_tokens) {
  return with_config(mean_tokens, [](auto config) { return config.kTokens; });
}

void launch_product_mma(const Product& product, Context& context) {
  const int64_t tokens = product.groups.tiles ? product.groups.tile_tokens : product.tokens;
  with_format(product.weight, product.type, [&](auto format) {
    with_config(tokens, [&](auto config) {
      launch_tiles<decltype(format), decltype(config)>(product, context);
    });
  });
}

}  // namespace llm_kernels
