// The seam between the binding and the kernels: plain data, no torch header, no vendor header.
//
// The binding has checked every args struct before launch() sees it: shapes agree, outputs overlap
// nothing they may not, and there is at least one element to write. It has not looked at values, so
// a kernel must distrust every index. Strides count elements, and may be 0 on an input.
//
// For each struct a backend may define either or both of these, which are tried in this order:
//
//   bool launch_tuned(const Args&, Context&);  // may decline, before it launches anything
//   void launch(const Args&, Context&);        // takes every call
//
// Each header ends in the bind() of its ops, which fills the struct from a checked call that has an
// element to write. Only the binding sees that part.
#pragma once

#include <cstddef>
#include <cstdint>

namespace llm_kernels {

enum class Float : int32_t { f16, bf16, f32 };

constexpr int size_of(Float type) { return type == Float::f32 ? 4 : 2; }

// Rows whose elements are adjacent.
struct Matrix {
  void* data;
  int64_t stride;
};

// The up to three outer dimensions of a tensor of rows, outermost first. Dimensions that merge in
// every tensor of a call are merged, so `middle` and `inner` are usually 1.
struct Outer {
  int64_t rows;  // in all
  int64_t middle, inner;
};

// Rows whose elements are adjacent, with a stride for each dimension of an Outer.
struct Rows {
  void* data;
  int64_t outer_stride, middle_stride, inner_stride;
};

// A strided vector. An optional argument that was left out has null data.
template <class T>
struct Strided {
  T* data;
  int64_t stride;
};

// A strided vector of int32, or of int64 when `wide`. Left out, it has null data.
struct Indices {
  void* data;
  int64_t stride;
  bool wide;
};

// A table of int32 or int64 with any two strides. Left out, it has null data.
struct IndexTable {
  void* data;
  int64_t row_stride, column_stride;
  bool wide;
};

// Where one call runs. The binding has made `device` current.
class Context {
 public:
  int32_t device = 0;
  void* stream = nullptr;
  bool early_launch = true;      // whether a kernel may overlap the one before it, or the one after
  bool batch_invariant = false;  // whether a token's bits must not depend on the rest of the call

  // Uninitialised device memory from torch's allocator, aligned to at least 64 bytes and good for
  // all work that this call puts on `stream`. Call it from the thread that called launch().
  virtual void* scratch(size_t bytes) = 0;

 protected:
  ~Context() = default;
};

}  // namespace llm_kernels
