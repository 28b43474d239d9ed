// LoRA's tuned tier on portable/matrix_tile.h, for AMD and Intel. CUDA has kernels of its own.
#pragma once

#include "portable/lora_tuned.h"
#include "portable/matrix_tile.h"

namespace llm_kernels {

struct LoraTileKernel : Kernel {
  static constexpr int kThreads = 256, kWarps = kThreads / device::kWarp;
  static constexpr bool kManyRegisters = true;

  // Places past the tile repeat its last row.
  static DEVICE int32_t token_at(const Tile& tile, int place) {
    return tile.row(min(place, tile.size - 1));
  }
};

// Up to half a tile of tokens stay with the native kernels. No GPU has timed this bound.
template <class Args>
bool suits_matrix_unit(const Args& args, const Context& context) {
  return device::has_matrix_unit(context) && (args.rows.tokens > 8 || context.batch_invariant) &&
         args.type != Float::f32 && wide_operands(args);
}

}  // namespace llm_kernels
