// Attention on any matrix unit: tiles of 16 rows for decodes, and tall ones for prefills.
#include "portable/attention/any_shape.h"
#include "portable/attention/flash_block.h"

namespace llm_kernels {
namespace attention {
namespace {

// A block's first warp finds its work, one at a time, and leaves it in shared memory. While it
// looks at the block's fixed place, the second surveys the lengths and the third warms the cache.
template <class T, bool kFp8, bool kTall>
struct FlashAttention : Kernel {
  using Block = FlashBlock<T, kFp8, kTall>;
  static constexpr int kThreads = Block::kThreads, kResidentBlocks = 2;
  static constexpr bool kManyRegisters = true;

  struct Shared {
    typename Block::Shared block;
    Survey::Shared findings;
    Survey survey;
    Sequence placed;
  };

  Divisor row_quads;
  Partials partials;
  FixedPlaces fixed;
  Batch batch;

  DEVICE void take_place(Shared& shared) const {
    const FixedPlaces::Place place = fixed.at(batch, device::block());
    const Sequence sequence = Sequence::read(batch.args, place.sequence);
    const Work work = fixed.work(batch, place, sequence);
    if (lane() == 0) shared.block.work = work, shared.placed = sequence;
  }

  static DEVICE void touch(const void* word) { (void)*static_cast<const volatile int32_t*>(word); }

  // Brings into L2 the first step's pages and the queries, which are known only after the lengths.
  // It guesses that each sequence has one query and no window.
  DEVICE void warm_cache() const {
    constexpr int kRowLanes = 4, kLaneBytes = 64;
    const auto [sequence, kv_head, part] = fixed.at(batch, device::block());
    const int key = part * Block::kStep + lane() * (Block::kStep / device::kWarp);
    const int column = batch.page_size.divide(min(key, batch.capacity - 1)).whole;
    touch(entry(batch.args.block_table, sequence, column).words);

    const RowMap& queries = batch.queries;
    const int group = int(batch.group.value()), member = min(lane() / kRowLanes, group - 1);
    const int token = min(sequence, int32_t(batch.args.tokens) - 1);
    const uint32_t row = queries.offset(token, kv_head * group + member);
    touch(queries.data + uint64_t{row} * queries.unit +
          min(lane() % kRowLanes * kLaneBytes, queries.row_bytes - 4));
  }

  DEVICE void operator()(Shared& shared) const {
    await_inputs();
    if (!kTall && warp() == 0) take_place(shared);
    if (!kTall && warp() == 2) warm_cache();
    if (warp() == 1 || !Survey::are_few(batch)) {
      const Survey survey = Survey::take(batch, Survey::read_first(batch), shared.findings,
                                         kThreads, [] { device::barrier(); });
      if (device::thread() == device::kWarp) shared.survey = fixed.settle(batch, survey);
    }
    // Round -1 is that of the fixed places.
#pragma unroll 1
    for (int round = kTall ? 0 : -1;; ++round) {
      device::barrier();
      const Survey& survey = shared.survey;
      if (round >= 0) {
        if (!survey.plans_any()) break;
        if (warp() == 0) {
          // The longest work comes first, so rounds alternate their direction.
          const int turn = round % 2 ? device::blocks() - 1 - device::block() : device::block();
          const Work work = Plan<false>{}.find(batch, survey, round * device::blocks() + turn);
          if (lane() == 0) shared.block.work = work;
        }
        device::barrier();
        if (shared.block.work.rows == 0) break;
      } else if (shared.block.work.rows == 0 ||
                 (survey.plans_any() && survey.plans(batch, shared.placed))) {
        continue;
      }
      Block block(batch, shared.block);
      block.attend();
      block.store(partials, row_quads);
    }
    store_padding(batch, shared.survey, Block::kWarps);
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
  const int64_t places = kTall ? 0 : batch.args.sequences * batch.args.cache.kv_heads;
  const bool fills = places >= slots;  // if not, the spare slots take further parts

  Chosen kernel{{}, Divisor(batch.args.cache.values.size / 4), {}, {}, batch};
  const Tiling tiling{Block::kRows, Block::kStep, kMinPartKeys, slots, fills};
  kernel.partials = tile_batch(kernel.batch, tiling, context);
  const bool splits = kernel.partials.sums && !fills;
  kernel.fixed = {Divisor(batch.args.sequences), kTall ? 0 : splits ? int(slots / places) : 1};
  const int64_t blocks = count_blocks(kernel.batch, kernel.partials, places);
  device::launch(kernel, blocks, Chosen::kThreads, context);
  launch_merge(kernel.batch, kernel.partials, context, kernel.fixed);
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
