// Attention on any matrix unit: tiles of 16 rows for decodes, and tall ones for prefills.
#include "portable/attention/any_shape.h"
#include "portable/attention/flash_block.h"

namespace llm_kernels {
namespace attention {
namespace {

// A block's first warp finds its work, one at a time, and leaves it in shared memory.
template <class T, bool kFp8, bool kTall>
struct FlashAttention : Kernel {
  using Block = FlashBlock<T, kFp8, kTall>;
  static constexpr int kThreads = Block::kThreads, kResidentBlocks = 2;
  static constexpr bool kManyRegisters = true;

  struct Shared {
    typename Block::Shared block;
    Survey::Shared findings;
    Survey survey;
  };

  Divisor row_quads;
  Partials partials;
  Batch batch;

  // Round -1 is that of the fixed places.
  DEVICE Work find_work(const Survey& survey, int round) const {
    if (round >= 0) {
      // The longest work comes first, so rounds alternate their direction.
      const int turn = round % 2 ? device::blocks() - 1 - device::block() : device::block();
      return Plan<false>{}.find(batch, survey, round * device::blocks() + turn);
    }
    const Quotient<int32_t> place = batch.kv_heads.divide(device::block());
    if (place.whole >= int32_t(batch.args.sequences)) return {};
    const Sequence sequence = Sequence::read(batch.args, place.whole);
    if (survey.plans(batch, sequence)) return {};
    return sequence.work(batch, place.whole, 0, place.rest, 0, 1, 0);
  }

  DEVICE void operator()(Shared& shared) const {
    await_inputs();
    const Survey survey = Survey::take(batch, Survey::read_first(batch), shared.findings, kThreads,
                                       [] { device::barrier(); });
    store_padding(batch, survey, Block::kWarps);
    if (device::thread() == 0) shared.survey = survey;
#pragma unroll 1
    for (int round = -batch.fixed_parts;; ++round) {
      device::barrier();
      if (round >= 0 && !shared.survey.plans_any()) return;
      if (warp() == 0) {
        const Work work = find_work(shared.survey, round);
        if (lane() == 0) shared.block.work = work;
      }
      device::barrier();
      if (shared.block.work.rows > 0) {
        Block block(batch, shared.block);
        block.attend();
        block.store(partials, row_quads);
      } else if (round >= 0) {
        return;
      }
    }
  }
};

template <class T, bool kFp8, bool kTall>
void launch_flash(const Batch& batch, Context& context) {
  using Chosen = FlashAttention<T, kFp8, kTall>;
  using Block = typename Chosen::Block;
  // A CU of CDNA has only 64 KB for all its blocks.
  constexpr int kSharers = device::kWarp == 64 ? Chosen::kResidentBlocks : 1;
  static_assert(sizeof(typename Chosen::Shared) * kSharers <= device::kSharedBytes);
  constexpr int kMinPartKeys = kTall ? 512 : 128;
  const int slots = sm_count(context) * Chosen::kResidentBlocks;
  // Decodes that fill the GPU as they are keep fixed places, and need not walk the plan.
  const int64_t places = batch.args.sequences * batch.args.cache.kv_heads;
  const bool fixed = !kTall && places >= slots;

  Chosen kernel{{}, Divisor(batch.args.cache.values.size / 4), {}, batch};
  const Tiling tiling{Block::kRows, Block::kStep, kMinPartKeys, slots, fixed};
  kernel.partials = tile_batch(kernel.batch, tiling, context);
  const int64_t blocks = count_blocks(kernel.batch, kernel.partials, kTall ? 0 : places);
  device::launch(kernel, blocks, Chosen::kThreads, context);
  launch_merge(kernel.batch, kernel.partials, context);
}

template <bool kTall>
void launch_tiles(const Batch& batch, Context& context) {
  if (batch.args.cache.quantised) return launch_flash<F16, true, kTall>(batch, context);
  with_half_type(batch.args.type, [&](auto element) {
    launch_flash<decltype(element), false, kTall>(batch, context);
  });
}

void attend(const AttentionArgs& args, Context& context) {
  const std::optional<Batch> batch = make_batch(args);
  if (!batch || !device::has_matrix_unit(context)) return launch_any_shape(args, context);
  if (head_size(*batch) > kMaxPrefillSize) return launch_tiles<false>(*batch, context);
  launch_by_height(*batch, launch_tiles<false>, launch_tiles<true>, context);
}

}  // namespace
}  // namespace attention

void launch(const AttentionArgs& args, Context& context) { attention::attend(args, context); }

}  // namespace llm_kernels
