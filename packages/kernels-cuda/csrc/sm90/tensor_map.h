// Describes a tensor to TMA, on the host.
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "sm90/tile.h"

namespace llm_kernels {

// The library does not link libcuda, so it asks the runtime for the driver's function.
inline PFN_cuTensorMapEncodeTiled_v12000 find_tensor_map_encoder() {
  constexpr char kName[] = "cuTensorMapEncodeTiled";
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(kName, &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(kName, &function, cudaEnableDefault);
#endif
  if (!function) throw std::runtime_error(std::string("llm-kernels: the driver lacks ") + kName);
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

struct TensorDimension {
  int64_t size, stride;  // in elements
  int box;               // how many one copy takes, up to 256
};

// One copy moves a box of 128-byte rows, to or from a SwizzledTile. A load gives zeros outside the
// tensor, and a store writes nothing there. A map is a member of the kernel that uses it.
template <int kRank>
struct TensorMap {
  static_assert(2 <= kRank && kRank <= 5);
  CUtensorMap map;

  TensorMap() = default;

  // `outer` runs from the rows outwards. The address and the strides must be multiples of 16 bytes.
  // A box's rows may also have 64 or 32 bytes, which swizzled_offset() describes.
  template <class T>
  TensorMap(const T* data, int64_t columns, const TensorDimension (&outer)[kRank - 1],
            const Context& context, int row_bytes = kSwizzleBytes) {
    static_assert(sizeof(T) == 1 || sizeof(T) == 2 || sizeof(T) == 4);
    constexpr auto kType = sizeof(T) == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                           : sizeof(T) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                            : CU_TENSOR_MAP_DATA_TYPE_UINT32;
    cuuint64_t sizes[kRank] = {cuuint64_t(columns)}, strides[kRank - 1];
    cuuint32_t box[kRank] = {cuuint32_t(row_bytes / sizeof(T))}, steps[] = {1, 1, 1, 1, 1};
    for (int i = 0; i < kRank - 1; ++i) {
      sizes[i + 1] = outer[i].size;
      strides[i] = outer[i].stride * sizeof(T);
      box[i + 1] = outer[i].box;
    }
    const auto swizzle = row_bytes == 32   ? CU_TENSOR_MAP_SWIZZLE_32B
                         : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                           : CU_TENSOR_MAP_SWIZZLE_128B;
    cudaSetDevice(context.device);  // a new thread has no driver context until then
    static const auto encode = find_tensor_map_encoder();
    const CUresult status =
        encode(&map, kType, kRank, const_cast<T*>(data), sizes, strides, box, steps,
               CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS) {
      throw std::runtime_error("llm-kernels: CUDA could not encode a tensor map: error " +
                               std::to_string(status));
    }
  }
};

}  // namespace llm_kernels
