// The slots, sorted by expert and cut into the tiles of the grouped products.
#pragma once

#include "portable/linear/product.h"
#include "portable/slots.h"

namespace llm_kernels {

// Places cut into pieces of up to `height`, none of which has two experts.
struct TileList {
  ExpertTile* tiles;
  int32_t* count;
  int32_t capacity, height;
};

// All of it is scratch memory. Slots that add nothing have no place.
struct Plan {
  int32_t slot_count;
  int32_t* tokens;    // of each place
  int32_t* slots;     // of each place
  int32_t* experts;   // of each slot, or -1
  int32_t* adapters;  // of each place, or -1; null without LoRA
  int32_t* zeros;     // two, for the products' counters
  TileList tiles;
  // With LoRA, an expert's places are sorted by adapter too, and a run has one adapter or none.
  // Among very many adapters, it may have several.
  TileList runs;
};

// A stable sort, in one launch.
Plan launch_plan(const Routing& routing, int tile_height, int run_height, Context& context);

}  // namespace llm_kernels
