// The tiled product of every vendor. A warp multiplies two tiles of 16 weight rows, which with a
// gate are partners, by one or a few tiles of 16 tokens. Both go straight from global memory into
// registers: each weight is read once for those tokens, and the input comes from the cache.
//
// A block's warps are teams. Each team has rows of its own, and its warps take turns over the
// columns and add up in shared memory, in order. So few tokens get one large team, which keeps a
// small weight spread over the GPU, and many get several small ones.
#include "portable/indexing.h"
#include "portable/linear/codes.h"
#include "portable/linear/epilogue.h"

namespace llm_kernels {
namespace {

// No GPU has timed these. They spill no register on AMD and Intel.
struct TileShape {
  int warp;  // the device's lanes
  bool tall, fp8;

  constexpr int warps() const { return (warp == 64 ? 8 : 16) / (tall ? 2 : 1); }

  // fp8 has a second set of sums.
  constexpr int token_tiles() const { return tall ? min(4, warp / (fp8 ? 16 : 8)) : 1; }

  // The columns that a warp loads at once, where 16 bytes have `columns`.
  constexpr int step(int columns) const { return min(min(4, columns / 4) * warp, kFp8Block); }

  // The columns of a warp's turn.
  constexpr int turn(int columns) const { return fp8 ? kFp8Block : step(columns); }
};

template <class Codes, bool kTall>
struct TileProduct : Kernel {
  using T = typename Codes::Operand;
  using Held = HeldTile<T>;
  using Loaded = LoadedTile<T>;
  static constexpr TileShape kShape{device::kWarp, kTall, Codes::kFp8};
  static constexpr int kThreads = kTall ? 256 : 512, kTokenTiles = kShape.token_tiles();
  static constexpr bool kManyRegisters = true;
  static constexpr int kStep = kShape.step(Codes::kColumns), kTurn = kShape.turn(Codes::kColumns);
  static constexpr int kLoads = kStep / (Held::kRowLanes * Codes::kColumns);  // for each row
  static constexpr int kLoadPieces = Codes::kColumns / 8;
  static constexpr int kProducts = kStep / kTileDepth;
  // The products whose input is loaded at once: all of a step, where the registers allow.
  static constexpr int kBatch = kTall || device::kWarp == 16 ? 1 : kProducts;
  using InputRows = int[kTokenTiles][Loaded::kPieces];
  using Weights = Codes[2][Held::kLaneRows][kLoads];
  using Input = Pack<F16, Codes::kFp8 ? Loaded::kWidth / 2 : Loaded::kWidth>;  // a piece's bytes
  using Inputs = Input[kTokenTiles][Loaded::kPieces];
  using Sums = TileSums[kTokenTiles][2];

  struct Shared {
    // By warp, token and row. The padding spreads the tokens over the banks.
    alignas(16) float sums[kShape.warps()][kTileRows][2 * kTileRows + 4];
  };

  Product product;
  Divisor row_blocks;
  int width, team_log;  // a team has 2^team_log warps

  DEVICE bool is_gated() const { return product.gate != Gate::none; }

  // The first column of the result that a team of this block writes.
  DEVICE int first_column(int row_block, int team) const {
    return (row_block * (warps() >> team_log) + team) * (is_gated() ? kTileRows : 2 * kTileRows);
  }

  // Past the result's end, its last row repeats.
  DEVICE int weight_row(int first, int tile, int row) const {
    return is_gated() ? tile * width + min(first + row, width - 1)
                      : min(first + tile * kTileRows + row, width - 1);
  }

  // -1 past the block's places.
  DEVICE int input_row(const Places& places, int token) const {
    return token < places.count ? row_at(product.groups.input_rows, places.first + token) : -1;
  }

  // A lane's 16 bytes are adjacent columns, and it feeds its pieces of a row to the products in
  // order. This is where in a step the `piece`-th of the `share`-th lane of a row lies.
  static DEVICE int offset_of(int share, int piece) {
    return (piece / kLoadPieces * Held::kRowLanes + share) * Codes::kColumns +
           piece % kLoadPieces * 8;
  }

  // The same for a depth of the n-th product.
  static DEVICE int offset_at(int n, unsigned depth) {
    return offset_of(depth / 8 % Held::kRowLanes,
                     n * Held::kRowPieces + depth / 8 / Held::kRowLanes) +
           depth % 8;
  }

  DEVICE void load_weights(Weights& codes, int expert, int first_row, int first) const {
#pragma unroll
    for (int n = 0; n < kLoads * 2 * Held::kLaneRows; ++n) {
      const int load = n % kLoads, row = n / kLoads / 2, tile = n / kLoads % 2;
      const PiecePlace place = Held::place(row);
      codes[tile][row][load].load({product.weight, expert}, weight_row(first_row, tile, place.row),
                                  first + offset_of(place.depth / 8, load * kLoadPieces));
    }
  }

  DEVICE void load_inputs(Inputs& inputs, const InputRows& rows, int first, int n) const {
    using Element = std::conditional_t<Codes::kFp8, uint8_t, T>;
#pragma unroll
    for (int both = 0; both < kTokenTiles * Loaded::kPieces; ++both) {
      const int t = both / Loaded::kPieces, i = both % Loaded::kPieces;
      const int column = first + offset_at(n, Loaded::place(i).depth);
      const Element* from = row_of<Element>(product.input, rows[t][i]) + column;
      inputs[t][i] = Input::load_or_zeros(reinterpret_cast<const F16*>(from),
                                          rows[t][i] >= 0 && column < product.weight.columns);
    }
  }

  // The n-th product of a step.
  static DEVICE void multiply(Sums& sums, const Weights& codes, const Inputs& inputs, int n) {
    Held weights[2];
#pragma unroll
    for (int both = 0; both < 2 * Held::kPieces; ++both) {
      const int tile = both / Held::kPieces, i = both % Held::kPieces;
      const int piece = n * Held::kRowPieces + i / Held::kLaneRows;
      weights[tile].pieces[i] =
          codes[tile][i % Held::kLaneRows][piece / kLoadPieces].piece(piece % kLoadPieces);
    }
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      Loaded input;
#pragma unroll
      for (int both = 0; both < Loaded::kPieces * Loaded::Piece::kWords; ++both) {
        const int i = both / Loaded::Piece::kWords, word = both % Loaded::Piece::kWords;
        input.pieces[i].words[word] = Codes::input_pair(inputs[t][i], word);
      }
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        sums[t][tile].add_product(weights[tile], input);
        if constexpr (device::kWarp == 32) device::settle(sums[t][tile].values);
      }
    }
  }

  DEVICE void multiply_step(Sums& sums, int expert, const InputRows& rows, int first_row,
                            int first) const {
    Weights codes;
    load_weights(codes, expert, first_row, first);
#pragma unroll
    for (int batch = 0; batch < kProducts; batch += kBatch) {
      Inputs inputs[kBatch];
#pragma unroll
      for (int n = 0; n < kBatch; ++n) load_inputs(inputs[n], rows, first, batch + n);
      if constexpr (kBatch > 1) device::keep_load_order();
#pragma unroll
      for (int n = 0; n < kBatch; ++n) multiply(sums, codes, inputs[n], batch + n);
    }
  }

  // Adds a turn's sums of fp8 codes, with the scales of the input and of the weight's block.
  DEVICE void add_scaled(Sums& sums, const Sums& turn, const Places& places, int first_row,
                         int first) const {
    const Weight& weight = product.weight;
    const InputScales& scales = product.input_scales;
    const bool blocks = weight.format == WeightFormat::fp8_blocks;
    const float* group = scales.data + (first >> weight.group_shift) * scales.group_stride;
    float of_block[2][Held::kLaneRows];
#pragma unroll
    for (int n = 0; n < 2 * Held::kLaneRows; ++n) {
      const int block = weight_row(first_row, n % 2, Held::place(n / 2).row) / kFp8Block;
      const ExpertWeight own{weight, places.expert};
      of_block[n % 2][n / 2] =
          blocks ? *own.scale<float>(block * weight.scale_row_stride, first) : 1;
    }
#pragma unroll
    for (int n = 0; n < kTokenTiles * TileSums::kRowCount; ++n) {
      const int t = n / TileSums::kRowCount, own = n % TileSums::kRowCount;
      const int token = min(t * kTileRows + TileSums::place(0).loaded_row + own, places.count - 1);
      const float of_input = group[input_row(places, token) * scales.token_stride];
#pragma unroll
      for (int both = 0; both < 2 * Held::kLaneRows; ++both) {
        const int tile = both % 2, row = both / 2, i = TileSums::index(row, own);
        float& sum = sums[t][tile].values[i];
        sum = device::fma(turn[t][tile].values[i], of_input * of_block[tile][row], sum);
      }
    }
  }

  // Writes the results of one tile of tokens. A thread takes four columns at a time.
  DEVICE void write_tile(const Shared& shared, const Places& places, int first_token,
                         int row_block) const {
    const int quad_log = is_gated() ? 2 : 3, items = (warps() >> team_log) * kTileRows << quad_log;
#pragma unroll 1
    for (int item = device::thread(); item < items; item += device::threads()) {
      const int row = item % (1 << quad_log) * 4, token = (item >> quad_log) % kTileRows;
      const int team = (item >> quad_log) / kTileRows, column = first_column(row_block, team) + row;
      if (first_token + token >= places.count || column >= width) continue;
      const auto sums_of = [&](int half) {
        float total[4] = {};
#pragma unroll 2
        for (int w = team << team_log; w < (team + 1) << team_log; ++w) {
          const auto part = Pack<float, 4>::load(&shared.sums[w][token][half * kTileRows + row]);
#pragma unroll
          for (int i = 0; i < 4; ++i) total[i] += part[i];
        }
        return Pack<float, 4>::round(total);
      };
      Codes::with_data(product.type, [&](auto element) {
        write_result<decltype(element), 4>(product, places.expert,
                                           places.first + first_token + token, column, sums_of);
      });
    }
  }

  DEVICE void operator()(Shared& shared) const {
    const auto in_grid = row_blocks.divide(device::block());
    const int first_row = first_column(in_grid.rest, warp() >> team_log);
    await_inputs();
    const Places places = places_of(product, in_grid.whole, 0, kTokenTiles * kTileRows);
    if (places.count <= 0) return;

    InputRows rows;
#pragma unroll
    for (int n = 0; n < kTokenTiles * Loaded::kPieces; ++n) {
      const int t = n / Loaded::kPieces, i = n % Loaded::kPieces;
      rows[t][i] = input_row(places, t * kTileRows + Loaded::place(i).row);
    }
    Sums sums = {};
    const int member = uniform_warp() % (1 << team_log);
    const int turns = first_row < width ? int(ceil_div(product.weight.columns, kTurn)) : 0;
#pragma unroll 1
    for (int turn = member; turn < turns; turn += 1 << team_log) {
      if constexpr (Codes::kFp8) {
        Sums unscaled = {};
#pragma unroll 1
        for (int done = 0; done < kTurn; done += kStep) {
          multiply_step(unscaled, places.expert, rows, first_row, turn * kTurn + done);
        }
        add_scaled(sums, unscaled, places, first_row, turn * kTurn);
      } else {
        multiply_step(sums, places.expert, rows, first_row, turn * kTurn);
      }
    }

    // The loop stays rolled, since the gates are long. Each turn moves the next tile to the front.
#pragma unroll 1
    for (int first_token = 0; first_token < places.count; first_token += kTileRows) {
#pragma unroll
      for (int n = 0; n < 2 * TileSums::kCount; ++n) {
        const SumPlace place = TileSums::place(n / 2);
        shared.sums[warp()][place.loaded_row][n % 2 * kTileRows + place.held_row] =
            sums[0][n % 2].values[n / 2];
      }
#pragma unroll
      for (int t = 1; t < kTokenTiles; ++t)
        sums[t - 1][0] = sums[t][0], sums[t - 1][1] = sums[t][1];
      device::barrier();
      write_tile(shared, places, first_token, in_grid.rest);
      device::barrier();
    }
  }
};

bool suits_matrix_tiles(const Weight& weight, Gate gate, Float type, const Context& context) {
  return device::has_matrix_unit(context) && fits_tiles(weight, gate, type) &&
         weight.columns % 8 == 0;
}

int matrix_tile_tokens(const Weight& weight, double mean_tokens, const Context& context) {
  const TileShape shape{device::traits(context).warp, mean_tokens > kTileRows, weight.is_fp8()};
  return shape.token_tiles() * kTileRows;
}

void launch_matrix_tiles(const Product& product, Context& context) {
  const Weight& weight = product.weight;
  const Groups& groups = product.groups;
  const int height = groups.tiles ? groups.tile_tokens
                                  : matrix_tile_tokens(weight, double(product.tokens), context);
  const int64_t tiles = groups.tiles ? groups.max_tiles : ceil_div(product.tokens, height);
  const int64_t teams = ceil_div(weight.rows, 2 * kTileRows);  // for each tile
  const TileShape shape{device::traits(context).warp, height > kTileRows, weight.is_fp8()};

  with_codes(weight, product.type, [&](auto codes) {
    using Codes = decltype(codes);
    // Teams grow until every SM has two blocks. The size of a team sets the order of a sum, so
    // batch invariance takes it from the weight alone.
    const bool invariant = context.batch_invariant;
    const int warps = TileShape{shape.warp, shape.tall || invariant}.warps();
    const int64_t wanted = ceil_div(2 * sm_count(context) * warps, teams * (invariant ? 4 : tiles));
    const int64_t turns = ceil_div(weight.columns, shape.turn(Codes::kColumns));
    const int team_log = ceil_log2(min<int64_t>(min(wanted, turns), warps));
    const int64_t row_blocks = ceil_div(teams, warps >> team_log);
    const auto run = [&](auto kernel) {
      kernel.product = product, kernel.row_blocks = Divisor(row_blocks);
      kernel.width = int(width_of(weight, product.gate)), kernel.team_log = team_log;
      device::launch(kernel, tiles * row_blocks, warps * shape.warp, context);
    };
    shape.tall ? run(TileProduct<Codes, true>{}) : run(TileProduct<Codes, false>{});
  });
}

}  // namespace

TiledKernels portable_tiles() {
  return {suits_matrix_tiles, matrix_tile_tokens, launch_matrix_tiles};
}

}  // namespace llm_kernels
