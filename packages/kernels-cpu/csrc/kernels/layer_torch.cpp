// One expert at a time: its tokens are gathered, and its weights are decoded and multiplied a slab
// of rows at a time. Each step has all threads.
#include "kernels/layer_torch.h"

#include "dispatch.h"
#include "kernels/layer_input.h"
#include "kernels/panel.h"
#include "threads.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {
namespace {

// Tokens from which torch wins, with the copies and the decoding (Zen 5).
constexpr int64_t kMinPlainTokens = 12, kMinDecodedTokens = 24;

// Weights of a slab for each thread, which a share of the L3 cache holds.
constexpr int64_t kSlabWeights = 1 << 21;

void gather(const Matrix& to, const LinearArgs& layer, const LoraBatch& group, int64_t k) {
  const int64_t columns = layer.weight.columns;
  parallel_for(group.size, columns, [&](int64_t i) {
    float widened[kPanelDepth];
    for (int64_t first = 0; first < columns; first += kPanelDepth) {
      const int64_t size = min(kPanelDepth, columns - first);
      widen_input(widened, layer, group.tokens->adapter, group.tokens[i].row / k, first, size);
      BF16* row = row_of<BF16>(to, i) + first;
      for_lanes(size, [&](int64_t j, auto count) { store(row + j, load(widened + j), count); });
    }
  });
}

// Some of an expert's rows, as a plain weight. Unless they are plain already, they go to `memory`.
Weight slab_of(const Weight& weight, int64_t expert, int64_t first, int64_t rows,
               const Matrix& memory) {
  Weight slab = {};
  slab.experts = 1;
  slab.rows = rows;
  slab.columns = weight.columns;
  if (weight.format == WeightFormat::plain) {
    slab.codes = static_cast<const char*>(weight.codes) + expert * weight.expert_bytes +
                 first * weight.row_bytes;
    slab.row_bytes = weight.row_bytes;
    return slab;
  }
  slab.codes = memory.data;
  slab.row_bytes = memory.stride * sizeof(BF16);
  parallel_for(rows / kPanelRows, kPanelRows * weight.columns, [&](int64_t i) {
    for (int64_t column = 0; column < weight.columns; column += kPanelDepth) {
      decode_to_bf16({weight, Float::bf16, expert, first + i * kPanelRows, column},
                     {row_of<BF16>(memory, i * kPanelRows) + column, memory.stride});
    }
  });
  return slab;
}

}  // namespace

// An fp8 weight's values do not fit bf16.
bool suits_torch(const LinearArgs& layer, const LoraBatch& batch, const Context& context) {
  const bool plain = layer.weight.format == WeightFormat::plain;
  const int64_t min_tokens = multiplies_pairs(layer) ? kMinTokensToBeatPairs
                             : plain                 ? kMinPlainTokens
                                                     : kMinDecodedTokens;
  return layer.type == Float::bf16 && !layer.weight.is_fp8() && layer.weight.columns > 0 &&
         batch.group_size >= min_tokens && !context.batch_invariant && has_bf16_products();
}

void multiply_with_torch(const LinearArgs& layer, int64_t bias_stride, const Routes& routes,
                         Context& context) {
  const Weight& weight = layer.weight;
  const LoraBatch *const batches = routes.batches.batches, *const end =
                                                               batches + routes.batches.count;
  int64_t max_tokens = 0;
  for (const LoraBatch* batch = batches; batch < end; ++batch) {
    if (suits_torch(layer, *batch, context)) max_tokens = max(max_tokens, batch->group_size);
  }
  if (max_tokens == 0) return;

  const int64_t wanted = ceil_div(kSlabWeights * thread_count(), weight.columns);
  const int64_t height = round_up(ceil_div(weight.rows, ceil_div(weight.rows, wanted)), kPanelRows);
  const Matrix input = scratch_matrix(max_tokens, weight.columns, sizeof(BF16), context);
  const Matrix decoded =
      scratch_matrix(weight.is_4_bit() ? height : 0, weight.columns, sizeof(BF16), context);
  void* const results = context.scratch(max_tokens * height * sizeof(BF16));

  for (const LoraBatch* batch = batches; batch < end; ++batch) {
    const int64_t expert = batch->tokens->adapter;
    const bool is_first = batch == batches || batch[-1].tokens->adapter != expert;
    if (!is_first || !suits_torch(layer, *batch, context)) continue;
    const LoraBatch group = {batch->tokens, batch->group_size, batch->group_size};
    gather(input, layer, group, routes.k);
    for (int64_t first = 0; first < weight.rows; first += height) {
      const int64_t rows = min(height, weight.rows - first);
      const Matrix out = {results, rows};
      const BF16* bias = static_cast<const BF16*>(layer.bias);
      if (bias) bias += expert * bias_stride + first;
      const Weight slab = slab_of(weight, expert, first, rows, decoded);
      torch_linear({out, input, false, {}, slab, bias, Gate::none, group.size, Float::bf16},
                   context);
      parallel_for(group.size, rows, [&](int64_t i) {
        __builtin_memcpy(row_of<BF16>(layer.out, group.tokens[i].row) + first, row_of<BF16>(out, i),
                         rows * sizeof(BF16));
      });
    }
  }
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
