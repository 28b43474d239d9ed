#include "binding/torch_linear.h"

#include <torch/csrc/stable/c/shim.h>

#include <memory>
#include <stdexcept>

namespace llm_kernels::binding {
namespace {

struct DeleteTensor {
  void operator()(AtenTensorHandle handle) const { aoti_torch_delete_tensor_object(handle); }
};
using OwnedTensor = std::unique_ptr<AtenTensorOpaque, DeleteTensor>;

// The last `dim` dimensions of a matrix. The memory may be scratch, so no argument's handle serves.
OwnedTensor view_of(const Call& call, Float type, Matrix matrix, int64_t rows, int64_t columns,
                    int64_t dim = 2) {
  const int32_t dtype = type == Float::f32   ? aoti_torch_dtype_float32()
                        : type == Float::f16 ? aoti_torch_dtype_float16()
                                             : aoti_torch_dtype_bfloat16();
  const int64_t sizes[] = {rows, columns}, strides[] = {rows > 1 ? matrix.stride : columns, 1};
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_create_tensor_from_blob(matrix.data, dim, sizes + 2 - dim, strides + 2 - dim, 0,
                                         dtype, call.device_type(), call.device,
                                         &handle) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error(join({call.op, ": torch could not view a matrix"}));
  }
  return OwnedTensor(handle);
}

StableIValue given_away(OwnedTensor& tensor) {
  return reinterpret_cast<StableIValue>(tensor.release());
}

}  // namespace

void call_aten_linear(const Call& call, Float type, Matrix out, Matrix input, Matrix weight,
                      const void* bias, int64_t tokens, int64_t rows, int64_t columns) {
  // torch asks the driver where a pointer lies, and an empty matrix may have none.
  if (columns == 0) input = weight = {out.data, 0};
  OwnedTensor result = view_of(call, type, out, tokens, rows);
  OwnedTensor left = view_of(call, type, input, tokens, columns);
  OwnedTensor right = view_of(call, type, weight, rows, columns);
  OwnedTensor addend;
  if (bias) addend = view_of(call, type, {const_cast<void*>(bias), 0}, 1, rows, 1);

  // The dispatcher takes over every handle, and the pointer that stands for an optional.
  StableIValue stack[] = {
      given_away(left), given_away(right),
      bias ? reinterpret_cast<StableIValue>(new StableIValue(given_away(addend))) : 0,
      given_away(result)};
  if (torch_call_dispatcher("aten::linear", "out", stack, TORCH_TARGET_VERSION) !=
      AOTI_TORCH_SUCCESS) {
    throw std::runtime_error(join({call.op, ": torch's matrix product failed"}));
  }
  result.reset(reinterpret_cast<AtenTensorHandle>(stack[0]));
}

}  // namespace llm_kernels::binding
