// The instructions behind the tensor-core kernels, all of sm_80 unless said otherwise.
#pragma once

#include "portable/pack.h"

namespace llm_kernels {

// In a fragment, lane l holds parts of row (or, for the right operand, column) l / 4.
DEVICE int fragment_row() { return lane() / 4; }
DEVICE int fragment_part() { return lane() % 4; }

// sums[16 x 8] += left[16 x 16] * right[16 x 8]. A lane's sums are columns 2 * fragment_part() and
// the next, of its row and then of the row 8 below.
template <class T>
DEVICE void multiply_add(float (&sums)[4], const uint32_t (&left)[4], uint32_t right_low,
                         uint32_t right_high) {
#define LLM_KERNELS_MMA(type)                                                \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high))
  if constexpr (std::is_same_v<T, F16>) {
    LLM_KERNELS_MMA("f16");
  } else {
    LLM_KERNELS_MMA("bf16");
  }
#undef LLM_KERNELS_MMA
}

DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Four 8 x 8 matrices from shared memory. Lane l names row l % 8 of matrix l / 8.
DEVICE void load_fragments(uint32_t (&to)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row_address)
               : "memory");
}

// Starts copying 16 bytes into shared memory, or zeros unless `present`.
DEVICE void start_copy(uint32_t to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(present ? 16 : 0)
               : "memory");
}

DEVICE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest kPending.
template <int kPending>
DEVICE void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Clusters need sm_90; the host asks for none on an older GPU.

DEVICE void cluster_barrier() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
#endif
}

// Returns once every block of the cluster has started. It orders no memory.
DEVICE void await_cluster_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
}

// Stores two floats at the same place in the shared memory of another block of the cluster.
DEVICE void store_in_block([[maybe_unused]] int block, [[maybe_unused]] const float* place,
                           [[maybe_unused]] float first, [[maybe_unused]] float second) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .b32 to; mapa.shared::cluster.u32 to, %0, %1;"
      "  st.shared::cluster.v2.f32 [to], {%2, %3}; }" ::"r"(shared_address(place)),
      "r"(block), "f"(first), "f"(second)
      : "memory");
#endif
}

template <class Visit>
void with_half_type(Float type, Visit&& visit) {
  type == Float::f16 ? visit(F16{}) : visit(Bf16{});
}

}  // namespace llm_kernels
