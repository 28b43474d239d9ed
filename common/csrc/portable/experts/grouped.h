// The launches of a layer of experts: the plan, gate_up, down and the sum.
#pragma once

#include "portable/experts/deltas.h"

namespace llm_kernels {

void launch_grouped(const ExpertsArgs& args, const TiledKernels& products,
                    const DeltaKernels& adapters, Context& context);

}  // namespace llm_kernels
