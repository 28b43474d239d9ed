// The host side of a launch: what the GPU can do, and starting a kernel on it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "launch/fp8.h"

namespace llm_kernels::device {

struct Traits {
  int warp;   // lanes in a warp
  int cores;  // SMs
  // The minimum of the GPU's architecture, the one its code was compiled for, and the cap in
  // LLM_KERNELS_CUDA_ARCH: 80, 89, 90 and so on.
  int arch;
  size_t shared_bytes;  // the most that one block may have
  bool sm90a;           // whether the sources in sm90/ can run: only on sm_90 itself

  bool converts(Fp8 format) const { return arch >= 89 && format == Fp8::e4m3fn; }
  bool has_clusters() const { return arch >= 90; }
  bool overlaps_launches() const { return arch >= 90; }
};

// Throws if this library holds no code for the GPU.
const Traits& traits(const Context& context);

// Whether the next launch may start while the kernel before it still runs.
bool launches_early(const Context& context);

struct Shape {
  int64_t blocks;
  int threads;
  size_t shared_bytes;
  int cluster = 1;
};

// A __global__ function of one argument.
class Entry {
 public:
  explicit Entry(const void* function) : function_(function) {}
  void launch(const void* argument, const Shape& shape, const Context& context);

 private:
  const void* function_;
  std::atomic<uint64_t> unlocked_{0};  // a bit per device on which it may have all shared memory
};

}  // namespace llm_kernels::device
