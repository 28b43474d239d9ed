// What the binding needs to know about an XPU build of torch. It is compiled without SYCL.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <stdexcept>

#define LLM_KERNELS_DISPATCH_KEY XPU

// Gives a sycl::queue*. A CPU build of torch, which is enough to build against, lacks it.
extern "C" AOTITorchError aoti_torch_get_current_xpu_stream(int32_t device, void** queue);

namespace llm_kernels::backend {

inline void* current_stream(int32_t device) {
  void* queue = nullptr;
  if (aoti_torch_get_current_xpu_stream(device, &queue) == AOTI_TORCH_SUCCESS) return queue;
  throw std::runtime_error("llm-kernels: torch gave no current SYCL queue");
}

}  // namespace llm_kernels::backend
