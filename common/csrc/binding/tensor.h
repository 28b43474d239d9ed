// A tensor argument: its metadata, read once, and the vocabulary of checks on it.
// kernels_common/_checks.py has the same vocabulary, with the same text.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>

#include "binding/message.h"
#include "binding/overlap.h"
#include "launch/types.h"

struct AtenTensorOpaque;

namespace llm_kernels::binding {

enum class Dtype : uint8_t {
  float16,
  bfloat16,
  float32,
  int32,
  int64,
  uint32,
  boolean,
  float8_e4m3fn,
  float8_e4m3fnuz,
  other,
};

// An optional argument that was left out is false, and its views have null data.
class Tensor {
 public:
  explicit operator bool() const { return defined_; }

  int64_t dim() const { return dim_; }
  int64_t numel() const { return numel_; }
  bool empty() const { return numel_ == 0; }
  Dtype dtype() const { return dtype_; }
  Numbers shape() const { return {sizes_, static_cast<size_t>(dim_)}; }
  std::string name() const;

  // A negative dimension counts from the end.
  int64_t size(int64_t d) const { return sizes_[d < 0 ? d + dim_ : d]; }
  int64_t stride(int64_t d) const { return strides_[d < 0 ? d + dim_ : d]; }

  // Checks.

  [[noreturn, gnu::cold]] void refuse(Text expectation, Text got) const;
  [[noreturn, gnu::cold]] void refuse_shape(Text expectation) const;
  [[noreturn, gnu::cold]] void refuse_strides(Text expectation) const;

  void expect_dtype(std::initializer_list<Dtype> dtypes) const {
    for (const Dtype dtype : dtypes) {
      if (dtype == dtype_) return;
    }
    refuse_dtype(dtypes);
  }
  void expect_dtype(Dtype dtype) const { expect_dtype({dtype, dtype}); }
  void expect_float() const { expect_dtype({Dtype::float16, Dtype::bfloat16, Dtype::float32}); }
  void expect_index() const { expect_dtype({Dtype::int32, Dtype::int64}); }
  // uint32 is taken for int32, so that all ones means -1.
  void expect_expert_ids() const { expect_dtype({Dtype::int32, Dtype::int64, Dtype::uint32}); }
  void expect_dtype_of(const Tensor& other) const;

  void expect_dims(int64_t least, int64_t most, const char* pattern) const {
    if (dim_ < least || dim_ > most) refuse_shape({"have shape ", pattern});
  }
  void expect_shape(std::initializer_list<int64_t> sizes) const;
  void expect_count(int64_t count, int64_t low, int64_t high, const char* noun) const;
  void expect_one_element() const;
  void expect_rows() const;  // the last dimension's elements are adjacent
  void expect_matrix(int64_t rows, int64_t columns) const {
    expect_shape({rows, columns});
    expect_rows();
  }
  void expect_float_rows() const {
    expect_float();
    expect_dims(1, 4, "[..., hidden] of 1 to 4 dimensions");
    expect_rows();
  }
  void expect_rows_like(const Tensor& other, int64_t width) const;  // in dtype and outer sizes

  // Says that this output may be `input`, element for element.
  void may_be(const Tensor& input) { may_be_ = &input; }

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
    if (dtype_ == Dtype::float32) return Float::f32;
    return dtype_ == Dtype::float16 ? Float::f16 : Float::bf16;
  }
  Matrix matrix(int64_t first_column = 0) const {
    return defined_ ? Matrix{data(first_column), stride(0)} : Matrix{};
  }
  template <class T>
  Strided<T> strided() const {
    return defined_ ? Strided<T>{data<T>(), stride(0)} : Strided<T>{};
  }
  Indices indices() const {
    return defined_ ? Indices{data(), stride(0), dtype_ == Dtype::int64} : Indices{};
  }
  // A 1-D tensor is a table of one row.
  IndexTable index_table() const {
    if (!defined_) return {};
    return {data(), dim_ == 2 ? stride(0) : 0, stride(-1), dtype_ == Dtype::int64};
  }

  // Fills it through torch, for the results of a call that has nothing to launch.
  void fill(double value) const;

 private:
  friend class Call;

  void read(AtenTensorOpaque* handle) noexcept;
  void release() noexcept;
  bool read_footprint();  // false if the op touches none of it
  std::string device_name() const;
  [[noreturn, gnu::cold]] void refuse_dtype(std::initializer_list<Dtype> dtypes) const;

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
  int32_t torch_dtype_, device_type_, device_index_;
  Dtype dtype_;

  int64_t first_column_, columns_;  // the latter is -1 for all
  const Tensor* may_be_;
  Footprint footprint_;
  bool touched_;
};

// Whether `whole` splits evenly into `parts`. Only nothing splits into no parts.
inline bool divides(int64_t parts, int64_t whole) {
  return parts > 0 ? whole % parts == 0 : whole == 0;
}

}  // namespace llm_kernels::binding
