// What a portable kernel may ask of its device, in SYCL. docs/architecture.md has the contract.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <sycl/ext/intel/experimental/grf_size_properties.hpp>
#include <sycl/sycl.hpp>

#include "runtime.h"
#include "vendor/bf16.h"
#include "vendor/host.h"
#include "vendor/in_order.h"

// Intel's compilers keep the arguments of a real call in memory.
#define DEVICE inline __attribute__((always_inline))

namespace llm_kernels::device {

constexpr int kWarp = LLM_KERNELS_SUB_GROUP;
using LaneMask = std::conditional_t<(kWarp > 32), uint64_t, uint32_t>;

DEVICE sycl::nd_item<1> item() { return sycl::ext::oneapi::this_work_item::get_nd_item<1>(); }
DEVICE sycl::sub_group lanes() { return item().get_sub_group(); }

DEVICE int thread() { return item().get_local_id(0); }
DEVICE int threads() { return item().get_local_range(0); }
DEVICE int block() { return item().get_group(0); }
DEVICE int blocks() { return item().get_group_range(0); }
// In a large kernel, get_group() would otherwise stay a call, which needs a stack.
[[gnu::flatten]] DEVICE void barrier() { sycl::group_barrier(item().get_group()); }
DEVICE void sync_warp() { sycl::group_barrier(lanes()); }

template <class Word>
DEVICE Word fetch_add_shared(Word& counter, Word amount) {
  return sycl::atomic_ref<Word, sycl::memory_order::relaxed, sycl::memory_scope::work_group,
                          sycl::access::address_space::local_space>(counter)
      .fetch_add(amount);
}

DEVICE void add_shared(int32_t& counter, int32_t amount) { fetch_add_shared(counter, amount); }

DEVICE void store16(void* to, const uint32_t (&words)[4]) {
  using Words = uint32_t __attribute__((vector_size(16), may_alias));
  *static_cast<Words*>(to) = Words{words[0], words[1], words[2], words[3]};
}

DEVICE void keep_load_order() {}

template <int N>
DEVICE void settle(float (&)[N]) {}

// An element of an array in the kernel's argument. Indexing it, or branching among its elements,
// would have every thread copy the whole argument to memory.
template <class T, int N>
DEVICE T pick(const T (&items)[N], int index) {
  struct {
    uint64_t words[sizeof(T) / 8];
  } picked{};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const auto item = sycl::bit_cast<decltype(picked)>(items[i]);
#pragma unroll
    for (size_t w = 0; w < sizeof(T) / 8; ++w)
      picked.words[w] |= item.words[w] & -uint64_t(i == index);
  }
  return sycl::bit_cast<T>(picked);
}

// Of plain choices among an array's elements the compiler makes an index, and so a copy in memory.
template <class Word>
DEVICE Word select(bool first, Word a, Word b) {
  const uint32_t other = sycl::bit_cast<uint32_t>(b);
  return sycl::bit_cast<Word>(other ^ ((sycl::bit_cast<uint32_t>(a) ^ other) & -uint32_t(first)));
}

DEVICE uint32_t shuffle(uint32_t value, int lane) {
  return sycl::select_from_group(lanes(), value, lane);
}
DEVICE uint32_t shuffle_xor(uint32_t value, int mask) {
  return sycl::permute_group_by_xor(lanes(), value, mask);
}
DEVICE uint32_t shuffle_up(uint32_t value, int by) {
  const uint32_t shifted = sycl::shift_group_right(lanes(), value, by);
  return int(unsigned(thread()) % kWarp) < by ? value : shifted;  // SYCL leaves these lanes open
}
DEVICE uint32_t warp_max(uint32_t value) {
  return sycl::reduce_over_group(lanes(), value, sycl::maximum<uint32_t>());
}
DEVICE uint32_t warp_sum(uint32_t value) {
  return sycl::reduce_over_group(lanes(), value, sycl::plus<uint32_t>());
}
DEVICE LaneMask ballot(bool vote) {
  LaneMask mask;
  sycl::ext::oneapi::group_ballot(lanes(), vote).extract_bits(mask);
  return mask;
}
DEVICE int count_lanes(LaneMask mask) { return sycl::popcount(mask); }
DEVICE int first_lane(LaneMask mask) { return sycl::ctz(mask); }

// The lower halves of two words, or the upper ones.
DEVICE uint32_t pair_halves(uint32_t a, uint32_t b, bool upper) {
  return upper ? a >> 16 | (b & 0xFFFF0000) : (a & 0xFFFF) | b << 16;
}

DEVICE uint32_t bits_of(float value) { return sycl::bit_cast<uint32_t>(value); }
DEVICE float float_of(uint32_t bits) { return sycl::bit_cast<float>(bits); }
DEVICE float fma(float a, float b, float c) { return sycl::fma(a, b, c); }
DEVICE float fmin(float a, float b) { return sycl::fmin(a, b); }
DEVICE float fmax(float a, float b) { return sycl::fmax(a, b); }
DEVICE float fabs(float value) { return sycl::fabs(value); }
DEVICE float exp(float value) { return sycl::exp(value); }
DEVICE float tanh(float value) { return sycl::tanh(value); }
DEVICE float rsqrt(float value) { return sycl::rsqrt(value); }
DEVICE float log(float value) { return sycl::log(value); }
DEVICE float log2(float value) { return sycl::log2(value); }
DEVICE float log1p(float value) { return sycl::log1p(value); }
DEVICE uint64_t round_to_u64(float value) { return uint64_t(sycl::rint(value)); }
DEVICE int leading_zeros(uint32_t value) { return sycl::clz(value); }
DEVICE int leading_zeros(uint64_t value) { return sycl::clz(value); }

// SYCL bounds no error of its native functions, so these are the exact ones.
DEVICE float fast_exp2(float value) { return sycl::exp2(value); }
DEVICE float fast_log2(float value) { return sycl::log2(value); }
DEVICE float fast_reciprocal(float value) { return 1 / value; }

DEVICE float widen_f16(uint16_t bits) { return sycl::bit_cast<sycl::half>(bits); }

DEVICE uint32_t round_to_f16x2(float low, float high) {
  return sycl::bit_cast<uint32_t>(sycl::half2(low, high));
}

// SYCL's own bfloat16 links a device library at run time, which crashes with SYCL_CACHE_PERSISTENT.
DEVICE uint32_t round_to_bf16x2(float low, float high) {
  return bf16_of(bits_of(low)) | bf16_of(bits_of(high)) << 16;
}

// No Intel GPU that this is built for has an fp8 conversion.
constexpr bool kMayConvertFp8 = false;
uint32_t round_to_fp8x2(float low, float high);

inline sycl::queue& queue_of(const Context& context) {
  return *static_cast<sycl::queue*>(context.stream);
}

template <class Kernel>
struct Entry {
  Kernel kernel;
  sycl::local_accessor<typename Kernel::Shared> shared;

  DEVICE void operator()(sycl::nd_item<1>) const { kernel(shared[0]); }

  auto get(sycl::ext::oneapi::experimental::properties_tag) const {
    namespace oneapi = sycl::ext::oneapi::experimental;
    if constexpr (Kernel::kManyRegisters && LLM_KERNELS_XMX) {
      return oneapi::properties{oneapi::sub_group_size<kWarp>,
                                sycl::ext::intel::experimental::grf_size<256>};
    } else {
      return oneapi::properties{oneapi::sub_group_size<kWarp>};
    }
  }
};

template <class Kernel>
void launch(const Kernel& kernel, int64_t blocks, int threads, Context& context) {
  static_assert(sizeof(typename Kernel::Shared) <= kSharedBytes);
  expect_at_most(INT32_MAX, blocks);
  try {
    const bool on_host = traits(context).on_host;
    queue_of(context).submit([&](sycl::handler& handler) {
      handler.parallel_for(sycl::nd_range<1>(blocks * threads, threads),
                           Entry<Kernel>{kernel, {1, handler}});
    });
    // torch does not wait before it reads or frees a CPU tensor.
    if (on_host) queue_of(context).wait_and_throw();
  } catch (const sycl::exception& error) {
    throw std::runtime_error(std::string("llm-kernels: SYCL could not launch a kernel: ") +
                             error.what());
  }
}

}  // namespace llm_kernels::device

#include "vendor/plain.h"
