// The host side of a launch: what the GPU can do, and starting a kernel on it.
#pragma once

#include <cstdint>
#include <optional>

#include "launch/fp8.h"

namespace llm_kernels::device {

struct Traits {
  int warp;                // lanes in a wave
  int cores;               // compute units
  bool matrix_unit;        // MFMA or WMMA
  std::optional<Fp8> fp8;  // the format that the hardware converts to

  bool converts(Fp8 format) const { return fp8 == format; }
};

// Throws if this library holds no code for the GPU.
const Traits& traits(const Context& context);

// Starts a __global__ function of one argument.
void start(const void* function, const void* argument, int64_t blocks, int threads,
           const Context& context);

}  // namespace llm_kernels::device
