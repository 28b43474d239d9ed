// What the shared binding needs to know about this backend.
#pragma once

#include <cstdint>

#define LLM_KERNELS_DISPATCH_KEY CPU

namespace llm_kernels::backend {

inline void* current_stream(int32_t /*device*/) { return nullptr; }

}  // namespace llm_kernels::backend
