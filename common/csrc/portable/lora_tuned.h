// The tuned tier of LoRA, for a vendor with tile kernels on its matrix units.
#pragma once

#include "portable/lora_slices.h"
#include "portable/lora_tiles.h"

namespace llm_kernels {

// The vendor defines these, for prepared() rows. suits_tiles() does not look at their addresses.
bool suits_tiles(const ShrinkArgs& args, const Context& context);
bool suits_tiles(const ExpandArgs& args, const Context& context);
void launch_tiles(const ShrinkArgs& args, const SortedTiles& sorted, Pairing pairing,
                  Context& context);
void launch_tiles(const ExpandArgs& args, const SortedTiles& sorted, Pairing pairing,
                  Context& context);

// The rows as each kind of kernel takes them, after up to two launches.
struct TiledRows {
  LoraRows plain, tiled;
  SortedTiles sorted{};

  TiledRows(const LoraRows& given, Context& context)
      : plain(prepared(given, context)), tiled(plain) {
    if (!needs_sorting(plain, context)) return;
    sorted = sort_tiles(plain, context);
    if (given.segmented) tiled.adapters = min(given.adapters, given.segments);
  }
};

// A shrink or an expand. It knows its kernel before the rows are prepared, which may be a launch.
template <class Args>
struct LoraStep {
  Args args;
  bool tiled;

  LoraStep(const Args& given, const Context& context) : args(given) {
    if (needs_spreading(args.rows)) args.rows.segmented = false;
    tiled = suits_tiles(args, context);
  }

  void launch(const TiledRows& rows, Pairing pairing, Context& context) {
    args.rows = tiled ? rows.tiled : rows.plain;
    tiled ? launch_tiles(args, rows.sorted, pairing, context)
          : launch_portable(args, pairing, context);
  }
};

template <class Args>
bool try_tiles(const Args& args, Context& context) {
  LoraStep step(args, context);
  if (step.tiled) step.launch(TiledRows(args.rows, context), {false}, context);
  return step.tiled;
}

// Declines only if neither step suits tiles.
inline bool try_tiles(const AddLoraArgs& args, Context& context) {
  LoraStep shrink(args.shrink, context);
  LoraStep expand(args.expand, context);
  if (!shrink.tiled && !expand.tiled) return false;
  const TiledRows rows(args.shrink.rows, context);
  shrink.launch(rows, {true}, context);
  expand.launch(rows, {true}, context);
  return true;
}

}  // namespace llm_kernels
