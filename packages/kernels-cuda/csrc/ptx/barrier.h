// Named barriers, for some of a block's warps, and the fence between a block's proxies.
#pragma once

#include "device.h"

namespace llm_kernels {

// Barrier `name`, from 1 to 15, opens once `threads` have come to it in either of these ways.
DEVICE void named_barrier_sync(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

DEVICE void named_barrier_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Stands between ordinary writes to shared memory and their use by TMA or wgmma. From sm_90 on.
DEVICE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace llm_kernels
