// Merges the parts of split tiles.
#include "portable/attention/batch.h"

namespace llm_kernels::attention {
namespace {

// Each slot has some blocks, which make the same plan as the kernel before them while that still
// runs. Those of a tile's parts then share its quads. The more parts, the more lanes add up one
// quad, so that all loads are in flight at once.
struct MergeParts : Kernel {
  static constexpr int kThreads = 256, kLoads = 4, kWarpLog = ceil_log2(device::kWarp);
  static constexpr int kBlockQuads = kLoads * kThreads;  // that it loads
  using Shared = Survey::Shared;
  Partials partials;
  Divisor row_quads, slot_blocks;
  FixedPlaces fixed;
  Batch batch;

  DEVICE Work find_work(const Survey& survey, int32_t number) const {
    if (fixed.settle(batch, survey).plans_any()) return Plan<true>{}.find(batch, survey, number);
    if (fixed.parts < 2) return {};
    const FixedPlaces::Place place = fixed.at(batch, number);
    return fixed.work(batch, place, Sequence::read(batch.args, place.sequence));
  }

  DEVICE void operator()(Shared& shared) const {
    const Survey survey =
        Survey::take(batch, Survey::read_first(batch), shared, kThreads, [] { device::barrier(); });
    const auto [slot, share] = slot_blocks.divide(device::block());
    const Work work = find_work(survey, slot);
    // The next kernel waits only for this one, so one block at least waits for the last.
    if (work.rows == 0 || work.parts == 1) return device::block() == 0 ? await_inputs() : void();
    const float value_scale = cache_scale(batch.args.cache.values, work.kv_head);
    const int heads = batch.kv_heads.value(), quads = work.rows * int(row_quads.value());
    const int wanted_log = 32 - device::leading_zeros(uint32_t((work.parts - 1) / kLoads));
    const int lanes_log = min(wanted_log, kWarpLog), lanes = 1 << lanes_log;
    const int at_once = kThreads >> lanes_log, blocks = slot_blocks.value();
    const int first_slot = work.slot - work.part * heads, member = lane() & (lanes - 1);
    await_inputs();
#pragma unroll 1
    for (int first = (work.part * blocks + share) * at_once; first < quads;
         first += work.parts * blocks * at_once) {
      const int own = first + (device::thread() >> lanes_log);
      const auto [row, column] = row_quads.divide(min(own, quads - 1));
      Quad quad =
          add_parts<kLoads>(member, lanes, work.parts, [&, row = row, column = column](int part) {
            const int its = first_slot + part * heads;
            return Quad{Pack<float, 4>::load(partials.sums_of(batch, its, row) + 4 * column),
                        partials.mass_of(batch, its, row)};
          });
      if (lanes > 1) quad.add_lanes(lanes);
      if (member == 0 && own < quads)
        store_quad(batch, work.row(batch, row), 4 * column, quad, value_scale);
    }
  }
};

}  // namespace

void launch_merge(const Batch& batch, const Partials& partials, Context& context,
                  const FixedPlaces& fixed) {
  if (!partials.sums) return;
  const int64_t row_quads = batch.args.cache.values.size / 4;
  const int64_t blocks = ceil_div(row_quads << batch.tile_log, MergeParts::kBlockQuads);
  device::launch(MergeParts{{}, partials, Divisor(row_quads), Divisor(blocks), fixed, batch},
                 batch.slots.value() * blocks, MergeParts::kThreads, context);
}

}  // namespace llm_kernels::attention
