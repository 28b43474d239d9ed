// What portable/matrix_tile.h asks of its device, in SYCL.
#pragma once

#include "matrix_support.h"

namespace llm_kernels::device {
template <class T>
using Eight = T __attribute__((ext_vector_type(8)));
}

// Intel's graphics compiler knows these from cl_intel_subgroup_matrix_multiply_accumulate.
#define LLM_KERNELS_DPAS(name)                                                            \
  SYCL_EXTERNAL llm_kernels::device::Eight<float> name(llm_kernels::device::Eight<short>, \
                                                       llm_kernels::device::Eight<int>,   \
                                                       llm_kernels::device::Eight<float>)
LLM_KERNELS_DPAS(intel_sub_group_f16_f16_matrix_mad_k16);
LLM_KERNELS_DPAS(intel_sub_group_bf16_bf16_matrix_mad_k16);
#undef LLM_KERNELS_DPAS

namespace llm_kernels::device {

// sums[8 x 16] += left[8 x 16] * right[16 x 16], where a lane has one column of each. The aspect
// puts the kernels that call it into images of their own, so a GPU without XMX can load the rest.
template <bool kBf16>
#ifdef __SYCL_DEVICE_ONLY__
[[__sycl_detail__::__uses_aspects__(sycl::aspect::ext_intel_matrix)]]
#endif
DEVICE void dpas([[maybe_unused]] float* sums, [[maybe_unused]] const uint16_t (&left)[8],
                 [[maybe_unused]] const uint32_t (&right)[8]) {
#if defined(__SYCL_DEVICE_ONLY__) && LLM_KERNELS_XMX
  Eight<short> a;
  Eight<int> b;
  Eight<float> c;
#pragma unroll
  for (int i = 0; i < 8; ++i) a[i] = short(left[i]), b[i] = int(right[i]), c[i] = sums[i];
  c = kBf16 ? intel_sub_group_bf16_bf16_matrix_mad_k16(a, b, c)
            : intel_sub_group_f16_f16_matrix_mad_k16(a, b, c);
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] = c[i];
#endif
}

}  // namespace llm_kernels::device

#include "vendor/xmx_unit.h"

namespace llm_kernels::device {
using MatrixUnit = XmxUnit;
}
