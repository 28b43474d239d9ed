// The binding's view of the SYCL CPU device: it serves CPU tensors, on one queue.
#pragma once

#include <cstdint>

#define LLM_KERNELS_DISPATCH_KEY CPU

namespace llm_kernels::backend {

void* current_stream(int32_t device);

}  // namespace llm_kernels::backend
