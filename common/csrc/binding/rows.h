// The outer dimensions of tensors that differ only in their strides and their widths.
#pragma once

#include <initializer_list>

#include "binding/tensor.h"

namespace llm_kernels::binding {

// Drops the dimensions of size 1, and merges neighbours that every tensor steps through evenly.
// What is left fills an Outer from the outside in: `middle` is 1 only if `inner` is.
class MergedRows {
 public:
  // The first tensor is there, with at most four dimensions. The others may be left out.
  explicit MergedRows(std::initializer_list<const Tensor*> tensors) {
    const Tensor& first = **tensors.begin();
    if (first.empty()) return;  // nothing is launched, and its strides could overflow a product
    for (int64_t d = 0; d < first.dim() - 1; ++d) {
      const int64_t size = first.size(d);
      if (size == 1) continue;
      bool merges = count_ > 0;
      for (const Tensor* tensor : tensors) {
        merges =
            merges && (!*tensor || tensor->stride(last_[count_ - 1]) == size * tensor->stride(d));
      }
      if (!merges) ++count_;
      sizes_[count_ - 1] *= size;
      last_[count_ - 1] = d;
    }
  }

  Outer outer() const { return {sizes_[0] * sizes_[1] * sizes_[2], sizes_[1], sizes_[2]}; }

  Rows rows_of(const Tensor& tensor) const {
    if (!tensor) return {};
    const auto stride = [&](int i) { return i < count_ ? tensor.stride(last_[i]) : 0; };
    return {tensor.data(), stride(0), stride(1), stride(2)};
  }

 private:
  int count_ = 0;
  int64_t sizes_[3] = {1, 1, 1};
  int64_t last_[3] = {};  // the innermost of the dimensions that each one stands for
};

}  // namespace llm_kernels::binding
