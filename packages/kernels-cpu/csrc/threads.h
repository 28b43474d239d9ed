// Loops on torch's thread pool. Kernels split only work whose bits do not depend on the split.
#pragma once

#include "scalar.h"

namespace llm_kernels::cpu {

// Elements that pay for a thread: fp8 quantises this many in 10 us on a Zen 4 core.
constexpr int64_t kGrain = 32768;

// The widest tile, which bounds the buffers that kernels keep on the stack.
constexpr int64_t kTileColumns = 4096;

constexpr int64_t kCacheLine = 64;

int64_t thread_count();

// Multiply-adds that pay for a thread: about 6 us on a Zen 4 core.
constexpr int64_t kWorkPerThread = 1 << 18;

// Reading a weight costs about as much as using it for this many tokens.
constexpr int64_t kWeightCost = 3;

// For `tokens` in all, where each of `batches` reads `weights` of its own.
static inline int64_t threads_for_product(int64_t tokens, int64_t batches, int64_t weights) {
  const int64_t work = (tokens + kWeightCost * batches) * weights;
  return min(max(work / kWorkPerThread, 1), thread_count());
}

void run_on_pool(int64_t count, int64_t grain, void (*body)(int64_t, int64_t, void*), void* state);

// Calls body(i) for each i in [0, count), where one call handles about `cost` elements.
template <class Body>
static void parallel_for(int64_t count, int64_t cost, Body body) {
  const auto range = [](int64_t begin, int64_t end, void* state) {
    for (int64_t i = begin; i < end; ++i) (*static_cast<Body*>(state))(i);
  };
  run_on_pool(count, ceil_div(kGrain, max(cost, 1)), range, &body);
}

// The same with body(i, memory), where each thread has `bytes` of memory to itself.
template <class Body>
static void parallel_with_scratch(int64_t count, int64_t cost, int64_t bytes, Context& context,
                                  Body body) {
  const int64_t share = max(ceil_div(count, thread_count()), ceil_div(kGrain, max(cost, 1)));
  const int64_t threads = ceil_div(count, share), stride = round_up(bytes, kCacheLine);
  char* memory = static_cast<char*>(context.scratch(threads * stride));
  parallel_for(threads, kGrain, [&](int64_t thread) {
    const int64_t end = min((thread + 1) * share, count);
    for (int64_t i = thread * share; i < end; ++i) body(i, memory + thread * stride);
  });
}

struct Tile {
  int64_t first_row, end_row;
  int64_t first_column, columns;
};

// Covers a matrix with tiles, so that one long row threads as well as many short ones.
// One element costs as much as `cost` streamed ones.
template <class Body>
static void parallel_tiles(int64_t rows, int64_t columns, int64_t cost, Body body) {
  if (rows == 0 || columns == 0) return;
  const int64_t width = min(columns, kTileColumns), across = ceil_div(columns, width);
  const int64_t height = min(rows, ceil_div(kGrain, width * cost));
  parallel_for(ceil_div(rows, height) * across, height * width * cost, [&](int64_t i) {
    const int64_t row = i / across * height, column = i % across * width;
    body(Tile{row, min(row + height, rows), column, min(width, columns - column)});
  });
}

}  // namespace llm_kernels::cpu
