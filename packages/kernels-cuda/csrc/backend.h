// What the binding needs to know about CUDA. The host compiler reads this file.
#pragma once

#include "vendor/cuda_backend.h"
