// Every vendor's product for many tokens. Each warp of a block has a band of rows, and they share a
// tile of the input in shared memory. The next step's weights and input load during this one.
//
// Where that gives too few blocks, several take a part of the columns each, and a second launch
// adds them up.
#include "portable/linear/tall_tiles.h"

#include "portable/indexing.h"
#include "portable/linear/parts.h"
#include "portable/linear/tile_results.h"

namespace llm_kernels {
namespace {

constexpr int band_warps(int lanes) { return lanes == 64 ? 4 : 8; }

template <class Codes>
struct TallProduct : Kernel {
  // A whole step of widened fp8 would spill on RDNA and Intel.
  static constexpr bool kHalves = Codes::kFp8 && MatrixUnit::kRowLanes < 4;
  using Tiles = WeightTiles<Codes, step_columns<Codes>(device::kWarp) / (kHalves ? 2 : 1)>;
  using T = typename Codes::Operand;
  static constexpr int kThreads = 256, kWarps = band_warps(device::kWarp), kStep = Tiles::kStep;
  static constexpr int kTokens = tall_tokens(device::kWarp), kTokenTiles = kTokens / kTileRows;
  static constexpr bool kManyRegisters = true;
  // A thread stages the same eight columns of every kTokenStride-th token.
  static constexpr int kPieces = kStep / 8, kTokenStride = kWarps * device::kWarp / kPieces;
  static constexpr int kStaged = kTokens / kTokenStride;
  using Sums = TileSums[kTokenTiles][2];

  // A step's input, in the order of its products' depths.
  struct Stage {
    // HIP's host pass does not know its width, so this has room for any.
    Pack<T, 8> pieces[kMaxStep / 8][tall_tokens(64) + 2];  // padded, for the banks
    alignas(16) float scales[tall_tokens(64)];

    DEVICE LoadedTile<T> tile(int token_tile, int n) const {
      using Piece = typename LoadedTile<T>::Piece;
      return tile_of<LoadedTile<T>>([&](int row, unsigned depth) {
        const auto& whole = pieces[n * kTileDepth / 8 + depth / 8][token_tile * kTileRows + row];
        return reinterpret_cast<const Piece*>(&whole)[depth % 8 / LoadedTile<T>::kWidth];
      });
    }
  };

  union Shared {
    Stage stages[2];
    WarpSums sums[band_warps(32)];
  };

  // A thread's share of a stage, as it is loaded.
  struct Input {
    Pack<F16, Codes::kFp8 ? 4 : 8> pieces[kStaged];
    float scale;
  };

  struct InputRows {
    unsigned of_pieces[kStaged], of_scale;
  };

  Product product;
  RowBands bands;
  Parts parts;
  Divisor row_blocks, part_count;
  int part_columns;

  static DEVICE unsigned own_piece() { return unsigned(device::thread()) % kPieces; }
  static DEVICE unsigned own_token(int i) {
    return unsigned(device::thread()) / kPieces + i * kTokenStride;
  }

  DEVICE Input load_input(const InputRows& rows, unsigned first) const {
    using Element = std::conditional_t<Codes::kFp8, uint8_t, T>;
    const unsigned depth = own_piece() * 8;
    const unsigned column = first + Tiles::column_at(depth / kTileDepth, depth % kTileDepth);
    Input input = {};
    if (column < unsigned(product.weight.columns)) {
#pragma unroll
      for (int i = 0; i < kStaged; ++i) {
        const Element* from = row_of<Element>(product.input, rows.of_pieces[i]) + column;
        input.pieces[i] = input.pieces[i].load(reinterpret_cast<const F16*>(from));
      }
    }
    if (Codes::kFp8 && device::thread() < kTokens) {
      input.scale = input_scale(product, rows.of_scale, first);
    }
    return input;
  }

  static DEVICE void put(Stage& stage, const Input& input) {
#pragma unroll
    for (int i = 0; i < kStaged; ++i) {
      Pack<T, 8> piece;
#pragma unroll
      for (int n = 0; n < 4; ++n) piece.words[n] = Codes::input_pair(input.pieces[i], n);
      stage.pieces[own_piece()][own_token(i)] = piece;
    }
    if (Codes::kFp8 && device::thread() < kTokens) stage.scales[device::thread()] = input.scale;
  }

  DEVICE void add_up(Sums& sums, Shared& shared, const Places& places, int band, int part) const {
    const Tiles tiles(product.weight, places.expert, bands, band);
    InputRows rows;
#pragma unroll
    for (int i = 0; i < kStaged; ++i) rows.of_pieces[i] = input_row(product, places, own_token(i));
    if (Codes::kFp8) rows.of_scale = input_row(product, places, device::thread());

    unsigned first = part * part_columns;
    const unsigned end = min<unsigned>(first + part_columns, product.weight.columns);
    typename Tiles::Step next = tiles.load(first);
    Input input = load_input(rows, first);
#pragma unroll 1
    for (int turn = 0; first < end; first += kStep, turn ^= 1) {
      const Stage& stage = shared.stages[turn];
      put(shared.stages[turn], input);
      typename Tiles::Step step = next;
      tiles.prepare(step);
      const auto load_next = [&]() INLINED {
        if (first + kStep >= end) return;
        next = tiles.load(first + kStep);
        input = load_input(rows, first + kStep);
      };
      // fp8's sums wait for their scales, so it goes a tile of tokens at a time. Other weights take
      // long to decode, which the products of their earlier columns hide.
      if constexpr (Codes::kFp8) {
        const auto scales = tiles.block_scales(first);
        HeldTile<T> weights[Tiles::kProducts][2];
#pragma unroll
        for (int n = 0; n < 2 * Tiles::kProducts; ++n)
          weights[n / 2][n % 2] = step.tile(n % 2, n / 2);
        load_next();
        device::barrier();
#pragma unroll
        for (int t = 0; t < kTokenTiles; ++t) {
          TileSums unscaled[2] = {};
#pragma unroll
          for (int n = 0; n < Tiles::kProducts; ++n)
            add_products(unscaled, weights[n], stage.tile(t, n));
          scales.add(sums[t], unscaled,
                     stage.scales + t * kTileRows + TileSums::place(0).loaded_row);
        }
      } else {
        load_next();
        device::barrier();
#pragma unroll
        for (int n = 0; n < Tiles::kProducts; ++n) {
          const HeldTile<T> weights[2] = {step.tile(0, n), step.tile(1, n)};
#pragma unroll
          for (int t = 0; t < kTokenTiles; ++t) add_products(sums[t], weights, stage.tile(t, n));
        }
      }
    }
  }

  DEVICE void operator()(Shared& shared) const {
    const auto in_grid = row_blocks.divide(device::block());
    const auto of_tile = part_count.divide(in_grid.whole);
    const int first_band = in_grid.rest * kWarps, part = of_tile.rest;
    await_inputs();
    const Places places = places_of(product, of_tile.whole, 0, kTokens);
    if (places.count <= 0) return;
    Sums sums = {};
    add_up(sums, shared, places, first_band + warp(), part);

    // The loop stays rolled, since the gates are long. Each turn moves the next tile to the front.
#pragma unroll 1
    for (int done = 0; done < places.count; done += kTileRows) {
      device::barrier();
      shared.sums[warp()].put(sums[0]);
#pragma unroll
      for (int t = 1; t < kTokenTiles; ++t)
        sums[t - 1][0] = sums[t][0], sums[t - 1][1] = sums[t][1];
      device::barrier();
      const auto write = [&](int band, int token, int row, int column) INLINED {
        const auto sums_of = [&](int half) { return shared.sums[band].quad(token, half, row); };
        const int place = places.first + done + token;
        if (parts.sums) {
          sums_of(0).store(parts.at(product, part, place, column));
          if (bands.gated) sums_of(1).store(parts.at(product, part, place, bands.width + column));
          return;
        }
        Codes::with_data(product.type, [&](auto element) {
          write_result<decltype(element), 4>(product, places.expert, place, column, sums_of);
        });
      };
      for_quads(bands, first_band, kWarps, places.count - done, write);
    }
  }
};

}  // namespace

void launch_tall_tiles(const Product& product, int64_t tiles, Context& context) {
  constexpr int kMinPartColumns = 2 * kMaxStep, kMaxParts = 16;
  const Weight& weight = product.weight;
  const int lanes = device::traits(context).warp, warps = band_warps(lanes);
  const int64_t row_blocks = ceil_div(weight.rows, 2 * kTileRows * warps);
  // An SM holds one block, or two with waves of 64.
  const int64_t room = sm_count(context) * (lanes == 64 ? 2 : 1);
  const int64_t most =
      product.groups.tiles ? 1 : min<int64_t>(room / (tiles * row_blocks), kMaxParts);
  const int64_t part_columns = max<int64_t>(
      round_up(ceil_div(weight.columns, max<int64_t>(most, 1)), kMaxStep), kMinPartColumns);
  const Parts parts = make_parts(product, int(ceil_div(weight.columns, part_columns)), context);
  const RowBands bands = RowBands::of(product);
  with_codes(weight, product.type, [&](auto codes) {
    const TallProduct<decltype(codes)> kernel{
        {}, product, bands, parts, Divisor(row_blocks), Divisor(parts.count), int(part_columns)};
    device::launch(kernel, tiles * parts.count * row_blocks, warps * lanes, context);
  });
  if (parts.count > 1) launch_sum(product, parts, context);
}

}  // namespace llm_kernels
