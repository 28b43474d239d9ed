// A tensor argument, whose metadata is read once, and what the rules of a signature may ask of it.
// kernels_common/_checks.py has the same in Python.
#pragma once

#include <algorithm>
#include <cstdint>

#include "binding/message.h"
#include "binding/overlap.h"
#include "launch/types.h"

struct AtenTensorOpaque;

namespace llm_kernels::binding {

// An optional argument that was left out is false, and its views have null data.
class Tensor {
 public:
  explicit operator bool() const { return defined_; }

  int64_t dim() const { return dim_; }
  int64_t numel() const { return numel_; }
  bool empty() const { return numel_ == 0; }
  Dtype dtype() const { return dtype_; }
  int64_t item_size() const { return item_size_; }
  Numbers shape() const { return {sizes_, dim_}; }
  Numbers strides() const { return {strides_, dim_}; }
  Piece name() const { return {Piece::kItem, name_, list_index_}; }

  // The shape, less this many dimensions at either end.
  Numbers sizes(int64_t front, int64_t back) const { return {sizes_ + front, dim_ - front - back}; }

  // A negative dimension counts from the end.
  int64_t size(int64_t d) const { return sizes_[d < 0 ? d + dim_ : d]; }
  int64_t stride(int64_t d) const { return strides_[d < 0 ? d + dim_ : d]; }

  // Says that this output may be `input`, element for element.
  void may_be(const Tensor& input) { may_be_ = &input; }

  // Says that this output may be the first columns of another, which is written before it.
  void may_begin(const Tensor& wider) { may_begin_ = &wider; }

  // Says that the op touches only these columns, so that the others may overlap anything.
  void use_columns(int64_t first, int64_t count) {
    first_column_ = first;
    columns_ = count;
  }

  // Views for launch(), once the checks have passed.

  template <class T = void>
  T* data(int64_t offset = 0) const {
    return reinterpret_cast<T*>(data_ + offset * item_size_);
  }
  Float float_type() const {
    if (dtype_ == float32) return Float::f32;
    return dtype_ == float16 ? Float::f16 : Float::bf16;
  }
  Matrix matrix(int64_t first_column = 0) const {
    return defined_ ? Matrix{data(first_column), stride(0)} : Matrix{};
  }
  template <class T>
  Strided<T> strided() const {
    return defined_ ? Strided<T>{data<T>(), stride(0)} : Strided<T>{};
  }
  Indices indices() const {
    return defined_ ? Indices{data(), stride(0), dtype_ == int64} : Indices{};
  }
  // A 1-D tensor is a table of one row.
  IndexTable index_table() const {
    if (!defined_) return {};
    return {data(), dim_ == 2 ? stride(0) : 0, stride(-1), dtype_ == int64};
  }

  // Fills it through torch, for the results of a call that has nothing to launch.
  void fill(double value) const;

 private:
  friend class Call;

  void read(AtenTensorOpaque* handle) noexcept;
  void release() noexcept;
  bool read_footprint();  // false if the op touches none of it
  bool begins(const Tensor& wider) const;
  Piece device_name() const;
  [[noreturn, gnu::cold]] void refuse(Text expectation, Text got) const;

  // No initialisers: a Call holds a pool of these, and sets only those that it uses.
  const char* op_;
  const char* name_;
  int64_t list_index_;  // -1 unless it is an item of a list
  bool required_, written_;
  Tensor* next_;  // the call's next tensor

  AtenTensorOpaque* handle_;
  bool defined_, strided_;
  char* data_;
  const int64_t* sizes_;
  const int64_t* strides_;
  int64_t dim_, numel_, item_size_;
  int32_t device_type_, device_index_;
  Dtype dtype_;

  int64_t first_column_, columns_;  // the latter is -1 for all
  const Tensor *may_be_, *may_begin_;
  Footprint footprint_;
  bool touched_;
};

// Stands for an optional tensor that an op's schema does not have.
inline const Tensor kNone{};

struct TensorList {
  const Tensor& operator[](int64_t i) const { return items[i]; }

  const Tensor* items;
  int64_t count;
};

inline int64_t len(TensorList list) { return list.count; }
inline int64_t len(Numbers sizes) { return sizes.count; }
inline int64_t min(int64_t a, int64_t b) { return std::min(a, b); }
inline int64_t max(int64_t a, int64_t b) { return std::max(a, b); }
inline bool same(Numbers a, Numbers b) { return std::equal(a.data, a.data + a.count, b.data); }
inline Piece leading(Numbers sizes) { return {Piece::kLeading, sizes.data, sizes.count}; }

// A stride, or 0 if no step is ever taken along it: then torch allows any value.
inline int64_t used_stride(const Tensor& tensor, int64_t d) {
  return tensor.empty() || tensor.size(d) == 1 ? 0 : tensor.stride(d);
}

// The sum of the tensors' sizes in one dimension. It saturates.
inline int64_t total(TensorList list, int64_t d) {
  int64_t sum = 0;
  for (int64_t i = 0; i < list.count; ++i) sum += min(list[i].size(d), INT64_MAX - sum);
  return sum;
}

// Whether `whole` splits evenly into `parts`. Only nothing splits into no parts.
inline bool divides(int64_t parts, int64_t whole) {
  return parts > 0 ? whole % parts == 0 : whole == 0;
}

}  // namespace llm_kernels::binding
