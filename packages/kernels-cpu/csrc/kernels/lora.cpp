// A task is one batch of an adapter's tokens times one block of a slice's columns. Tasks differ in
// size, so threads draw them from a shared counter.
#include "kernels/lora.h"

#include "dispatch.h"
#include "threads.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {
namespace {

// Smaller batches would spend too much of their time on packing weights.
constexpr int64_t kMinRows = 8 * kTileRows;

// A cache line of fp32 results.
constexpr int64_t kMinColumns = 16;

bool has_adapter(const LoraBatch& batch) { return batch.tokens->adapter != kNoAdapter; }

// The widest block that still gives each thread a task.
int64_t block_width(const Product& product, int64_t batches, int64_t threads) {
  const int64_t blocks =
      max(ceil_div(product.columns, max_columns(product)), ceil_div(threads, batches));
  return max(round_up(ceil_div(product.columns, blocks), kMinColumns), kMinColumns);
}

}  // namespace

LoraBatches make_batches(const LoraRows& rows, Context& context) {
  const int64_t share = round_up(ceil_div(rows.tokens, thread_count()), kTileRows);
  return batch_by_adapter(rows, min(max(share, kMinRows), kMaxRows), context);
}

void multiply_all(const Product* products, int count, const LoraBatches& all, Context& context) {
  int64_t batches = 0, tokens = 0, weights = 0;
  bool packs = false;
  for (int64_t i = 0; i < all.count; ++i) {
    if (!has_adapter(all.batches[i])) continue;
    ++batches;
    tokens += all.batches[i].size;
    packs |= is_packed(all.batches[i]);
  }
  if (batches == 0) return;
  for (int i = 0; i < count; ++i) weights += products[i].columns * products[i].depth;
  int64_t threads = threads_for_product(tokens, batches, weights);

  int64_t widths[kMaxSlices], first_block[kMaxSlices + 1] = {};
  for (int i = 0; i < count; ++i) {
    widths[i] = block_width(products[i], batches, threads);
    first_block[i + 1] = first_block[i] + ceil_div(products[i].columns, widths[i]);
  }
  const int64_t blocks = first_block[count], tasks = all.count * blocks;
  threads = min(threads, max(tasks, 1));
  auto* workspaces =
      static_cast<Workspace*>(packs ? context.scratch(threads * sizeof(Workspace)) : nullptr);

  int64_t next = 0;
  parallel_for(threads, kGrain, [&](int64_t thread) {
    for (int64_t task; (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < tasks;) {
      const LoraBatch& batch = all.batches[task / blocks];
      if (!has_adapter(batch)) continue;
      const int64_t block = task % blocks;
      int i = 0;
      while (block >= first_block[i + 1]) ++i;
      const int64_t column = (block - first_block[i]) * widths[i];
      multiply(products[i], batch, column, min(widths[i], products[i].columns - column),
               packs ? workspaces + thread : nullptr);
    }
  });
}

namespace {

Product product_of(const ShrinkArgs& args, const LoraSlice& slice) {
  return {slice.full,       slice.low_rank,     slice.weights, slice.adapter_stride,
          slice.row_stride, slice.rank,         slice.width,   args.type,
          args.type,        args.low_rank_type, args.scale,    false};
}

Product product_of(const ExpandArgs& args, const LoraSlice& slice) {
  return {slice.low_rank,   slice.full,  slice.weights, slice.adapter_stride,
          slice.row_stride, slice.width, slice.rank,    args.low_rank_type,
          args.type,        args.type,   1.0f,          args.accumulate};
}

template <class Args>
void multiply_slices(const Args& args, const LoraBatches& batches, Context& context) {
  Product products[kMaxSlices];
  for (int i = 0; i < args.slice_count; ++i) products[i] = product_of(args, args.slices[i]);
  multiply_all(products, args.slice_count, batches, context);
}

void clear_low_rank(const ShrinkArgs& args, const LoraBatch& batch) {
  with_type(args.low_rank_type, [&](auto element) {
    for (const LoraSlice* slice = args.slices; slice < args.slices + args.slice_count; ++slice) {
      for (int64_t i = 0; i < batch.size; ++i) {
        __builtin_memset(row_of<decltype(element)>(slice->low_rank, batch.tokens[i].row), 0,
                         slice->rank * sizeof(element));
      }
    }
  });
}

}  // namespace

template <>
void run(const ShrinkArgs& args, Context& context) {
  const LoraBatches all = make_batches(args.rows, context);
  for (int64_t i = 0; i < all.count; ++i) {
    if (!has_adapter(all.batches[i])) clear_low_rank(args, all.batches[i]);
  }
  multiply_slices(args, all, context);
}

template <>
void run(const ExpandArgs& args, Context& context) {
  multiply_slices(args, make_batches(args.rows, context), context);
}

template <>
void run(const AddLoraArgs& args, Context& context) {
  const LoraBatches all = make_batches(args.shrink.rows, context);
  multiply_slices(args.shrink, all, context);
  multiply_slices(args.expand, all, context);
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA

LLM_KERNELS_LAUNCH(ShrinkArgs)
LLM_KERNELS_LAUNCH(ExpandArgs)
LLM_KERNELS_LAUNCH(AddLoraArgs)
