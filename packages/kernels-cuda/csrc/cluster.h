// Messages between the blocks of a cluster. The host asks for clusters only from sm_90 on.
#pragma once

#include "device.h"

#if __CUDA_ARCH__ >= 900
#define LLM_KERNELS_ON_SM90(...) asm volatile(__VA_ARGS__)
#else
#define LLM_KERNELS_ON_SM90(...) __trap()
#endif

namespace llm_kernels {

constexpr int kMaxCluster = 8;  // blocks; every GPU with clusters takes this many

// Counts the bytes that arrive in a block's shared memory. Unlike the cluster's barrier, it needs
// no fence, which would wait on L2.
class Mailbox {
 public:
  // All threads of the cluster call this before any sends.
  DEVICE void open() {
    if (device::thread() == 0) {
      LLM_KERNELS_ON_SM90(
          "mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
              address(this)) : "memory");
    }
    device::sync_warp();
    LLM_KERNELS_ON_SM90("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" :: : "memory");
  }

  // One thread says how many bytes will come, before or while they do.
  DEVICE void expect([[maybe_unused]] int bytes) {
    LLM_KERNELS_ON_SM90(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address(this)),
        "r"(bytes) : "memory");
  }

  // Stores a word at the same place in the shared memory of the cluster's block `block`.
  DEVICE void send([[maybe_unused]] int block, [[maybe_unused]] const void* place,
                   [[maybe_unused]] uint32_t word) {
    LLM_KERNELS_ON_SM90(
        "{ .reg .b32 to, box;"
        "  mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 box, %1, %2;"
        "  st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %3, [box]; }" ::"r"(
            address(place)),
        "r"(address(this)), "r"(block), "r"(word) : "memory");
  }

  // The same for 16 aligned bytes.
  DEVICE void send([[maybe_unused]] int block, [[maybe_unused]] const void* place,
                   [[maybe_unused]] const uint32_t (&words)[4]) {
    LLM_KERNELS_ON_SM90(
        "{ .reg .b32 to, box;"
        "  mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 box, %1, %2;"
        "  st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
        "    [to], {%3, %4, %5, %6}, [box]; }" ::"r"(address(place)),
        "r"(address(this)), "r"(block), "r"(words[0]), "r"(words[1]), "r"(words[2]),
        "r"(words[3]) : "memory");
  }

  DEVICE void await() {
    for (uint32_t full = 0; !full;) {
      LLM_KERNELS_ON_SM90(
          "{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], 0;"
          "  selp.u32 %0, 1, 0, done; }" : "=r"(full) : "r"(address(this)) : "memory");
    }
  }

 private:
  static DEVICE uint32_t address(const void* shared) { return __cvta_generic_to_shared(shared); }

  uint64_t state_;
};

}  // namespace llm_kernels

#undef LLM_KERNELS_ON_SM90
