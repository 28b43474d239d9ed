// The LoRA entry points: they put the rows in a form that the kernels take, then launch.
#include "portable/lora_rows.h"
#include "portable/lora_slices.h"

namespace llm_kernels {
namespace {

// Writes each row's adapter. A block owns a range of rows. It walks over all segments, a warp's
// worth a warp, and looks its rows up among their ends.
struct SpreadSegments : Kernel {
  static constexpr int kThreads = 512;
  struct Shared {
    int32_t warp_rows[kThreads / device::kWarp];
    int32_t ends[kThreads], adapters[kThreads];
  };
  LoraRows rows;
  int32_t block_rows;
  int32_t* out;

  DEVICE void operator()(Shared& shared) const {
    const int64_t begin = int64_t{device::block()} * block_rows;
    const int64_t end = min(begin + block_rows, rows.tokens);
    await_inputs();
    for (int64_t first = 0, covered = 0; covered < end; first += kThreads) {
      const SegmentLanes segments(
          rows, SegmentLanes::entries(rows, first + device::thread() - lane()), 0);
      if (lane() == device::kWarp - 1) shared.warp_rows[warp()] = segments.end;
      device::barrier();
      int64_t own_end = covered + segments.end;
      for (int earlier = 0; earlier < warp(); ++earlier) own_end += shared.warp_rows[earlier];
      shared.ends[device::thread()] = int32_t(min(own_end, end));
      shared.adapters[device::thread()] = segments.adapter;
      device::barrier();

      const int32_t reach = shared.ends[kThreads - 1];
      for (int64_t row = max(begin, covered) + device::thread(); row < reach; row += kThreads) {
        int segment = 0;
#pragma unroll
        for (int step = kThreads / 2; step > 0; step /= 2) {
          if (shared.ends[segment + step - 1] <= row) segment += step;
        }
        out[row] = shared.adapters[segment];
      }
      covered = reach;
    }
  }
};

template <class Args>
void launch_with(Args args, const LoraRows& rows, Pairing pairing, Context& context) {
  args.rows = rows;
  launch_best(args, pairing, context);
}

}  // namespace

LoraRows prepared(const LoraRows& rows, Context& context) {
  if (!needs_spreading(rows)) return rows;
  auto* out = static_cast<int32_t*>(context.scratch(rows.tokens * sizeof(int32_t)));
  const int64_t block_rows =
      round_up(ceil_div(rows.tokens, sm_count(context)), SpreadSegments::kThreads);
  device::launch(SpreadSegments{{}, rows, int32_t(block_rows), out},
                 ceil_div(rows.tokens, block_rows), SpreadSegments::kThreads, context);
  return {rows.tokens, rows.adapters, {out, 1, false}, {}, 0, false};
}

[[gnu::weak]] void launch_best(const ShrinkArgs& args, Pairing pairing, Context& context) {
  launch_portable(args, pairing, context);
}

[[gnu::weak]] void launch_best(const ExpandArgs& args, Pairing pairing, Context& context) {
  launch_portable(args, pairing, context);
}

void launch(const ShrinkArgs& args, Context& context) {
  launch_with(args, prepared(args.rows, context), {false}, context);
}

void launch(const ExpandArgs& args, Context& context) {
  launch_with(args, prepared(args.rows, context), {false}, context);
}

void launch(const AddLoraArgs& args, Context& context) {
  const LoraRows rows = prepared(args.shrink.rows, context);
  launch_with(args.shrink, rows, {true}, context);
  launch_with(args.expand, rows, {true}, context);
}

}  // namespace llm_kernels
