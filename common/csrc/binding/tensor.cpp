#include "binding/tensor.h"

#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h>

#include <algorithm>
#include <stdexcept>
#include <vector>

namespace llm_kernels::binding {
namespace {

struct DtypeInfo {
  int32_t code;
  const char* name;
  Dtype dtype = Dtype::other;
  int64_t size = 0;
};

// The ABI does not fix the codes, so they are asked for as the library loads.
const DtypeInfo kDtypes[] = {
    {aoti_torch_dtype_bfloat16(), "bfloat16", Dtype::bfloat16, 2},
    {aoti_torch_dtype_float16(), "float16", Dtype::float16, 2},
    {aoti_torch_dtype_float32(), "float32", Dtype::float32, 4},
    {aoti_torch_dtype_int32(), "int32", Dtype::int32, 4},
    {aoti_torch_dtype_int64(), "int64", Dtype::int64, 8},
    {aoti_torch_dtype_float8_e4m3fn(), "float8_e4m3fn", Dtype::float8_e4m3fn, 1},
    {aoti_torch_dtype_float8_e4m3fnuz(), "float8_e4m3fnuz", Dtype::float8_e4m3fnuz, 1},
    {aoti_torch_dtype_uint32(), "uint32", Dtype::uint32, 4},
    {aoti_torch_dtype_bool(), "bool", Dtype::boolean, 1},
    {aoti_torch_dtype_float64(), "float64"},
    {aoti_torch_dtype_float8_e5m2(), "float8_e5m2"},
    {aoti_torch_dtype_float8_e5m2fnuz(), "float8_e5m2fnuz"},
    {aoti_torch_dtype_int8(), "int8"},
    {aoti_torch_dtype_int16(), "int16"},
    {aoti_torch_dtype_uint8(), "uint8"},
    {aoti_torch_dtype_uint16(), "uint16"},
    {aoti_torch_dtype_uint64(), "uint64"},
    {aoti_torch_dtype_complex32(), "complex32"},
    {aoti_torch_dtype_complex64(), "complex64"},
    {aoti_torch_dtype_complex128(), "complex128"},
};
const DtypeInfo kUnknownDtype = {-1, "another dtype"};

const DtypeInfo& info_of(int32_t code) {
  for (const DtypeInfo& info : kDtypes) {
    if (info.code == code) return info;
  }
  return kUnknownDtype;
}

const char* name_of(Dtype dtype) {
  for (const DtypeInfo& info : kDtypes) {
    if (info.dtype == dtype) return info.name;
  }
  return kUnknownDtype.name;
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
  aoti_torch_get_dtype(handle, &torch_dtype_);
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
  const DtypeInfo& info = info_of(torch_dtype_);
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
    if (footprint.count == Footprint::kMaxSteps) refuse_shape({"have fewer dimensions"});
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

std::string Tensor::name() const {
  return list_index_ < 0 ? name_ : join({name_, "[", list_index_, "]"});
}

std::string Tensor::device_name() const {
  const char* type = device_type_ == aoti_torch_device_type_cpu()    ? "cpu"
                     : device_type_ == aoti_torch_device_type_cuda() ? "cuda"
                     : device_type_ == aoti_torch_device_type_xpu()  ? "xpu"
                     : device_type_ == aoti_torch_device_type_meta() ? "meta"
                                                                     : "another device";
  return device_index_ < 0 ? type : join({type, ":", int64_t{device_index_}});
}

void Tensor::refuse(Text expectation, Text got) const {
  binding::refuse(op_, name(), expectation, got);
}

void Tensor::refuse_shape(Text expectation) const { refuse(expectation, {"shape ", shape()}); }

void Tensor::refuse_strides(Text expectation) const {
  refuse(expectation, {"shape ", shape(), " with strides ", Numbers{strides_, shape().count}});
}

void Tensor::refuse_dtype(std::initializer_list<Dtype> dtypes) const {
  std::vector<Dtype> distinct(dtypes);
  distinct.erase(std::unique(distinct.begin(), distinct.end()), distinct.end());
  std::string choices = name_of(distinct[0]);
  for (size_t i = 1; i < distinct.size(); ++i) {
    choices += join({i + 1 < distinct.size() ? ", " : " or ", name_of(distinct[i])});
  }
  refuse({"have dtype ", choices}, {info_of(torch_dtype_).name});
}

void Tensor::expect_dtype_of(const Tensor& other) const {
  if (torch_dtype_ == other.torch_dtype_) return;
  refuse({"have the dtype of ", other.name(), " (", info_of(other.torch_dtype_).name, ")"},
         {info_of(torch_dtype_).name});
}

void Tensor::expect_shape(std::initializer_list<int64_t> sizes) const {
  if (std::equal(sizes.begin(), sizes.end(), sizes_, sizes_ + dim_)) return;
  refuse_shape({"have shape ", Numbers{sizes.begin(), sizes.size()}});
}

void Tensor::expect_rows_like(const Tensor& other, int64_t width) const {
  expect_dtype_of(other);
  if (dim_ != other.dim_ || size(-1) != width ||
      !std::equal(sizes_, sizes_ + dim_ - 1, other.sizes_)) {
    std::vector<int64_t> sizes(other.sizes_, other.sizes_ + other.dim_);
    sizes.back() = width;
    refuse_shape({"have shape ", Numbers{sizes.data(), sizes.size()}});
  }
  expect_rows();
}

void Tensor::expect_count(int64_t count, int64_t low, int64_t high, const char* noun) const {
  if (count < low || count > high) refuse_shape({"have from ", low, " to ", high, " ", noun});
}

void Tensor::expect_one_element() const {
  if (numel_ != 1) refuse_shape({"have one element"});
}

void Tensor::expect_rows() const {
  if (stride(-1) != 1 && size(-1) > 1 && !empty()) refuse_strides({"have a last stride of 1"});
}

}  // namespace llm_kernels::binding
