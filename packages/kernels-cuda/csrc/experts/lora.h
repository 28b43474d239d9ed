// The adapters' deltas on mma.sync.
#pragma once

#include "portable/experts/deltas.h"

namespace llm_kernels {

DeltaKernels tuned_deltas();

}  // namespace llm_kernels
