// wgmma: the matrix product of a warpgroup, four warps from a multiple of four on. Only for sm90/.
//
// One step multiplies A[64 x K] by B[K x N], where K is 32 bytes. Warp w has rows 16 * w on, and
// holds A and the sums as ptx/mma.h does: sums[4 * n + 2 * half + c] is row 8 * half +
// fragment_row(), column 8 * n + 2 * fragment_part() + c.
#pragma once

#include "ptx/mbarrier.h"
#include "ptx/mma.h"
#include "sm90/tile.h"

namespace llm_kernels {

struct E4m3 {
  uint8_t bits;
};

constexpr int kWarpgroup = 4 * device::kWarp;
constexpr int kStepBytes = 32;

// The dimension along which an operand's elements are adjacent.
enum class Major { k, mn };

// An operand in shared memory.
template <class T, Major kMajor>
struct Descriptor {
  uint64_t bits;

  // From `first` on, in tiles that lie `tile_bytes` apart. The fields count 16 bytes.
  DEVICE Descriptor(const T* first, uint64_t tile_bytes) {
    constexpr uint64_t kEightRows = 8 * kSwizzleBytes, kSwizzle128 = 1;
    const uint64_t address = shared_address(first) & 0x3FFFF;
    bits = address / 16 | tile_bytes / 16 << 16 | kEightRows / 16 << 32 | kSwizzle128 << 62;
  }

  // The same layout, a multiple of 16 bytes further on.
  DEVICE Descriptor plus(uint32_t bytes) const {
    Descriptor moved = *this;
    moved.bits = (bits & ~uint64_t{UINT32_MAX}) | (uint32_t(bits) + bytes / 16);
    return moved;
  }
};

// The tile's rows from `first_row` on, a multiple of 8, are M or N. Its columns make four steps.
template <class T, int kRows>
DEVICE Descriptor<T, Major::k> k_major(const SwizzledTile<T, kRows>& tile, int step,
                                       int first_row = 0) {
  return {&tile.swizzled[first_row][step * kStepBytes / sizeof(T)], 16};
}

// Each tile's columns are 64 of N. Its rows are K, 16 to a step.
template <class T, int kRows, int kTiles>
DEVICE Descriptor<T, Major::mn> mn_major(const SwizzledTile<T, kRows> (&tiles)[kTiles], int step) {
  static_assert(sizeof(T) == 2, "wgmma transposes only 16-bit operands");
  return {tiles[0].swizzled[16 * step], sizeof(tiles[0])};
}

// Precedes a batch of steps, after any other access to their sums or their A in registers.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the last kPending committed batches. Until then, a batch's operands must stay.
template <int kPending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving accesses to the sums across a fence or a wait.
template <int kCount>
DEVICE void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int kCount>
DEVICE void pin(uint32_t (&words)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(words[i])::"memory");
}

// A producer warpgroup hands registers to the consumers. The kernel must set kResidentBlocks, and
// each role must be one branch of a single if.
template <int kRegisters>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// The sums of each N, as an instruction's text and as its operands.
// clang-format off
#define LLM_KERNELS_LIST_8 "%0, %1, %2, %3"
#define LLM_KERNELS_LIST_16 LLM_KERNELS_LIST_8 ", %4, %5, %6, %7"
#define LLM_KERNELS_LIST_32 LLM_KERNELS_LIST_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define LLM_KERNELS_LIST_64 LLM_KERNELS_LIST_32 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define LLM_KERNELS_LIST_96 LLM_KERNELS_LIST_64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define LLM_KERNELS_LIST_128 LLM_KERNELS_LIST_96 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define LLM_KERNELS_LIST_160 LLM_KERNELS_LIST_128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define LLM_KERNELS_LIST_192 LLM_KERNELS_LIST_160 \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define LLM_KERNELS_LIST_256 LLM_KERNELS_LIST_192 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define LLM_KERNELS_SUMS_8(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define LLM_KERNELS_SUMS_16(i) LLM_KERNELS_SUMS_8(i), LLM_KERNELS_SUMS_8(i + 4)
#define LLM_KERNELS_SUMS_32(i) LLM_KERNELS_SUMS_16(i), LLM_KERNELS_SUMS_16(i + 8)
#define LLM_KERNELS_SUMS_64(i) LLM_KERNELS_SUMS_32(i), LLM_KERNELS_SUMS_32(i + 16)
#define LLM_KERNELS_SUMS_96(i) LLM_KERNELS_SUMS_64(i), LLM_KERNELS_SUMS_32(i + 32)
#define LLM_KERNELS_SUMS_128(i) LLM_KERNELS_SUMS_64(i), LLM_KERNELS_SUMS_64(i + 32)
#define LLM_KERNELS_SUMS_160(i) LLM_KERNELS_SUMS_128(i), LLM_KERNELS_SUMS_32(i + 64)
#define LLM_KERNELS_SUMS_192(i) LLM_KERNELS_SUMS_128(i), LLM_KERNELS_SUMS_64(i + 64)
#define LLM_KERNELS_SUMS_256(i) LLM_KERNELS_SUMS_128(i), LLM_KERNELS_SUMS_128(i + 64)

#define LLM_KERNELS_WGMMA(n, types, a_text, transposes, b_at, accumulate_at, ...)            \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #accumulate_at ", 0;"                      \
               "  wgmma.mma_async.sync.aligned.m64n" #n types " {" LLM_KERNELS_LIST_##n "}, " \
               a_text ", %" #b_at ", p, 1, 1" transposes "; }"                               \
               : LLM_KERNELS_SUMS_##n(0)                                                     \
               : "l"(b.bits), "r"(int(accumulate)), "n"(int(kMajor)), __VA_ARGS__)

#define LLM_KERNELS_WGMMA_TYPES(n, a_text, transposes, ...)                     \
  if constexpr (std::is_same_v<T, F16>) {                                       \
    LLM_KERNELS_WGMMA(n, "k16.f32.f16.f16", a_text, transposes, __VA_ARGS__);   \
  } else if constexpr (std::is_same_v<T, Bf16>) {                               \
    LLM_KERNELS_WGMMA(n, "k16.f32.bf16.bf16", a_text, transposes, __VA_ARGS__); \
  } else {                                                                      \
    static_assert(std::is_same_v<T, E4m3>);                                     \
    LLM_KERNELS_WGMMA(n, "k32.f32.e4m3.e4m3", a_text, "", __VA_ARGS__);         \
  }

// After `n` come the numbers of the operands that follow the sums.
#define LLM_KERNELS_WGMMA_N(n, b_at, accumulate_at, major_at, a0, a1, a2, a3)                  \
  template <class T, Major kMajor>                                                             \
  DEVICE void wgmma(float (&sums)[n / 2], Descriptor<T, Major::k> a, Descriptor<T, kMajor> b,  \
                    bool accumulate) {                                                         \
    LLM_KERNELS_WGMMA_TYPES(n, "%" #a0, ", 0, %" #major_at, b_at, accumulate_at, "l"(a.bits))  \
  }                                                                                            \
  template <class T, Major kMajor>                                                             \
  DEVICE void wgmma(float (&sums)[n / 2], const uint32_t (&a)[4], Descriptor<T, kMajor> b,     \
                    bool accumulate) {                                                         \
    LLM_KERNELS_WGMMA_TYPES(n, "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}", ", %" #major_at,    \
                            b_at, accumulate_at, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))   \
  }

// wgmma(sums, a, b, accumulate) starts one step of sums = a * b, or of sums += a * b.
LLM_KERNELS_WGMMA_N(8, 4, 5, 6, 7, 8, 9, 10)
LLM_KERNELS_WGMMA_N(16, 8, 9, 10, 11, 12, 13, 14)
LLM_KERNELS_WGMMA_N(32, 16, 17, 18, 19, 20, 21, 22)
LLM_KERNELS_WGMMA_N(64, 32, 33, 34, 35, 36, 37, 38)
LLM_KERNELS_WGMMA_N(96, 48, 49, 50, 51, 52, 53, 54)
LLM_KERNELS_WGMMA_N(128, 64, 65, 66, 67, 68, 69, 70)
LLM_KERNELS_WGMMA_N(160, 80, 81, 82, 83, 84, 85, 86)
LLM_KERNELS_WGMMA_N(192, 96, 97, 98, 99, 100, 101, 102)
LLM_KERNELS_WGMMA_N(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace llm_kernels
