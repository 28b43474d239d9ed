// Attention for tall tiles on wgmma.
#include "sm90/prefill_consumer.h"
#include "sm90/prefill_producer.h"

namespace llm_kernels::attention {
namespace {

struct ClearCounter : Kernel {
  static constexpr int kThreads = kAnyWarp;
  int32_t* counter;

  DEVICE void operator()(Shared&) const {
    await_inputs(counter);
    if (device::thread() == 0) *counter = 0;
  }
};

// A block stays on its SM, and takes the next work from a counter. Its first warpgroup produces,
// and the other two consume.
template <class T, class Config>
struct WgmmaAttention : Kernel {
  using Shared = PrefillShared<T, Config>;
  static constexpr int kThreads = 3 * kWarpgroup, kResidentBlocks = 1;
  static constexpr int kProducerRegisters = Config::kProducerRegisters;
  static constexpr int kConsumerRegisters = (504 - kProducerRegisters) / 2;
  int32_t* counter;
  Partials partials;
  Batch batch;

  DEVICE void operator()(Shared& shared) const {
    prefetch_table(batch);
    shared.queries.init(2 * kWarpgroup, Shared::kProducerWarps);
    shared.keys.init(2 * kWarpgroup, Shared::kProducerWarps);
    shared.values.init(Shared::kConsumerWarps, Shared::kProducerWarps);
    const Pairing after_clearing{true};
    after_clearing.second_awaits_inputs();
    if (device::shuffle(warp(), 0) < Shared::kProducerWarps) {
      shrink_registers<kProducerRegisters>();
      const Survey survey =
          take_survey(batch, Survey::read_first(batch), shared.survey, kWarpgroup);
      store_padding(batch, survey, Shared::kProducerWarps);
      batch.args.cache.quantised
          ? PrefillProducer<Shared, true>(batch, shared).run(survey, counter)
          : PrefillProducer<Shared, false>(batch, shared).run(survey, counter);
      after_clearing.second_awaits_first();
    } else {
      grow_registers<kConsumerRegisters>();
      PrefillConsumer<Shared>(batch, partials, shared).run();
    }
  }
};

template <int kChannels, int kStepKeys, int kKeyStages, int kQueries>
struct Prefill {
  static constexpr int kSize = kChannels, kKeys = kStepKeys;
  static constexpr int kStages = kKeyStages, kQueryStages = kQueries;
  static constexpr int kProducerRegisters = kSize > 128 ? 56 : 88;
};

using Prefill64 = Prefill<64, 128, 4, 2>;
using Prefill96 = Prefill<96, 128, 2, 2>;
using Prefill128 = Prefill<128, 128, 2, 2>;
using Prefill256 = Prefill<256, 64, 2, 1>;

constexpr int kMinPartKeys = 512;

template <class Config>
void launch_config(Batch batch, Context& context) {
  with_half_type(batch.args.type, [&](auto element) {
    using Chosen = WgmmaAttention<decltype(element), Config>;
    const Tiling tiling{Chosen::Shared::kRows, Config::kKeys, kMinPartKeys, sm_count(context), 0};
    const Partials partials = tile_batch(batch, tiling, context);
    auto* counter = static_cast<int32_t*>(context.scratch(sizeof(int32_t)));
    device::launch(ClearCounter{{}, counter}, 1, ClearCounter::kThreads, context);
    device::launch(Chosen{{}, counter, partials, batch}, tiling.slots, Chosen::kThreads, context);
    launch_merge(batch, partials, context);
  });
}

}  // namespace

void launch_prefill_sm90(const Batch& batch, Context& context) {
  const int64_t size = head_size(batch);
  if (size <= 64) return launch_config<Prefill64>(batch, context);
  if (size <= 96) return launch_config<Prefill96>(batch, context);
  if (size <= 128) return launch_config<Prefill128>(batch, context);
  launch_config<Prefill256>(batch, context);
}

}  // namespace llm_kernels::attention
