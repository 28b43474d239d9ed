// Every vendor's product for few tokens. A warp multiplies a band of weight rows by one tile of 16
// tokens. Both go straight from global memory into registers, the input by way of the cache.
//
// A block's warps are teams. Each team has a band of its own, and its warps take turns over the
// columns and add up in shared memory, in order. Large teams keep a small weight spread over the
// GPU.
#include "portable/indexing.h"
#include "portable/linear/slot_tiles.h"
#include "portable/linear/tall_tiles.h"
#include "portable/linear/tile_results.h"
#include "portable/linear/unscaled_int4.h"

namespace llm_kernels {
namespace {

// The warps that an SM holds, on a device with warps of `lanes`.
constexpr int resident_warps(int lanes) { return lanes == 64 ? 8 : 16; }

// The columns of a warp's turn.
template <class Codes>
constexpr int turn_columns(int lanes) {
  return Codes::kFp8 ? kFp8Block : step_columns<Codes>(lanes);
}

template <class Codes>
struct TileProduct : Kernel {
  using Tiles = WeightTiles<Codes>;
  using Step = typename Tiles::Step;
  using T = typename Codes::Operand;
  using Loaded = LoadedTile<T>;
  static constexpr int kThreads = 512, kTurn = turn_columns<Codes>(device::kWarp);
  static constexpr bool kManyRegisters = true;
  // The products whose input is loaded at once: all of a step, where the registers allow.
  static constexpr int kBatch = device::kWarp == 16 ? 1 : Tiles::kProducts;
  using InputRows = unsigned[Loaded::kPieces];
  using Input = Pack<F16, Codes::kFp8 ? Loaded::kWidth / 2 : Loaded::kWidth>;  // a piece's bytes
  using Inputs = Input[Loaded::kPieces];
  using Sums = TileSums[2];

  struct Shared {
    Places places;                                 // spares the main loop their registers
    WarpSums sums[resident_warps(device::kWarp)];  // the launch has room for its warps
  };

  Product product;
  RowBands bands;
  Divisor row_blocks;
  int team_log;  // a team has 2^team_log warps
  SlotTiles slots;

  DEVICE void load_inputs(Inputs& inputs, const InputRows& rows, unsigned first, int n) const {
    using Element = std::conditional_t<Codes::kFp8, uint8_t, T>;
#pragma unroll
    for (int i = 0; i < Loaded::kPieces; ++i) {
      const unsigned own = Tiles::column_at(n, Loaded::place(i).depth);
      const Element* from = row_of<Element>(product.input, rows[i]) + first + own;
      inputs[i] = Input::load_or_zeros(reinterpret_cast<const F16*>(from),
                                       Tiles::has_column(product.weight, first + own));
    }
  }

  // The n-th product of a step.
  static DEVICE void multiply(Sums& sums, TileSums& totals, const Step& step, const Inputs& inputs,
                              int n) {
    Loaded input;
#pragma unroll
    for (int both = 0; both < Loaded::kPieces * Loaded::Piece::kWords; ++both) {
      const int i = both / Loaded::Piece::kWords, word = both % Loaded::Piece::kWords;
      input.pieces[i].words[word] = Codes::input_pair(inputs[i], word);
    }
    const HeldTile<T> weights[2] = {step.tile(0, n), step.tile(1, n)};
    add_products(sums, weights, input);
    if constexpr (Codes::kUnscaled) totals.add_product(Codes::ones(), input);
  }

  // For unscaled int4 it returns each token's total. On an H200, loading 4-bit weights a step ahead
  // lost more by its registers than it gained.
  DEVICE TileSums multiply_step(Sums& sums, const Tiles& tiles, const InputRows& rows,
                                unsigned first) const {
    Step step = tiles.load(first);
    TileSums totals = {};
#pragma unroll
    for (int batch = 0; batch < Tiles::kProducts; batch += kBatch) {
      Inputs inputs[kBatch];
#pragma unroll
      for (int n = 0; n < kBatch; ++n) load_inputs(inputs[n], rows, first, batch + n);
      if constexpr (kBatch > 1) device::keep_load_order();
      if (batch == 0) tiles.prepare(step);
#pragma unroll
      for (int n = 0; n < kBatch; ++n) multiply(sums, totals, step, inputs[n], batch + n);
    }
    return totals;
  }

  DEVICE void add_up(Sums& sums, Places places, int band) const {
    if (slots.experts) places.first = slots.routing.token_of(places.first);
    const Tiles tiles(product.weight, places.expert, bands, band);
    const unsigned stride = kTurn << team_log, end = product.weight.columns;
    unsigned first = (uniform_warp() & ((1 << team_log) - 1)) * kTurn;
    InputRows rows;
#pragma unroll
    for (int i = 0; i < Loaded::kPieces; ++i)
      rows[i] = input_row(product, places, Loaded::place(i).row);
    await_inputs();
#pragma unroll 1
    for (; first < end; first += stride) {
      if constexpr (Codes::kFp8) {
        const auto scales = tiles.block_scales(first);
        float of_input[TileSums::kRowCount];
#pragma unroll
        for (int i = 0; i < TileSums::kRowCount; ++i) {
          const unsigned row = input_row(product, places, TileSums::place(0).loaded_row + i);
          of_input[i] = input_scale(product, row, first);
        }
        Sums unscaled = {};
#pragma unroll 1
        for (int done = 0; done < kTurn; done += Tiles::kStep) {
          multiply_step(unscaled, tiles, rows, first + done);
        }
        scales.add(sums, unscaled, of_input);
      } else if constexpr (Codes::kUnscaled) {
        const BandScales<T> scales(product.weight, places.expert, bands, band, first);
        Sums unscaled = {};
        const TileSums totals = multiply_step(unscaled, tiles, rows, first);
        scales.add(sums, unscaled, totals);
      } else {
        multiply_step(sums, tiles, rows, first);
      }
    }
  }

  DEVICE Places find_places(int tile) const {
    if (slots.routing.slots == 0) return places_of(product, tile, 0, kTileRows);
    const int expert = slots.routing.expert_of(tile);
    return {expert, tile, expert >= 0};
  }

  DEVICE void operator()(Shared& shared) const {
    const auto in_grid = row_blocks.divide(device::block());
    const int teams = warps() >> team_log, first_band = in_grid.rest * teams;
    const int band = first_band + (warp() >> team_log);
    // Ahead of its own wait, add_up() reads only what the tiles say.
    const bool has_tiles = product.groups.tiles || slots.routing.slots > 0;
    if (has_tiles && !product.groups.settled) await_with();
    const Places found = find_places(in_grid.whole);
    if (slots.experts && first_band == 0) {
      await_with();
      if (device::thread() == 0) slots.experts[found.first] = found.expert;
    }
    if (found.count <= 0) return await_inputs();
    if (device::thread() == 0) shared.places = found;
    Sums sums = {};
    bands.first_column(band) < bands.width ? add_up(sums, found, band) : await_inputs();
    shared.sums[warp()].put(sums);
    device::barrier();
    const Places places = shared.places;
    const auto write = [&](int team, int token, int row, int column) INLINED {
      const auto sums_of = [&](int half) {
        return add_quads(team << team_log, (team + 1) << team_log,
                         [&](int w) { return shared.sums[w].quad(token, half, row); });
      };
      Codes::with_data(product.type, [&](auto element) {
        write_result<decltype(element), 4>(product, places.expert, places.first + token, column,
                                           sums_of);
      });
    };
    for_quads(bands, first_band, teams, places.count, write);
  }
};

bool suits_matrix_tiles(const Weight& weight, Gate gate, Float type, const Context& context) {
  return device::has_matrix_unit(context) && fits_tiles(weight, gate, type) &&
         weight.columns % 8 == 0;
}

// Two short tiles are faster than a tall one, unless each must decode the weights.
int matrix_tile_tokens(const Weight& weight, double mean_tokens, const Context& context) {
  const int tall = tall_tokens(device::traits(context).warp);
  const int most_short = weight.is_4_bit() ? kTileRows : tall / 2;
  return mean_tokens > most_short && !context.batch_invariant ? tall : kTileRows;
}

void launch_short_tiles(const Product& product, int64_t tiles, const SlotTiles& slots,
                        Context& context) {
  constexpr int kMinWarps = 2;
  const Weight& weight = product.weight;
  const int64_t teams = ceil_div(weight.rows, 2 * kTileRows);  // for each tile
  const int lanes = device::traits(context).warp, resident = resident_warps(lanes);
  // Teams double while all of them fit the GPU at once. The size of a team sets the order of a sum,
  // so batch invariance takes it from the weight alone.
  const int64_t room =
      sm_count(context) * resident / (teams * (context.batch_invariant ? 1 : tiles));

  const auto launch_with = [&](auto codes) {
    using Codes = decltype(codes);
    const int64_t turns = ceil_div(weight.columns, turn_columns<Codes>(lanes));
    const int team_log = ceil_log2(min<int64_t>(min(room / 2 + 1, turns), resident));
    const int warps = max(1 << team_log, kMinWarps);
    const int64_t row_blocks = ceil_div(teams, warps >> team_log);
    const TileProduct<Codes> kernel{{},       product, RowBands::of(product), Divisor(row_blocks),
                                    team_log, slots};
    constexpr size_t kFixedBytes = offsetof(typename TileProduct<Codes>::Shared, sums);
    device::launch_sized(kernel, tiles * row_blocks, warps * lanes,
                         kFixedBytes + warps * sizeof(WarpSums), context);
  };
  if (!may_stay_unscaled(weight)) return with_codes(weight, product.type, launch_with);
  with_half_type(product.type,
                 [&](auto element) { launch_with(UnscaledInt4Codes<decltype(element)>{}); });
}

void launch_matrix_tiles(const Product& product, Context& context) {
  const Groups& groups = product.groups;
  const int height = groups.tiles
                         ? groups.tile_tokens
                         : matrix_tile_tokens(product.weight, double(product.tokens), context);
  const int64_t tiles = groups.tiles ? groups.max_tiles : ceil_div(product.tokens, height);
  if (height > kTileRows) return launch_tall_tiles(product, tiles, context);
  launch_short_tiles(product, tiles, {}, context);
}

}  // namespace

void launch_slot_tiles(const Product& product, const SlotTiles& slots, Context& context) {
  launch_short_tiles(product, slots.routing.slots, slots, context);
}

TiledKernels portable_tiles() {
  return {suits_matrix_tiles, matrix_tile_tokens, launch_matrix_tiles};
}

}  // namespace llm_kernels
