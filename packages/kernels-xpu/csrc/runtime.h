// The host side of a launch: what the device can do.
#pragma once

#include <cstddef>

#include "launch/fp8.h"

namespace llm_kernels::device {

constexpr size_t kSharedBytes = 64 * 1024;

struct Traits {
  int warp;          // lanes in a sub-group
  int cores;         // Xe cores
  bool on_host;      // the SYCL CPU device
  bool matrix_unit;  // XMX for sub-groups of 16

  bool converts(Fp8) const { return false; }
};

// Throws if the kernels cannot run on the device.
const Traits& traits(const Context& context);

}  // namespace llm_kernels::device
