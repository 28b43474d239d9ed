#include "kernels/product.h"

#include "threads.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {
namespace {

struct Block : Product {
  const LoraToken* tokens;
  int64_t rows, first_column, width;
  int64_t first_weight;  // the offset of first_column's weights

  int64_t input_row(int64_t row) const { return tokens[row].row / slots; }
};

// The weights of kLanes columns. Past the block's end the last column repeats, and is never stored.
template <class T>
struct WeightRows {
  const T* rows[kLanes];

  WeightRows(const Block& block, int64_t column) {
    const T* first = static_cast<const T*>(block.weights) + block.first_weight;
    for (int j = 0; j < kLanes; ++j) {
      rows[j] = first + min(column + j, block.width - 1) * block.row_stride;
    }
  }
};

void write_row(const Block& block, int64_t row, const float* sums) {
  with_type(block.out_type, [&](auto element) {
    auto* out = row_of<decltype(element)>(block.out, block.tokens[row].row) + block.first_column;
    const float scale = block.scale;
    const bool accumulate = block.accumulate;
    for_lanes(block.width, [=](int64_t i, auto count) {
      const F32 v = load(sums + i) * scale;
      store(out + i, accumulate ? v + load(out + i, count) : v, count);
    });
  });
}

// Few tokens: dot products straight from the weights, kLanes columns at a time.
template <class Input, class Weight>
void multiply_directly(const Block& block) {
  float sums[kMinPackedTokens - 1][kMaxColumns];
  const Input* inputs[kMinPackedTokens - 1];
  for (int64_t row = 0; row < block.rows; ++row) {
    inputs[row] = row_of<Input>(block.input, block.input_row(row));
  }
  for (int64_t column = 0; column < block.width; column += kLanes) {
    const WeightRows<Weight> weights(block, column);
    for (int64_t row = 0; row < block.rows; ++row) {
      const Input* input = inputs[row];
      F32 dots[kLanes] = {};
      for_lanes(block.depth, [&](int64_t i, auto count) __attribute__((always_inline)) {
        const F32 x = load(input + i, count);
#pragma GCC unroll 8
        for (int j = 0; j < kLanes; ++j) {
          dots[j] = multiply_add(x, load(weights.rows[j] + i, count), dots[j]);
        }
      });
      store(sums[row] + column, sum_each(dots));
    }
  }
  for (int64_t row = 0; row < block.rows; ++row) write_row(block, row, sums[row]);
}

// Lays `depth` weights of each column out as fp32 [panel][depth][kPanel].
template <class T>
void pack(const Block& block, int64_t first, int64_t depth, float* packed) {
  for (int64_t column = 0; column < round_up(block.width, kPanel); column += kLanes) {
    const WeightRows<T> weights(block, column);
    float* to = packed + column / kPanel * kPanel * depth + column % kPanel;
    for_lanes(depth, [&](int64_t i, auto count) __attribute__((always_inline)) {
      F32 square[kLanes];
#pragma GCC unroll 8
      for (int j = 0; j < kLanes; ++j) square[j] = load(weights.rows[j] + first + i, count);
      transpose(square);
      for (int j = 0; j < count; ++j) store(to + (i + j) * kPanel, square[j]);
    });
  }
}

// Memory that will be needed next. Tokens lie too far apart for the processor to foresee it, so the
// tile loop asks for it, a line of each row at a time.
struct Lookahead {
  const char* rows[kTileRows];
  int64_t bytes, done;

  void step() {
    if (done >= bytes) return;
    for (const char* row : rows) __builtin_prefetch(row + done, 0, 2);
    done += kCacheLine;
  }
};

Lookahead look_at(const Block& block, const Matrix& matrix, Float type, int64_t slots,
                  int64_t first_row, int64_t column, int64_t size) {
  Lookahead ahead = {};
  with_type(type, [&](auto element) {
    for (int i = 0; i < kTileRows; ++i) {
      const int64_t row = block.tokens[min(first_row + i, block.rows - 1)].row / slots;
      ahead.rows[i] = reinterpret_cast<char*>(row_of<decltype(element)>(matrix, row) + column);
    }
    ahead.bytes = size * sizeof(element);
  });
  return ahead;
}

// sums[kRows][width] (+)= inputs[kRows][depth] @ packed, where `width` is whole panels.
template <int kRows>
void multiply_tiles(const Workspace& work, int64_t depth, int64_t width, bool add, float* sums,
                    Lookahead& ahead) {
  constexpr int64_t kStepsPerLine = 16;
  const float* weights = work.weights;
  for (int64_t column = 0; column < width; column += kPanel) {
    F32 left[kRows] = {}, right[kRows] = {};
    for (int64_t i = 0; i < depth;) {
      ahead.step();
      for (const int64_t end = min(i + kStepsPerLine, depth); i < end; ++i, weights += kPanel) {
        const F32 low = load(weights), high = load(weights + kLanes);
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row) {
          const F32 x = splat(work.inputs[row * kMaxDepth + i]);
          left[row] = multiply_add(x, low, left[row]);
          right[row] = multiply_add(x, high, right[row]);
        }
      }
    }
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      float* to = sums + row * width + column;
      store(to, add ? left[row] + load(to) : left[row]);
      store(to + kLanes, add ? right[row] + load(to + kLanes) : right[row]);
    }
  }
}

constexpr decltype(&multiply_tiles<1>) kTileKernels[kTileRows] = {
    multiply_tiles<1>, multiply_tiles<2>, multiply_tiles<3>,
    multiply_tiles<4>, multiply_tiles<5>, multiply_tiles<6>};

// Many tokens: the weights are converted and transposed once, kMaxDepth deep, and every kTileRows
// tokens then pass over them. A deeper product keeps the sums of all rows between passes.
void multiply_packed(const Block& block, Workspace& work) {
  const int64_t width = round_up(block.width, kPanel);
  const bool deep = block.depth > kMaxDepth;
  int64_t first = 0;
  do {
    const int64_t depth = min(kMaxDepth, block.depth - first);
    with_type(block.weight_type,
              [&](auto element) { pack<decltype(element)>(block, first, depth, work.weights); });
    for (int64_t row = 0; row < block.rows; row += kTileRows) {
      const int64_t rows = min(kTileRows, block.rows - row);
      for (int64_t i = 0; i < rows; ++i) {
        widen(work.inputs + i * kMaxDepth, block.input, block.input_type, block.input_row(row + i),
              first, depth);
      }
      Lookahead ahead =
          block.depth > block.columns
              ? look_at(block, block.input, block.input_type, block.slots, row + rows, first, depth)
              : look_at(block, block.out, block.out_type, 1, row, block.first_column, block.width);
      float* sums = work.sums + (deep ? row * width : 0);
      kTileKernels[rows - 1](work, depth, width, first > 0, sums, ahead);
      if (first + depth < block.depth) continue;
      for (int64_t i = 0; i < rows; ++i) write_row(block, row + i, sums + i * width);
    }
    first += depth;
  } while (first < block.depth);
}

}  // namespace

void multiply(const Product& product, const LoraBatch& batch, int64_t first_column, int64_t columns,
              Workspace* workspace) {
  const int64_t adapter = batch.tokens->adapter / product.experts;
  const int64_t expert = batch.tokens->adapter % product.experts;
  const int64_t first_weight = adapter * product.adapter_stride + expert * product.expert_stride +
                               first_column * product.row_stride;
  const Block block = {product, batch.tokens, batch.size, first_column, columns, first_weight};
  if (is_packed(batch)) return multiply_packed(block, *workspace);
  with_type(block.weight_type, [&](auto element) {
    using T = decltype(element);
    if (block.input_type == Float::f32) return multiply_directly<float, T>(block);
    multiply_directly<T, T>(block);
  });
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
