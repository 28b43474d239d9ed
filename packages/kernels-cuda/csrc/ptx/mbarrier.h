// The mbarrier, and what the blocks of a cluster do with it. The host asks for it from sm_90 on.
#pragma once

#include "device.h"

#if __CUDA_ARCH__ >= 900
#define LLM_KERNELS_ON_SM90(...) asm volatile(__VA_ARGS__)
#else
#define LLM_KERNELS_ON_SM90(...) __trap()
#endif

namespace llm_kernels {

constexpr int kMaxCluster = 8;  // blocks; every GPU with clusters takes this many

DEVICE uint32_t shared_address(const void* shared) { return __cvta_generic_to_shared(shared); }

// Follows Mbarrier::init(). It orders nothing else, so it does not wait on L2.
DEVICE void sync_cluster() {
  device::sync_warp();
  LLM_KERNELS_ON_SM90("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" :: : "memory");
}

// Its two halves, for warps that have other work in between.
DEVICE void arrive_in_cluster() {
  LLM_KERNELS_ON_SM90("barrier.cluster.arrive.relaxed.aligned;" :: : "memory");
}

DEVICE void await_cluster() { LLM_KERNELS_ON_SM90("barrier.cluster.wait.aligned;" :: : "memory"); }

// sync_cluster(), and it shows each block's shared memory to the others.
DEVICE void share_with_cluster() {
  device::sync_warp();
  LLM_KERNELS_ON_SM90(
      "fence.release.sync_restrict::shared::cta.cluster;"
      "barrier.cluster.arrive.relaxed; barrier.cluster.wait;" :: : "memory");
}

// Loads two or four words from the same place in the shared memory of the cluster's block `block`.
template <int N>
DEVICE void load_remote(uint32_t (&words)[N], [[maybe_unused]] const void* place,
                        [[maybe_unused]] int block) {
  static_assert(N == 2 || N == 4);
  [[maybe_unused]] uint32_t address = shared_address(place);
  LLM_KERNELS_ON_SM90("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  if constexpr (N == 2) {
    LLM_KERNELS_ON_SM90("ld.shared::cluster.v2.b32 {%0, %1}, [%2];" : "=r"(words[0]),
                        "=r"(words[1]) : "r"(address) : "memory");
  } else {
    LLM_KERNELS_ON_SM90("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(words[0]),
                        "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
  }
}

// Lives in shared memory. A phase ends once all arrivals and all expected bytes have come.
class Mbarrier {
 public:
  // One thread calls this. All who use the mbarrier then pass a barrier, or sync_cluster().
  DEVICE void init([[maybe_unused]] int arrivals) {
    LLM_KERNELS_ON_SM90(
        "mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(
            shared_address(this)),
        "r"(arrivals) : "memory");
  }

  // All threads of the cluster call this, for an mbarrier with one arrival.
  DEVICE void init_in_cluster() {
    if (device::thread() == 0) init(1);
    sync_cluster();
  }

  DEVICE void arrive() {
    LLM_KERNELS_ON_SM90(
        "mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Keeps the phase open until this thread's cp.async so far have landed. It is no arrival.
  DEVICE void track_cp_async() {
    LLM_KERNELS_ON_SM90(
        "cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives at this mbarrier's twin in the cluster's block `block`, which must not have exited.
  DEVICE void arrive_remote([[maybe_unused]] int block) {
    LLM_KERNELS_ON_SM90(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(shared_address(this)),
        "r"(block) : "memory");
  }

  // Arrives, and says how many bytes will come, before or while they do.
  DEVICE void arrive_expect_tx([[maybe_unused]] int bytes) {
    LLM_KERNELS_ON_SM90(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes) : "memory");
  }

  // Stores a word at the same place in block `block`, whose twin of this counts the bytes.
  DEVICE void store_remote([[maybe_unused]] int block, [[maybe_unused]] const void* place,
                           [[maybe_unused]] uint32_t word) {
    LLM_KERNELS_ON_SM90(
        "{ .reg .b32 to, twin;"
        "  mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 twin, %1, %2;"
        "  st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %3, [twin]; }" ::"r"(
            shared_address(place)),
        "r"(shared_address(this)), "r"(block), "r"(word) : "memory");
  }

  // The same for 16 aligned bytes.
  DEVICE void store_remote([[maybe_unused]] int block, [[maybe_unused]] const void* place,
                           [[maybe_unused]] const uint32_t (&words)[4]) {
    LLM_KERNELS_ON_SM90(
        "{ .reg .b32 to, twin;"
        "  mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 twin, %1, %2;"
        "  st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
        "    [to], {%3, %4, %5, %6}, [twin]; }" ::"r"(shared_address(place)),
        "r"(shared_address(this)), "r"(block), "r"(words[0]), "r"(words[1]), "r"(words[2]),
        "r"(words[3]) : "memory");
  }

  // Whether the phase of this parity has ended. The first phase has parity 0.
  DEVICE bool try_wait([[maybe_unused]] uint32_t parity) {
    uint32_t ended = 0;
    LLM_KERNELS_ON_SM90(
        "{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;"
        "  selp.u32 %0, 1, 0, done; }" : "=r"(ended) : "r"(shared_address(this)),
        "r"(parity) : "memory");
    return ended;
  }

  DEVICE void wait(uint32_t parity) {
    while (!try_wait(parity)) continue;
  }

  // wait(0), for an mbarrier that is used once. The constant lets ptxas schedule work ahead of it.
  DEVICE void wait_once() {
    for (uint32_t ended = 0; !ended;) {
      LLM_KERNELS_ON_SM90(
          "{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], 0;"
          "  selp.u32 %0, 1, 0, done; }" : "=r"(ended) : "r"(shared_address(this)) : "memory");
    }
  }

 private:
  uint64_t state_;
};

// An array of mbarriers in this block, or with `block` not negative in that one of the cluster.
class ClusterMbarriers {
 public:
  DEVICE ClusterMbarriers(Mbarrier* first, int block) : address_(shared_address(first)) {
    if (block < 0) return;
    LLM_KERNELS_ON_SM90("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address_) : "r"(block));
  }

  DEVICE void arrive_if([[maybe_unused]] bool wanted, [[maybe_unused]] int index) const {
    LLM_KERNELS_ON_SM90(
        "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::
            "r"(address_ + index * uint32_t(sizeof(Mbarrier))),
        "r"(int(wanted)) : "memory");
  }

 private:
  uint32_t address_;
};

}  // namespace llm_kernels

#undef LLM_KERNELS_ON_SM90
