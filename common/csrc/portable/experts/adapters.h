// Finding and checking an adapter's matrices.
#pragma once

#include "launch/experts_lora.h"
#include "portable/pack.h"

namespace llm_kernels {

inline bool targets(const ExpertsLora& lora, const AdapterPair& pair) {
  return lora.adapters > 0 && pair.rank > 0;
}

// For 16-bit matrices. The same must hold of `columns`, if given.
inline bool rows_start_on(int bytes, const AdapterStack& stack, int64_t columns = 0) {
  return aligned(bytes, 2, stack.data, stack.adapter_stride, stack.expert_stride, stack.row_stride,
                 columns);
}

template <class T>
DEVICE const T* matrix_of(const AdapterStack& stack, int32_t adapter, int32_t expert) {
  return static_cast<const T*>(stack.data) + adapter * stack.adapter_stride +
         expert * stack.expert_stride;
}

}  // namespace llm_kernels
