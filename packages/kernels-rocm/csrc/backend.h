// What the binding needs to know about ROCm. The host compiler reads this file.
#pragma once

#include "vendor/cuda_backend.h"
