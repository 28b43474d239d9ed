// Hands a plain product to torch, which calls the vendor's library on the current stream.
#pragma once

#include "binding/call.h"

namespace llm_kernels::binding {

// out = input * weight^T + bias, all of `type`. The bias may be null.
void call_aten_linear(const Call& call, Float type, Matrix out, Matrix input, Matrix weight,
                      const void* bias, int64_t tokens, int64_t rows, int64_t columns);

}  // namespace llm_kernels::binding
