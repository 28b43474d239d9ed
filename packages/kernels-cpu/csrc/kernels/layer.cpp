// A task is one batch of an expert's tokens times one block of its rows. It widens the tokens to
// fp32 in the thread's own memory, and walks the block a panel at a time. Tasks differ in size, so
// threads draw them from a shared counter.
#include "kernels/layer.h"

#include "kernels/layer_input.h"
#include "kernels/layer_torch.h"
#include "kernels/panel.h"
#include "threads.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {
namespace {

// Limits of a task, which keep a Workspace within an L2 cache of 512 KB.
constexpr int64_t kBatchTokens = 96, kBlockRows = 256;

// Enough for the threads to finish together, though one of them starts late.
constexpr int64_t kTasksPerThread = 4;

struct alignas(kCacheLine) Workspace {
  float inputs[kBatchTokens * kPanelDepth];
  float sums[kBatchTokens * kBlockRows];
};

// One thread's share of a layer.
class Worker {
 public:
  Worker(const LinearArgs& layer, int64_t bias_stride, int64_t k, Workspace& work)
      : layer_(layer), bias_stride_(bias_stride), k_(k), work_(work) {}

  void run(const LoraBatch& batch, int64_t first_row, int64_t rows) {
    Weight weight = layer_.weight;
    const bool pairs = multiplies_pairs(layer_);
    if (pairs) weight.columns /= 2;
    const int64_t expert = batch.tokens->adapter;
    const TokenRows sums = {work_.sums, round_up(rows, kPanelRows)};
    __builtin_memset(sums.data, 0, batch.size * sums.stride * sizeof(float));

    // Under batch invariance, no group counts as small.
    const bool folds = weight.format == WeightFormat::int4 && batch.group_size <= kMaxFoldedTokens;
    const auto multiply_panel = folds ? multiply_folded : pairs ? multiply_pairs : multiply;

    // As many columns as fit. For few tokens that is all, so the weights are read in their order.
    const int64_t input_rows = folds ? 2 * batch.size : batch.size;
    const int64_t span =
        min(kBatchTokens / input_rows * kPanelDepth, round_up(weight.columns, kRun));
    const TokenRows inputs = {work_.inputs, span};
    for (int64_t first = 0; first < weight.columns; first += span) {
      const int64_t size = min(span, weight.columns - first);
      if (size < weight.columns || widened_ != &batch) {
        for (int64_t i = 0; i < batch.size; ++i) {
          const int64_t token = batch.tokens[i].row / k_;
          if (pairs) {
            copy_pairs(inputs[i], layer_, token, first, size);
          } else {
            widen_input(inputs[i], layer_, expert, token, first, size);
          }
          if (folds) fold_inputs(weight, inputs[i], inputs[batch.size + i], size);
        }
        widened_ = &batch;
      }
      for (int64_t row = 0; row < rows; row += kPanelRows) {
        for (int64_t column = 0; column < size; column += kPanelDepth) {
          multiply_panel(Panel{weight, layer_.type, expert, first_row + row, first + column},
                         batch.size, {inputs.data + column, inputs.stride},
                         {sums.data + row, sums.stride});
        }
      }
    }
    write(batch, first_row, rows, sums);
  }

 private:
  void write(const LoraBatch& batch, int64_t first_row, int64_t rows, TokenRows sums) const {
    with_type(layer_.type, [&](auto element) {
      using T = decltype(element);
      const T* bias = static_cast<const T*>(layer_.bias);
      if (bias) bias += batch.tokens->adapter * bias_stride_ + first_row;
      for (int64_t token = 0; token < batch.size; ++token) {
        T* out = row_of<T>(layer_.out, batch.tokens[token].row) + first_row;
        for_lanes(rows, [=](int64_t i, auto count) {
          const F32 sum = load(sums[token] + i);
          store(out + i, bias ? sum + load(bias + i, count) : sum, count);
        });
      }
    });
  }

  const LinearArgs& layer_;
  const int64_t bias_stride_, k_;
  Workspace& work_;
  const LoraBatch* widened_ = nullptr;  // whose inputs the workspace holds
};

}  // namespace

Routes route(const Indices& ids, int64_t tokens, int64_t k, int64_t experts, Context& context) {
  const LoraRows rows = {tokens * k, experts, ids, {}, 0, false};
  const int64_t even_size = ceil_div(rows.tokens, ceil_div(rows.tokens, kBatchTokens));
  LoraBatches all = batch_by_adapter(rows, experts == 1 ? even_size : kBatchTokens, context);
  for (; all.count > 0 && all.batches->tokens->adapter == kNoAdapter; --all.count) ++all.batches;
  return {all, k};
}

void multiply_layer(LinearArgs layer, int64_t bias_stride, const Routes& routes, Context& context) {
  const Weight& weight = layer.weight;
  const LoraBatches& all = routes.batches;
  if (all.count == 0 || weight.rows == 0) return;
  if (weight.is_fp8() && !layer.quantised && weight.columns > 0) quantise_input(layer, context);

  multiply_with_torch(layer, bias_stride, routes, context);

  const auto is_left = [&](const LoraBatch& batch) { return !suits_torch(layer, batch, context); };
  int64_t batches = 0, tokens = 0;
  for (int64_t i = 0; i < all.count; ++i) {
    if (!is_left(all.batches[i])) continue;
    ++batches;
    tokens += all.batches[i].size;
  }
  if (batches == 0) return;
  const int64_t threads = threads_for_product(tokens, batches, weight.rows * weight.columns);
  const int64_t wanted_blocks = threads == 1 ? 1 : ceil_div(threads * kTasksPerThread, batches);
  const int64_t height =
      min(round_up(ceil_div(weight.rows, wanted_blocks), kPanelRows), kBlockRows);
  const int64_t blocks = ceil_div(weight.rows, height);
  auto* workspaces = static_cast<Workspace*>(context.scratch(threads * sizeof(Workspace)));

  int64_t next = 0;
  parallel_for(threads, kGrain, [&](int64_t thread) {
    Worker worker(layer, bias_stride, routes.k, workspaces[thread]);
    for (int64_t task;
         (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < all.count * blocks;) {
      const int64_t row = task % blocks * height;
      const LoraBatch& batch = all.batches[task / blocks];
      if (is_left(batch)) worker.run(batch, row, min(height, weight.rows - row));
    }
  });
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
