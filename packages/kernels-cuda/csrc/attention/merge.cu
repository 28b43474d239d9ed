// Merges the parts of split tiles.
#include "attention/kernels.h"

namespace llm_kernels {
namespace {

// A block for each slot makes the same plan as the kernel before it, while that still runs. The
// blocks of a tile's parts then share its quads. The more parts, the more lanes add up one quad, so
// that a lane's loads are all in flight at once.
struct MergeParts : Kernel {
  static constexpr int kThreads = 256, kLoads = 4;
  struct Shared {
    Plan<kThreads> plan;
    Work work;
  };
  Batch batch;
  Partials partials;
  Divisor row_quads;

  DEVICE void operator()(Shared& shared) const {
    shared.plan.make(batch);
    if (device::block() >= shared.plan.part_count()) return await_inputs();
    shared.plan.find(batch, device::block(), shared.work);
    const Work work = shared.work;
    int lanes = 1;
    while (lanes < device::kWarp && lanes * kLoads < work.parts) lanes *= 2;
    const int at_once = kThreads / lanes, member = device::thread() % lanes;
    const int own = device::thread() / lanes, quads = work.rows * int(row_quads.value());
    await_inputs();

    for (int first = work.part * at_once; first < quads; first += work.parts * at_once) {
      const auto [row, column] = row_quads.divide(min(first + own, quads - 1));
      Quad quad;
      for (int first_part = member; first_part < work.parts; first_part += kLoads * lanes) {
        Quad loaded[kLoads];
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          const int part = first_part + i * lanes;
          const int slot = work.slot + (part - work.part) * int(batch.args.cache.kv_heads);
          if (part >= work.parts) continue;
          loaded[i] = {Pack<float, 4>::load(partials.sums_of(batch, slot, row) + 4 * column),
                       partials.masses[Partials::place(batch, slot, row)]};
        }
#pragma unroll
        for (const Quad& part : loaded) quad.add(part);
      }
      quad.add_lanes(lanes);
      if (member == 0 && first + own < quads) store_result(batch, work, row, 4 * column, quad);
    }
  }
};

}  // namespace

Partials make_partials(const Batch& batch, Context& context) {
  if (context.batch_invariant) return {};
  const int64_t rows = batch.slots.value() << batch.tile_log;
  const int64_t sums = rows * batch.args.cache.values.size;
  auto* memory = static_cast<float*>(context.scratch(sums * sizeof(float) + rows * sizeof(Mass)));
  return {memory, reinterpret_cast<Mass*>(memory + sums)};
}

void launch_merge(const Batch& batch, const Partials& partials, Context& context) {
  if (!partials.sums || knob("K_NO_MERGE", 0)) return;
  device::launch(MergeParts{{}, batch, partials, Divisor(batch.args.cache.values.size / 4)},
                 batch.slots.value(), MergeParts::kThreads, context);
}

}  // namespace llm_kernels
