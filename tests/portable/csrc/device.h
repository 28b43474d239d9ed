// The XPU package's device.
#pragma once

#include "kernels-xpu/csrc/device.h"

#define LLM_KERNELS_MISS_IF_MISALIGNED  // see portable/pack.h
