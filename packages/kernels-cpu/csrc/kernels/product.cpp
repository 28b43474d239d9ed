#include "kernels/product.h"

#include "simd/operands.h"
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

// Finishes `width` columns from `column` for some rows, whose sums lie `stride` apart.
template <class Operands, class Width>
[[gnu::noinline]] void write_rows(const Block& block, int64_t first_row, int64_t rows,
                                  int64_t column, Width width, const float* sums, int64_t stride) {
  with_type(block.out_type, [&](auto element) {
    const Matrix outs = block.out;
    const LoraToken* tokens = block.tokens + first_row;
    const int64_t first = block.first_column + column;
    const auto write = [=, scale = block.scale](auto finish) {
      for (int64_t row = 0; row < rows; ++row) {
        auto* out = row_of<decltype(element)>(outs, tokens[row].row) + first;
        for_lanes(width, [=](int64_t i, auto count) {
          const F32 v = load(sums + row * stride + i) * scale;
          Operands::write(out + i, finish(v, out + i, count), count);
        });
      }
    };
    if (!block.accumulate) return write([](F32 v, auto*, auto) { return v; });
    write([](F32 v, auto* out, auto count) { return v + load(out, count); });
  });
}

// Few tokens: dot products straight from the weights, kLanes columns at a time.
template <class Input, class Weight>
void multiply_directly(const Block& block) {
  float sums[(kMinPackedTokens - 1) * kMaxColumns];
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
#pragma GCC unroll 16
        for (int j = 0; j < kLanes; ++j) {
          dots[j] = multiply_add(x, load(weights.rows[j] + i, count), dots[j]);
        }
      });
      store(sums + row * kMaxColumns + column, sum_each(dots));
    }
  }
  write_rows<Singles>(block, 0, block.rows, 0, block.width, sums, kMaxColumns);
}

// The vectors of the panel that starts at `column`. Only the last has fewer than kTileVectors.
int64_t vectors_at(const Block& block, int64_t column) {
  return min(ceil_div(block.width - column, kLanes), kTileVectors);
}

// Lays `depth` lanes of each column's weights out as [panel][depth][the panel's columns].
template <class Operands, class T>
void pack(const Block& block, int64_t first, int64_t depth, float* packed) {
  for (int64_t column = 0; column < block.width; column += kLanes) {
    const WeightRows<T> weights(block, column);
    const int64_t panel = column / kPanel * kPanel, stride = vectors_at(block, panel) * kLanes;
    float* to = packed + panel * depth + (column - panel);
    for_lanes(depth, [&](int64_t i, auto count) __attribute__((always_inline)) {
      F32 square[kLanes];
#pragma GCC unroll 16
      for (int j = 0; j < kLanes; ++j) {
        square[j] = Operands::read(weights.rows[j] + (first + i) * Operands::kPerLane, count);
      }
      transpose(square);
#pragma GCC unroll 16
      for (int j = 0; j < kLanes; ++j) {
        if (j < count) store(to + (i + j) * stride, square[j]);
      }
    });
  }
}

// Memory that the next tile of tokens needs. Tokens lie too far apart for the processor to foresee
// it, so the tile loop asks for it, `stride` bytes of each row at a time.
struct Lookahead {
  const char* rows[kTileRows];
  int64_t bytes, stride, due, done;

  void step() {
    for (due = min(due + stride, bytes); done < due; done += kCacheLine) {
#pragma GCC unroll 6
      for (const char* row : rows) __builtin_prefetch(row + done, 0, 2);
    }
  }
};

// The tile loop takes a step after this many lanes of depth.
constexpr int64_t kLanesPerStep = 16;

Lookahead look_at(const Block& block, const Matrix& matrix, Float type, int64_t slots,
                  int64_t first_row, int64_t column, int64_t size, int64_t steps) {
  Lookahead ahead = {};
  with_type(type, [&](auto element) {
    for (int i = 0; i < kTileRows; ++i) {
      const int64_t row = block.tokens[min(first_row + i, block.rows - 1)].row / slots;
      ahead.rows[i] = reinterpret_cast<char*>(row_of<decltype(element)>(matrix, row) + column);
    }
    ahead.bytes = size * sizeof(element);
  });
  ahead.stride = ceil_div(ahead.bytes, max(steps, 1));
  return ahead;
}

// Up to kTileRows tokens by `depth` lanes.
struct Inputs {
  const char* rows[kTileRows];
  int64_t depth;
};

// sums[kRows][kPanel] (+)= inputs @ weights, in the first kVectors of each row.
template <class Operands, int kRows, int kVectors>
[[gnu::noinline]] void multiply_tile(const Inputs& inputs, const float* weights, float* sums,
                                     bool add, Lookahead& ahead) {
  const auto for_tile = [](auto body) __attribute__((always_inline)) {
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) body(i / kVectors, i % kVectors);
  };
  F32 dots[kRows][kVectors] = {};
  for (int64_t i = 0, depth = inputs.depth; i < depth;) {
    ahead.step();
    for (const int64_t end = min(i + kLanesPerStep, depth); i < end; ++i) {
      for_tile([&](int row, int v) {
        const F32 x = splat(load_bits<float>(inputs.rows[row] + i * sizeof(float)));
        dots[row][v] = Operands::multiply_add(x, load(weights + v * kLanes), dots[row][v]);
      });
      weights += kVectors * kLanes;
    }
  }
  const auto at = [=](int row, int v) { return sums + row * kPanel + v * kLanes; };
  if (add) for_tile([&](int row, int v) { dots[row][v] += load(at(row, v)); });
  for_tile([&](int row, int v) { store(at(row, v), dots[row][v]); });
}

// The lanes from `first` of some rows. Those that hold operands already are read where they lie.
template <class Operands, class T>
Inputs read_inputs(const Block& block, int64_t first_row, int64_t rows, int64_t first,
                   int64_t depth, Workspace& work) {
  constexpr bool kInPlace = sizeof(T) * Operands::kPerLane == sizeof(float);
  Inputs inputs = {{}, depth};
  for (int64_t i = 0; i < rows; ++i) {
    const T* row = row_of<T>(block.input, block.input_row(first_row + i));
    row += first * Operands::kPerLane;
    float* copy = work.inputs + i * kMaxDepth;
    if (!kInPlace) read_operands<Operands>(copy, row, depth);
    inputs.rows[i] = kInPlace ? reinterpret_cast<const char*>(row) : reinterpret_cast<char*>(copy);
  }
  return inputs;
}

// Many tokens: the weights are converted and transposed once, kMaxDepth lanes deep, and every
// kTileRows tokens then pass over them. A deeper product keeps the sums of all rows between passes.
template <class Operands, class Weight>
void multiply_packed(const Block& block, Workspace& work) {
  constexpr int kPerLane = Operands::kPerLane;
  const int64_t lanes = block.depth / kPerLane, panels = ceil_div(block.width, kPanel);
  const auto read =
      block.input_type == Float::f32 ? read_inputs<Operands, float> : read_inputs<Operands, Weight>;
  int64_t first = 0;
  do {
    const int64_t depth = min(kMaxDepth, lanes - first);
    const int64_t steps = panels * ceil_div(depth, kLanesPerStep);
    pack<Operands, Weight>(block, first, depth, work.weights);
    for (int64_t row = 0; row < block.rows; row += kTileRows) {
      const int64_t rows = min(kTileRows, block.rows - row), next = row + rows;
      const Inputs inputs = read(block, row, rows, first, depth, work);
      Lookahead ahead = block.depth > block.columns
                            ? look_at(block, block.input, block.input_type, block.slots, next,
                                      first * kPerLane, depth * kPerLane, steps)
                            : look_at(block, block.out, block.out_type, 1, next, block.first_column,
                                      block.width, steps);
      for (int64_t column = 0; column < block.width; column += kPanel) {
        float* sums = work.sums + (lanes > kMaxDepth ? column * kMaxRows + row * kPanel : 0);
        with_size<kTileRows>(rows, [&](auto height) {
          with_size<kTileVectors>(vectors_at(block, column), [&](auto vectors) {
            multiply_tile<Operands, decltype(height)::value, decltype(vectors)::value>(
                inputs, work.weights + column * depth, sums, first > 0, ahead);
          });
        });
        if (first + depth < lanes) continue;
        const auto write = [&](auto width) {
          write_rows<Operands>(block, row, rows, column, width, sums, kPanel);
        };
        column + kPanel <= block.width ? write(Constant<kPanel>{}) : write(block.width - column);
      }
    }
    first += depth;
  } while (first < lanes);
}

}  // namespace

void multiply(const Product& product, const LoraBatch& batch, int64_t first_column, int64_t columns,
              Workspace* workspace) {
  const int64_t adapter = batch.tokens->adapter / product.experts;
  const int64_t expert = batch.tokens->adapter % product.experts;
  const int64_t first_weight = adapter * product.adapter_stride + expert * product.expert_stride +
                               first_column * product.row_stride;
  const Block block = {product, batch.tokens, batch.size, first_column, columns, first_weight};
  if (is_packed(batch) && takes_pairs(block.weight_type, block.depth)) {
    return multiply_packed<Pairs, BF16>(block, *workspace);
  }
  with_type(block.weight_type, [&](auto element) {
    using T = decltype(element);
    if (is_packed(batch)) return multiply_packed<Singles, T>(block, *workspace);
    if (block.input_type == Float::f32) return multiply_directly<float, T>(block);
    multiply_directly<T, T>(block);
  });
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
