// What a portable kernel may ask of its device, in CUDA. docs/architecture.md has the contract.
#pragma once

#include <cuda_fp16.h>

#include <algorithm>
#include <cstdint>

#include "runtime.h"

#define DEVICE __device__ __forceinline__

namespace llm_kernels::device {

constexpr int kWarp = 32;
using LaneMask = uint32_t;
constexpr LaneMask kAllLanes = ~0u;
constexpr size_t kSharedBytes = 99 * 1024;  // that a block may have on every GPU

DEVICE int thread() { return threadIdx.x; }
DEVICE int threads() { return blockDim.x; }
DEVICE int block() { return blockIdx.x; }
DEVICE int blocks() { return gridDim.x; }
DEVICE void barrier() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE void add_shared(int32_t& counter, int32_t amount) { atomicAdd(&counter, amount); }

template <class Word>
DEVICE Word fetch_add_shared(Word& counter, Word amount) {
  return atomicAdd(&counter, amount);
}

// One 16-byte store to global memory. Left to itself, the compiler sometimes makes it four.
DEVICE void store16(void* to, const uint32_t (&words)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Keeps the compiler from moving earlier loads behind later ones. It waits for none of them.
DEVICE void keep_load_order() { __syncwarp(); }

// Has the sums computed by here, where a compiler would put that off and run out of registers.
template <int N>
DEVICE void settle(float (&)[N]) {}

// An element of an array in the kernel's argument.
template <class T, int N>
DEVICE const T& pick(const T (&items)[N], int index) {
  return items[index];
}

template <class Word>
DEVICE Word select(bool first, Word a, Word b) {
  return first ? a : b;
}

DEVICE uint32_t shuffle(uint32_t value, int lane) { return __shfl_sync(kAllLanes, value, lane); }
DEVICE uint32_t shuffle_xor(uint32_t value, int mask) {
  return __shfl_xor_sync(kAllLanes, value, mask);
}
DEVICE uint32_t shuffle_up(uint32_t value, int by) { return __shfl_up_sync(kAllLanes, value, by); }
DEVICE uint32_t warp_max(uint32_t value) { return __reduce_max_sync(kAllLanes, value); }
DEVICE uint32_t warp_sum(uint32_t value) { return __reduce_add_sync(kAllLanes, value); }
DEVICE LaneMask ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }
DEVICE int count_lanes(LaneMask mask) { return __popc(mask); }
DEVICE int first_lane(LaneMask mask) { return __ffs(mask) - 1; }

// The lower halves of two words, or the upper ones.
DEVICE uint32_t pair_halves(uint32_t a, uint32_t b, bool upper) {
  return __byte_perm(a, b, upper ? 0x7632 : 0x5410);
}

DEVICE uint32_t bits_of(float value) { return __float_as_uint(value); }
DEVICE float float_of(uint32_t bits) { return __uint_as_float(bits); }
DEVICE float fma(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE float fmin(float a, float b) { return fminf(a, b); }
DEVICE float fmax(float a, float b) { return fmaxf(a, b); }
DEVICE float fabs(float value) { return fabsf(value); }
DEVICE float exp(float value) { return expf(value); }
DEVICE float tanh(float value) { return tanhf(value); }

DEVICE float rsqrt(float value) { return rsqrtf(value); }
DEVICE float log(float value) { return logf(value); }
DEVICE float log2(float value) { return __log2f(value); }
DEVICE float log1p(float value) { return log1pf(value); }
DEVICE float saturate(float value) { return __saturatef(value); }
DEVICE float unfused_product(float a, float b) { return __fmul_rn(a, b); }
DEVICE float unfused_difference(float a, float b) { return __fsub_rn(a, b); }
DEVICE uint64_t round_to_u64(float value) { return __float2ull_rn(value); }
DEVICE int leading_zeros(uint32_t value) { return __clz(value); }
DEVICE int leading_zeros(uint64_t value) { return __clzll(value); }

// One instruction, of which the compiler would make several.
DEVICE void multiply_wide(uint32_t a, uint32_t b, uint32_t& low, uint32_t& high) {
  asm("{ .reg .b64 product; mul.wide.u32 product, %2, %3; mov.b64 {%0, %1}, product; }"
      : "=r"(low), "=r"(high)
      : "r"(a), "r"(b));
}

DEVICE float fast_log2(float value) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

DEVICE float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

DEVICE float fast_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

DEVICE float widen_f16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }

DEVICE uint32_t round_to_f16x2(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE uint32_t round_to_bf16x2(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

constexpr bool kMayConvertFp8 = true;

// Only kernels launched where Traits::converts() holds may call this.
DEVICE uint32_t round_to_fp8x2([[maybe_unused]] float low, [[maybe_unused]] float high) {
  uint16_t pair = 0;
#if __CUDA_ARCH__ >= 890
  // The instruction saturates, but would keep a NaN.
  constexpr float kMax = max_of(Fp8::e4m3fn);
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
      : "=h"(pair)
      : "f"(fminf(high, kMax)), "f"(fminf(low, kMax)));
#else
  __trap();
#endif
  return pair;
}

// A kernel that is to release nothing is launched with an odd amount of shared memory.
DEVICE void release_next() {
#if __CUDA_ARCH__ >= 900
  uint32_t shared_bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(shared_bytes));
  if (shared_bytes % 2 == 0) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE void await_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The compiler would compute `addresses` after the wait, so the wait depends on them, by a test
// that no address fails. The vote shows the compiler that the warp stays together.
DEVICE void await_previous([[maybe_unused]] uintptr_t addresses) {
#if __CUDA_ARCH__ >= 900
  if (__any_sync(kAllLanes, addresses != 1)) await_previous();
#endif
}

// Keeps a value from before the wait in registers. The compiler would rather work it out again
// where it is used, which for an output's address is at the very end.
DEVICE void hold(int32_t& value) { asm volatile("" : "+r"(value)); }

template <class T>
DEVICE void hold(T*& in_global_memory) {
  size_t address = __cvta_generic_to_global(in_global_memory);
  asm volatile("" : "+l"(address));
  in_global_memory = static_cast<T*>(__cvta_global_to_generic(address));
}

template <class Kernel>
__global__ __launch_bounds__(Kernel::kThreads, Kernel::kResidentBlocks) void entry(
    const __grid_constant__ Kernel kernel) {
  using Shared = typename Kernel::Shared;
  static_assert(alignof(Shared) <= 1024);
  if constexpr (alignof(Shared) > 128) {
    extern __shared__ __align__(1024) unsigned char swizzled_memory[];
    kernel(*reinterpret_cast<Shared*>(swizzled_memory));
  } else {
    extern __shared__ __align__(128) unsigned char memory[];
    kernel(*reinterpret_cast<Shared*>(memory));
  }
}

template <class Kernel>
void launch(const Kernel& kernel, const Shape& shape, Context& context) {
  static_cast<void>(Kernel::kManyRegisters);  // or nvcc warns that it is unused
  static Entry function(reinterpret_cast<const void*>(&entry<Kernel>));
  function.launch(&kernel, shape, context);
}

// For a kernel that uses only the first `shared_bytes` of its Shared.
template <class Kernel>
void launch_sized(const Kernel& kernel, int64_t blocks, int threads, size_t shared_bytes,
                  Context& context) {
  launch(kernel, Shape{blocks, threads, shared_bytes}, context);
}

template <class Kernel>
void launch(const Kernel& kernel, int64_t blocks, int threads, Context& context) {
  launch(kernel, Shape{blocks, threads, sizeof(typename Kernel::Shared)}, context);
}

// For blocks that use only the first `shared_bytes` of their Shared, and are best kept apart.
// Blocks that start early would crowd onto the first SMs with room. So if each can have an SM, it
// asks for too much memory to share one.
template <class Kernel>
void launch_apart(const Kernel& kernel, int64_t blocks, size_t shared_bytes, Context& context) {
  const Traits& gpu = traits(context);
  if (blocks <= gpu.cores) shared_bytes = std::max(shared_bytes, gpu.shared_bytes / 2 + 1);
  launch(kernel, Shape{blocks, Kernel::kThreads, shared_bytes}, context);
}

}  // namespace llm_kernels::device
