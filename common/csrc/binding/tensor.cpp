#include "binding/tensor.h"

#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h>

#include <stdexcept>

namespace llm_kernels::binding {
namespace {

struct DtypeInfo {
  int32_t code;
  Dtype dtype;
  int64_t size;
};

// The ABI does not fix the codes, so they are asked for as the library loads.
#define LLM_KERNELS_INFO(word, name, size) {aoti_torch_dtype_##name(), word, size},
const DtypeInfo kDtypes[] = {LLM_KERNELS_DTYPES(LLM_KERNELS_INFO)};

DtypeInfo info_of(int32_t code) {
  for (const DtypeInfo& info : kDtypes) {
    if (info.code == code) return info;
  }
  return {code, another_dtype, 0};
}

}  // namespace

void Tensor::read(AtenTensorOpaque* handle) noexcept {
  handle_ = handle;
  data_ = nullptr;
  dim_ = numel_ = item_size_ = first_column_ = 0;
  columns_ = -1;
  defined_ = false;
  // None in place of a required tensor arrives as an undefined one.
  if (handle) aoti_torch_is_defined(handle, &defined_);
  if (!defined_) return;

  int64_t *sizes = nullptr, *strides = nullptr;
  void* data = nullptr;
  int32_t code = -1;
  aoti_torch_get_dtype(handle, &code);
  aoti_torch_get_device_type(handle, &device_type_);
  aoti_torch_get_device_index(handle, &device_index_);
  strided_ = aoti_torch_get_dim(handle, &dim_) == AOTI_TORCH_SUCCESS &&
             aoti_torch_get_numel(handle, &numel_) == AOTI_TORCH_SUCCESS &&
             aoti_torch_get_sizes(handle, &sizes) == AOTI_TORCH_SUCCESS &&
             aoti_torch_get_strides(handle, &strides) == AOTI_TORCH_SUCCESS &&
             aoti_torch_get_data_ptr(handle, &data) == AOTI_TORCH_SUCCESS;
  sizes_ = sizes;
  strides_ = strides;
  data_ = static_cast<char*>(data);
  const DtypeInfo info = info_of(code);
  dtype_ = info.dtype;
  item_size_ = info.size;
}

void Tensor::release() noexcept {
  if (handle_) aoti_torch_delete_tensor_object(handle_);
}

bool Tensor::read_footprint() {
  if (empty() || columns_ == 0) return false;
  Footprint& footprint = footprint_;
  footprint.start = reinterpret_cast<intptr_t>(data(first_column_));
  footprint.item_size = footprint.extent = item_size_;
  footprint.count = 0;
  for (int64_t d = 0; d < dim_; ++d) {
    const int64_t size = d == dim_ - 1 && columns_ > 0 ? columns_ : sizes_[d];
    if (size == 1) continue;
    if (footprint.count == Footprint::kMaxSteps) refuse({"have fewer dimensions"}, {shape()});
    const int64_t stride = strides_[d] * item_size_;
    footprint.steps[footprint.count++] = {size, stride};
    footprint.extent += (size - 1) * stride;
  }
  return true;
}

void Tensor::fill(double value) const {
  if (aoti_torch_aten_fill__Scalar(handle_, value) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error(join({op_, ": torch could not fill ", name()}));
  }
}

bool Tensor::begins(const Tensor& wider) const {
  bool same = may_begin_ == &wider && data_ == wider.data_ && size(-1) <= wider.size(-1);
  for (int64_t d = 0; same && d < dim_; ++d) same = size(d) == 1 || stride(d) == wider.stride(d);
  return same;
}

Piece Tensor::device_name() const {
  const char* type = device_type_ == aoti_torch_device_type_cpu()    ? "cpu"
                     : device_type_ == aoti_torch_device_type_cuda() ? "cuda"
                     : device_type_ == aoti_torch_device_type_xpu()  ? "xpu"
                     : device_type_ == aoti_torch_device_type_meta() ? "meta"
                                                                     : "another device";
  return {Piece::kDevice, type, device_index_};
}

void Tensor::refuse(Text expectation, Text got) const {
  binding::refuse(op_, name(), expectation, got);
}

}  // namespace llm_kernels::binding
