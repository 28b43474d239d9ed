// Loads from global memory that C++ cannot spell, from sm_80 on.
#pragma once

#include "portable/pack.h"

namespace llm_kernels {

// Eight elements that are read once: they bypass L1, and bring their whole line into L2.
template <class T>
DEVICE Pack<T, 8> load_once(const T* from) {
  Pack<T, 8> pack;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.words[0]), "=r"(pack.words[1]), "=r"(pack.words[2]), "=r"(pack.words[3])
               : "l"(__cvta_generic_to_global(from))
               : "memory");
  return pack;
}

// Starts to copy 16 bytes into shared memory, or else zeros.
template <class T>
DEVICE void cp_async(Pack<T, 8>* to, const T* from, bool present) {
  const uint32_t address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(address),
               "l"(__cvta_generic_to_global(from)), "r"(present ? 16 : 0)
               : "memory");
}

// The same, where no more than the 128-byte line around `from` is wanted.
DEVICE void cp_async_in_line(void* to, const void* from, bool present) {
  const uint32_t address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address),
               "l"(__cvta_generic_to_global(from)), "r"(present ? 16 : 0)
               : "memory");
}

// Starts to fill kSize bytes, which is 4, 8 or 16: the first `bytes` are copied, and the rest zero.
template <int kSize>
DEVICE void cp_async_first(void* to, const void* from, int bytes) {
  const uint32_t address = __cvta_generic_to_shared(to);
  if constexpr (kSize == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address),
                 "l"(__cvta_generic_to_global(from)), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address),
                 "l"(__cvta_generic_to_global(from)), "n"(kSize), "r"(bytes)
                 : "memory");
  }
}

// The policy for what is read once, which L2 should drop before anything else.
DEVICE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Given a policy and an address with a uniform term, ptxas 13.0 makes an illegal instruction of a
// cp.async. It cannot take a term out through this mask, which no shared address notices.
DEVICE uint32_t whole_shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer)) & 0x7FFFFFFF;
}

// cp_async_in_line() under that policy, to a constant number of bytes past `to`.
DEVICE void cp_async_once(void* to, int past, const void* from, bool present) {
  const uint32_t address = whole_shared_address(to) + past;
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(address),
      "l"(__cvta_generic_to_global(from)), "r"(present ? 16 : 0), "l"(evict_first())
      : "memory");
}

// 4, 8 or 16 bytes under that policy, if `wanted`. A branch around it would cost more.
template <int kSize>
DEVICE void cp_async_once_if(bool wanted, void* to, const void* from) {
  const uint32_t address = whole_shared_address(to);
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0;"
      "  @p cp.async.ca.shared.global.L2::cache_hint [%0], [%1], %2, %4; }" ::"r"(address),
      "l"(__cvta_generic_to_global(from)), "n"(kSize), "r"(uint32_t{wanted}), "l"(evict_first())
      : "memory");
}

// Unlike a load, this may precede the wait for the previous kernel.
DEVICE void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// The same for a multiple of 16 bytes that start on 16, in one instruction. Before sm_90 it does
// nothing.
DEVICE void prefetch_l2_bulk([[maybe_unused]] const void* address,
                             [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(address)),
      "r"(bytes));
#endif
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPendingGroups>
DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingGroups) : "memory");
}

}  // namespace llm_kernels
