// TMA: one thread copies a box of a tensor between global and shared memory. Only for sm90/.
#pragma once

#include "ptx/barrier.h"
#include "ptx/mbarrier.h"
#include "sm90/tensor_map.h"

namespace llm_kernels {

// Of a box's first element, from the column outwards. Those past the tensor's rank are ignored.
struct Coordinates {
  int32_t of[5];
};

// True in one lane of a warp. The compiler then knows that a copy's operands are uniform.
DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

template <int kRank>
DEVICE void prefetch_map(const TensorMap<kRank>& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map.map) : "memory");
}

// What createpolicy gives for evict_normal and evict_first. As constants they need no instruction.
constexpr uint64_t kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12F0000000000000;

// Operand 0 is the map, 1 to 5 the coordinates, 6 the tile, 7 the mbarrier and 8 any other.
#define LLM_KERNELS_TMA_RANK(rank, list, head, middle, tail, tile, mbarrier, other)            \
  if constexpr (kRank == rank)                                                                 \
  asm volatile(head ".tensor." #rank "d." middle " [%0, {" list "}]" tail ";" ::"l"(&map.map), \
               "r"(at.of[0]), "r"(at.of[1]), "r"(at.of[2]), "r"(at.of[3]), "r"(at.of[4]),      \
               "r"(tile), "r"(mbarrier), other                                                 \
               : "memory")
#define LLM_KERNELS_TMA(...)                              \
  LLM_KERNELS_TMA_RANK(2, "%1, %2", __VA_ARGS__);         \
  LLM_KERNELS_TMA_RANK(3, "%1, %2, %3", __VA_ARGS__);     \
  LLM_KERNELS_TMA_RANK(4, "%1, %2, %3, %4", __VA_ARGS__); \
  LLM_KERNELS_TMA_RANK(5, "%1, %2, %3, %4, %5", __VA_ARGS__)

// `full` counts the whole box's bytes, those outside the tensor too.
template <int kRank>
DEVICE void tma_load(void* to, const TensorMap<kRank>& map, Coordinates at, Mbarrier& full) {
  LLM_KERNELS_TMA("cp.async.bulk", "shared::cluster.global.mbarrier::complete_tx::bytes [%6],",
                  ", [%7]", shared_address(to), shared_address(&full), "n"(0));
}

// The same under one of L2's policies.
template <int kRank>
DEVICE void tma_load(void* to, const TensorMap<kRank>& map, Coordinates at, Mbarrier& full,
                     uint64_t policy) {
  LLM_KERNELS_TMA("cp.async.bulk",
                  "shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%6],",
                  ", [%7], %8", shared_address(to), shared_address(&full), "l"(policy));
}

// A load into each block of the cluster whose bit is set in `blocks`.
template <int kRank>
DEVICE void tma_multicast(void* to, const TensorMap<kRank>& map, Coordinates at, Mbarrier& full,
                          uint32_t blocks) {
  LLM_KERNELS_TMA("cp.async.bulk",
                  "shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%6],",
                  ", [%7], %8", shared_address(to), shared_address(&full), "h"(uint16_t(blocks)));
}

template <int kRank>
DEVICE void tma_prefetch_l2(const TensorMap<kRank>& map, Coordinates at) {
  LLM_KERNELS_TMA("cp.async.bulk.prefetch", "L2.global", "", 0, 0, "n"(0));
}

template <class T, int kRows, int kRank>
DEVICE void tma_store(const SwizzledTile<T, kRows>& from, const TensorMap<kRank>& map,
                      Coordinates at) {
  LLM_KERNELS_TMA("cp.async.bulk", "global.shared::cta.bulk_group", ", [%6]", shared_address(&from),
                  0, "n"(0));
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until all but this thread's last kPending stores have read their tiles. Only then may a
// tile be written again, or the block exit.
template <int kPending>
DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

#undef LLM_KERNELS_TMA
#undef LLM_KERNELS_TMA_RANK

}  // namespace llm_kernels
