// Scalar helpers. They are static, so that each instruction set has copies of its own.
#pragma once

#include "launch/types.h"

namespace llm_kernels::cpu {

static constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static constexpr int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class T>
static T* row_of(const Matrix& matrix, int64_t row) {
  return static_cast<T*>(matrix.data) + row * matrix.stride;
}

template <class T>
static T* row_of(const Rows& rows, const Outer& outer, int64_t row) {
  T* data = static_cast<T*>(rows.data);
  if (outer.middle == 1) return data + row * rows.outer_stride;
  const int64_t above = row / outer.inner;
  return data + above / outer.middle * rows.outer_stride +
         above % outer.middle * rows.middle_stride + row % outer.inner * rows.inner_stride;
}

// Its elements have `size` bytes.
static inline Matrix scratch_matrix(int64_t rows, int64_t columns, int64_t size, Context& context) {
  return {context.scratch(rows * columns * size), columns};
}

static inline int64_t read_index(const void* data, int64_t offset, bool wide) {
  return wide ? static_cast<const int64_t*>(data)[offset]
              : static_cast<const int32_t*>(data)[offset];
}

static inline int64_t index_at(const Indices& indices, int64_t i) {
  return read_index(indices.data, i * indices.stride, indices.wide);
}

static inline int64_t index_at(const IndexTable& table, int64_t row, int64_t column) {
  return read_index(table.data, row * table.row_stride + column * table.column_stride, table.wide);
}

static constexpr bool in_range(int64_t index, int64_t size) { return index >= 0 && index < size; }

}  // namespace llm_kernels::cpu
