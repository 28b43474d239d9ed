// What a portable kernel may ask of its device, in HIP. docs/architecture.md has the contract.
#pragma once

#include <hip/hip_runtime.h>

#include <cstdint>
#include <type_traits>

#include "runtime.h"
#include "targets.h"
#include "vendor/bf16.h"
#include "vendor/in_order.h"

#define DEVICE __device__ __forceinline__

namespace llm_kernels::device {

#ifdef __HIP_DEVICE_COMPILE__
constexpr Target kTarget{__amdgcn_processor__};
#else
constexpr Target kTarget{"gfx942"};  // lets the host pass parse kernels; host code asks traits()
#endif

constexpr int kWarp = kTarget.warp();
using LaneMask = std::conditional_t<kWarp == 64, uint64_t, uint32_t>;
constexpr size_t kSharedBytes = 64 * 1024;

template <class T, int N>
using Vector = T __attribute__((ext_vector_type(N), may_alias));

DEVICE int thread() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE int threads() { return __builtin_amdgcn_workgroup_size_x(); }
DEVICE int block() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE int blocks() { return gridDim.x; }
DEVICE void barrier() { __syncthreads(); }
DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
DEVICE void add_shared(int32_t& counter, int32_t amount) {
  __hip_atomic_fetch_add(&counter, amount, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}

template <class Word>
DEVICE Word fetch_add_shared(Word& counter, Word amount) {
  return __hip_atomic_fetch_add(&counter, amount, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}

DEVICE void store16(void* to, const uint32_t (&words)[4]) {
  *static_cast<Vector<uint32_t, 4>*>(to) = {words[0], words[1], words[2], words[3]};
}

DEVICE void keep_load_order() {}

// Left alone, the compiler sinks arithmetic past later loads until their results spill.
template <int N>
DEVICE void settle(float (&values)[N]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+v"(value));
}

// An element of an array in the kernel's argument.
template <class T, int N>
DEVICE const T& pick(const T (&items)[N], int index) {
  return items[index];
}

template <class Word>
DEVICE Word select(bool first, Word a, Word b) {
  return first ? a : b;
}

DEVICE uint32_t shuffle(uint32_t value, int lane) { return __shfl(value, lane, kWarp); }
DEVICE uint32_t shuffle_xor(uint32_t value, int mask) { return __shfl_xor(value, mask, kWarp); }
DEVICE uint32_t shuffle_up(uint32_t value, int by) { return __shfl_up(value, by, kWarp); }

// ROCm's device library reduces across a wave with no trip through the LDS crossbar.
extern "C" __device__ __attribute__((const)) uint32_t __ockl_wfred_max_u32(uint32_t);
extern "C" __device__ __attribute__((const)) uint32_t __ockl_wfred_add_u32(uint32_t);
DEVICE uint32_t warp_max(uint32_t value) { return __ockl_wfred_max_u32(value); }
DEVICE uint32_t warp_sum(uint32_t value) { return __ockl_wfred_add_u32(value); }

DEVICE LaneMask ballot(bool vote) { return LaneMask(__ballot(vote)); }
DEVICE int count_lanes(LaneMask mask) { return __builtin_popcountll(mask); }
DEVICE int first_lane(LaneMask mask) { return __builtin_ctzll(mask); }

// The lower halves of two words, or the upper ones.
DEVICE uint32_t pair_halves(uint32_t a, uint32_t b, bool upper) {
  return __builtin_amdgcn_perm(b, a, upper ? 0x07060302 : 0x05040100);
}

DEVICE uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
DEVICE float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }
DEVICE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float fmin(float a, float b) { return __builtin_fminf(a, b); }
DEVICE float fmax(float a, float b) { return __builtin_fmaxf(a, b); }
DEVICE float fabs(float value) { return __builtin_fabsf(value); }
DEVICE float exp(float value) { return expf(value); }
DEVICE float tanh(float value) { return tanhf(value); }
DEVICE float rsqrt(float value) { return rsqrtf(value); }
DEVICE float fast_exp2(float value) { return __builtin_amdgcn_exp2f(value); }
DEVICE float fast_reciprocal(float value) { return __builtin_amdgcn_rcpf(value); }
DEVICE float fast_log2(float value) { return __builtin_amdgcn_logf(value); }
DEVICE float log(float value) { return logf(value); }
DEVICE float log2(float value) { return log2f(value); }
DEVICE float log1p(float value) { return log1pf(value); }
DEVICE uint64_t round_to_u64(float value) { return uint64_t(__builtin_rintf(value)); }
DEVICE int leading_zeros(uint32_t value) { return value ? __builtin_clz(value) : 32; }
DEVICE int leading_zeros(uint64_t value) { return value ? __builtin_clzll(value) : 64; }

DEVICE float widen_f16(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

DEVICE uint32_t round_to_f16x2(float low, float high) {
  // Otherwise the compiler may fuse a preceding product into the conversion, which rounds once
  // where the spec rounds twice.
  asm("" : "+v"(low), "+v"(high));
  return __builtin_bit_cast(uint32_t, Vector<_Float16, 2>{_Float16(low), _Float16(high)});
}

DEVICE uint32_t round_to_bf16x2(float low, float high) {
#ifdef __gfx950__
  return __builtin_bit_cast(uint32_t, Vector<__bf16, 2>{__bf16(low), __bf16(high)});
#else
  return bf16_of(bits_of(low)) | bf16_of(bits_of(high)) << 16;
#endif
}

constexpr bool kMayConvertFp8 = true;

// Only kernels launched where Traits::converts() holds may call this. The instruction does not
// saturate, and fmin takes a NaN to the top.
template <class Value>
DEVICE uint32_t round_to_fp8x2([[maybe_unused]] Value low, [[maybe_unused]] Value high) {
  if constexpr (kTarget.fp8().has_value()) {
    constexpr float kMax = max_of(kTarget.fp8().value_or(Fp8{}));
    return __builtin_amdgcn_cvt_pk_fp8_f32(fmax(fmin(low, kMax), -kMax),
                                           fmax(fmin(high, kMax), -kMax), 0, false) &
           0xFFFF;
  } else {
    __builtin_trap();
  }
}

// The size of Shared follows the wave width, which only the device pass knows.
template <class Kernel>
__global__ __launch_bounds__(Kernel::kThreads) void entry(const Kernel kernel) {
  __shared__ typename Kernel::Shared shared;
  kernel(shared);
}

template <class Kernel>
void launch(const Kernel& kernel, int64_t blocks, int threads, Context& context) {
  start(reinterpret_cast<const void*>(&entry<Kernel>), &kernel, blocks, threads, context);
}

}  // namespace llm_kernels::device

#include "vendor/plain.h"
