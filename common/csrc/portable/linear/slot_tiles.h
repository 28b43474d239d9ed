// A product of experts for few tokens. Each slot is a tile of its own, which needs no plan.
#pragma once

#include "portable/linear/product.h"
#include "portable/slots.h"

namespace llm_kernels {

// Takes the place of a product's Groups. A slot's place is its number.
struct SlotTiles {
  Routing routing;  // with no slots, the product has no such tiles
  // Set for gate_up, whose input has a row for each token. It gets each slot's expert, or -1.
  int32_t* experts;
};

// The product must suit portable_tiles().
void launch_slot_tiles(const Product& product, const SlotTiles& slots, Context& context);

}  // namespace llm_kernels
