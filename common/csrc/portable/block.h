// A kernel, and the block that runs it. "SM" also stands for an AMD CU and an Intel Xe core.
//
// A kernel is a copyable struct with kThreads (the most a block may have), a Shared type and
// operator()(Shared&). Blocks have a multiple of kAnyWarp threads. A kernel assumes no warp width,
// and every lane of a warp reaches its shuffles and votes. Lanes with no work may return ahead of
// a wait or of keep_load_order().
#pragma once

#include <cmath>

#include "device.h"
#include "launch/types.h"
#include "portable/integers.h"

// Follows the parameters of a large lambda. Left as a call, it would keep its captures in memory.
#define INLINED __attribute__((always_inline))

namespace llm_kernels {

constexpr int kAnyWarp = 64;  // a multiple of every device's warp width

struct Kernel {
  // If not 0, CUDA limits the registers so that an SM holds this many blocks.
  static constexpr int kResidentBlocks = 0;
  // Intel then gives a lane 256 registers in place of 128, and a block at most 32 warps.
  static constexpr bool kManyRegisters = false;
  struct Shared {};
};

DEVICE int lane() { return unsigned(device::thread()) % device::kWarp; }
DEVICE int warp() { return unsigned(device::thread()) / device::kWarp; }
// The same, in a form by which AMD's and Intel's compilers see that all lanes agree.
DEVICE int uniform_warp() { return int(device::shuffle(warp(), 0)); }
DEVICE int warps() { return unsigned(device::threads()) / device::kWarp; }

inline int sm_count(const Context& context) { return device::traits(context).cores; }

// A block size that gives each of `items` a thread, up to `limit`.
constexpr int threads_for(int64_t items, int limit) {
  return int(clamp<int64_t>(round_up(items, kAnyWarp), kAnyWarp, limit));
}

}  // namespace llm_kernels
