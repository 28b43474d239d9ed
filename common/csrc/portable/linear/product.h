// One launch of a tiled product: all of a linear layer, or one of the two products of experts.
#pragma once

#include "launch/linear.h"

namespace llm_kernels {

// A run of places, all of one expert.
struct alignas(16) ExpertTile {
  int32_t expert, first, count;  // `count` is from 1 to Groups::tile_tokens
};

// Tokens sorted by expert, by an earlier launch. A token's position in that order is its place.
struct Groups {
  const ExpertTile* tiles;  // null for a linear layer; an expert's tiles are neighbours
  const int32_t* tile_count;
  int32_t max_tiles;
  int32_t tile_tokens;        // from TiledKernels::tile_tokens
  const int32_t* input_rows;  // the input's row for each place; null if that is the place
  const int32_t* out_rows;    // the same for `out`
  // Optional: a zero, this launch's own, by which blocks share out tiles of unequal cost.
  int32_t* counter;
  // All of the above were complete before the previous launch let this one start, so they may be
  // read ahead of the wait. For that, a product with tiles releases the next only after its wait.
  bool settled;
};

// out = gate(input * weight^T + bias). For a tiled kernel, sizes fit 31 bits, the weight suits
// it and has no `order`, and the rows of the other matrices start on 16 bytes.
struct Product {
  Matrix out;
  Matrix input;  // fp8 codes if the weight is fp8, else of `type`
  InputScales input_scales;
  int64_t tokens;  // or places
  Weight weight;
  Matrix bias;  // optional [experts, rows]
  Gate gate;
  Float type;
  Groups groups;
  // The launch before this one is the same op's, and wrote only scratch memory. So the weight is
  // complete, and may be read ahead of the wait.
  bool paired;
};

// What every tiled kernel asks: the type has 16 bits, the weight has columns, its codes and 4-bit
// scales start on 16 bytes in every row and group (mxfp4's scales on 8), the result's width is a
// multiple of 8, and int4's scales have 16 bits.
bool fits_tiles(const Weight& weight, Gate gate, Float type);

// One tier's tiled products. The tiers share all that comes before and after them.
struct TiledKernels {
  bool (*suit)(const Weight& weight, Gate gate, Float type, const Context& context);

  // The height of the tiles into which to cut each expert's tokens, given their mean number.
  int (*tile_tokens)(const Weight& weight, double mean_tokens, const Context& context);

  // With Context::batch_invariant, a token's bits depend on neither the other tokens nor the tiles.
  void (*launch)(const Product& product, Context& context);
};

// Those on portable/matrix_tile.h.
TiledKernels portable_tiles();

// The slow kernel, for any shape and type. It follows the weight's `order`, but an fp8 weight with
// columns needs codes.
void launch_product_simple(const Product& product, Context& context);

}  // namespace llm_kernels
