// From a thread to its place in a tensor, and from an index tensor to a number.
#pragma once

#include "portable/early_launch.h"

namespace llm_kernels {

template <class T>
struct Quotient {
  T whole, rest;
};

// Division by a positive number that the host knows, as a multiplication and a shift.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value) : value_(value) {
    const int64_t capped = min(value, kLimit);  // whatever is below the limit then gives 0
    shift_ = 31 + ceil_log2(capped);
    magic_ = uint32_t(ceil_div(int64_t{1} << shift_, capped));
  }

  constexpr int64_t value() const { return value_; }

  DEVICE Quotient<int32_t> divide(int32_t n) const {
    const uint32_t whole = uint32_t(uint64_t(uint32_t(n)) * magic_ >> shift_);
    return {int32_t(whole), int32_t(n - whole * uint32_t(value_))};
  }

  DEVICE Quotient<int64_t> divide(int64_t n) const {
    if (n >= kLimit) return {n / value_, n % value_};
    const Quotient<int32_t> small = divide(int32_t(n));
    return {small.whole, small.rest};
  }

 private:
  static constexpr int64_t kLimit = int64_t{1} << 31;
  int64_t value_;
  uint32_t magic_, shift_;
};

// Spreads rows of items over blocks. Adjacent threads take adjacent items; short rows share a
// block, and long ones take several. A thread has `depth` items of one row, span() apart.
class RowGrid {
 public:
  struct Place {
    int64_t row, item;
  };

  RowGrid(int64_t rows, int64_t items, int threads, int depth = 1)
      : rows(rows), items(items), threads(threads) {
    const int64_t wanted = ceil_div(items, depth);
    span_log_ = min(ceil_log2(wanted), ceil_log2(threads));
    // A narrower span idles fewer threads at the end of a row.
    while (span() > 32 && rows > 1 && round_up(wanted, span()) > wanted + wanted / 8) --span_log_;
    block_rows_ = threads >> span_log_;
    tile_items_ = span() * depth;
    tiles_ = Divisor(ceil_div(items, tile_items_));
  }

  int64_t blocks() const { return ceil_div(rows, block_rows_) * tiles_.value(); }
  constexpr int span() const { return 1 << span_log_; }

  DEVICE Place place(int block) const {
    const auto [group, tile] = tiles_.divide(block);
    return {int64_t{group} * block_rows_ + (device::thread() >> span_log_),
            int64_t{tile} * tile_items_ + (device::thread() & (span() - 1))};
  }

  DEVICE bool holds(int64_t row, int64_t item) const { return row < rows && item < items; }

  int64_t rows, items;
  int threads;  // a power of two

 private:
  int span_log_, block_rows_, tile_items_;
  Divisor tiles_;
};

// From the number of a row to its place among the outer dimensions.
class RowFinder {
 public:
  struct Place {
    int64_t outer, middle, inner;

    template <class T>
    DEVICE T* in(const Rows& rows) const {
      int64_t offset = outer * rows.outer_stride;
      if (middle | inner) offset += middle * rows.middle_stride + inner * rows.inner_stride;
      return static_cast<T*>(rows.data) + offset;
    }
  };

  RowFinder() = default;
  explicit RowFinder(const Outer& outer)
      : middle_(outer.middle), inner_(outer.inner), flat_(outer.middle * outer.inner == 1) {}

  DEVICE Place find(int64_t row) const {
    if (flat_) return {row, 0, 0};
    const auto [rest, inner] = inner_.divide(row);
    const auto [outer, middle] = middle_.divide(rest);
    return {outer, middle, inner};
  }

 private:
  Divisor middle_, inner_;
  bool flat_;
};

// Launches a kernel that has a RowGrid named `grid`.
template <class RowKernel>
void launch_rows(const RowKernel& kernel, Context& context) {
  device::launch(kernel, kernel.grid.blocks(), kernel.grid.threads, context);
}

// One int32 or int64 in memory.
struct IndexEntry {
  const int32_t* words;
  bool wide;

  // Loads the halves of an int64 apart, since a branch on `wide` would keep a batch of these loads
  // from overlapping.
  DEVICE int64_t read() const {
    const int32_t low = words[0];
    int32_t high = 0;
    if (wide) high = words[1];
    return int64_t(uint64_t(uint32_t(high | (wide ? 0 : low >> 31))) << 32 | uint32_t(low));
  }
};

DEVICE IndexEntry entry(const Indices& indices, int64_t i) {
  const int64_t stride = indices.wide ? 2 * indices.stride : indices.stride;
  return {static_cast<const int32_t*>(indices.data) + i * stride, indices.wide};
}

DEVICE IndexEntry entry(const IndexTable& table, int64_t row, int64_t column) {
  const int64_t offset = row * table.row_stride + column * table.column_stride;
  return {static_cast<const int32_t*>(table.data) + (offset << int(table.wide)), table.wide};
}

DEVICE int64_t read(const Indices& indices, int64_t i) { return entry(indices, i).read(); }

DEVICE bool in_range(int64_t index, int64_t size) { return uint64_t(index) < uint64_t(size); }

// `index` if it lies in [0, size), and otherwise -1.
DEVICE int32_t or_none(int64_t index, int32_t size) {
  return in_range(index, size) ? int32_t(index) : -1;
}

}  // namespace llm_kernels
