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
  int32_t tile_tokens;        // from tile_tokens_for()
  const int32_t* input_rows;  // the input's row for each place; null if that is the place
  const int32_t* out_rows;    // the same for `out`
  // Optional: a zero, this launch's own, by which blocks share out tiles of unequal cost.
  int32_t* counter;
  // All of the above were complete before the previous launch let this one start, so they may be
  // read ahead of the wait. For that, a product with tiles releases the next only after its wait.
  bool settled;
};

// out = gate(input * weight^T + bias). The type has 16 bits, and fp8 is e4m3fn.
// Sizes fit 31 bits, and the weight has columns but no `order`. The rows of `out`, the bias, the
// input and the weight's codes, scales and zero points are as suits_tiles() asks.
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

// Whether the tiled kernels take this weight, with this gate and type: it has columns, its codes
// and 4-bit scales start on 16 bytes in every row and group (mxfp4's scales on 8), the result's
// width is a multiple of 8, and int4's scales have 16 bits. The caller sees to it that the rows of
// the other matrices start on 16 bytes.
bool suits_tiles(const Weight& weight, Gate gate, Float type);

// The height of the tiles into which to cut each expert's tokens, given their mean number.
int tile_tokens_for(const Weight& weight, double mean_tokens, const Context& context);

// On Hopper's kernel if it accepts, else on mma.sync. With Context::batch_invariant, a token's bits
// depend on neither the other tokens nor the tiles.
void launch(const Product& product, Context& context);

// The kernels behind those two. The first pair is null in a build without sm_90.
[[gnu::weak]] int sm90_tile_tokens(const Weight& weight, double mean_tokens);
[[gnu::weak]] bool launch_product_sm90(const Product& product, Context& context);
int mma_tile_tokens(const Weight& weight, double mean_tokens);
void launch_product_mma(const Product& product, Context& context);  // takes tiles of any height

}  // namespace llm_kernels
