// The tuned tier of LoRA, for a vendor with tile kernels on its matrix units.
#pragma once

#include "portable/lora_slices.h"
#include "portable/lora_tiles.h"

namespace llm_kernels {

// The vendor defines these, for prepared() rows. suits_tiles() does not look at their addresses.
bool suits_tiles(const ShrinkArgs& args, const Context& context);
bool suits_tiles(const ExpandArgs& args, const Context& context);
void launch_tiles(const ShrinkArgs& args, Pairing pairing, Context& context);
void launch_tiles(const ExpandArgs& args, Pairing pairing, Context& context);

// A shrink or an expand. It knows its kernel before the rows are prepared, which may be a launch.
template <class Args>
struct LoraStep {
  Args args;
  bool tiled;

  LoraStep(const Args& given, const Context& context) : args(given) {
    if (needs_spreading(args.rows)) args.rows.segmented = false;
    tiled = suits_tiles(args, context);
  }

  void launch(const LoraRows& rows, Pairing pairing, Context& context) {
    args.rows = rows;
    tiled ? launch_tiles(args, pairing, context) : launch_portable(args, pairing, context);
  }
};

template <class Args>
bool try_tiles(const Args& args, Context& context) {
  LoraStep step(args, context);
  if (step.tiled) step.launch(prepared(args.rows, context), {false}, context);
  return step.tiled;
}

// Declines only if neither step suits tiles.
inline bool try_tiles(const AddLoraArgs& args, Context& context) {
  LoraStep shrink(args.shrink, context);
  LoraStep expand(args.expand, context);
  if (!shrink.tiled && !expand.tiled) return false;
  const LoraRows rows = prepared(args.shrink.rows, context);
  shrink.launch(rows, {true}, context);
  expand.launch(rows, {true}, context);
  return true;
}

}  // namespace llm_kernels
