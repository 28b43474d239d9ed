// Floats as they lie in memory, and moving several in one access.
#pragma once

#include "portable/block.h"

namespace llm_kernels {

struct F16 {
  uint16_t bits;
};

struct Bf16 {
  uint16_t bits;
};

// Elements of T in a 16-byte access.
template <class T>
constexpr int kWide = 16 / sizeof(T);

template <class T, int N>
struct alignas(min<size_t>(16, sizeof(T) * N)) Pack {
  using Word = std::conditional_t<sizeof(T) * N == 2, uint16_t, uint32_t>;
  static constexpr int kWords = sizeof(T) * N / sizeof(Word);
  Word words[kWords];

  // A GPU faults on a misaligned pack. The tests' CPU device would not, so there it misses instead.
  template <class Element>
  static DEVICE Element* at(Element* address) {
#ifdef LLM_KERNELS_MISS_IF_MISALIGNED
    address -= reinterpret_cast<uintptr_t>(address) % alignof(Pack) / sizeof(T);
#endif
    return address;
  }

  static DEVICE Pack load(const T* from) { return *reinterpret_cast<const Pack*>(at(from)); }

  DEVICE void store(T* to) const {
    if constexpr (kWords == 4) {
      device::store16(at(to), words);
    } else {
      *reinterpret_cast<Pack*>(at(to)) = *this;
    }
  }

  static DEVICE Pack load_or_zeros(const T* from, bool present) {
    Pack pack{};
    if (present) pack = load(from);
    return pack;
  }

  static DEVICE Pack round(const float (&values)[N]) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        pack.words[i] = device::bits_of(values[i]);
      } else {
        const float low = values[2 * i], high = values[min(2 * i + 1, N - 1)];
        pack.words[i] = Word(std::is_same_v<T, F16> ? device::round_to_f16x2(low, high)
                                                    : device::round_to_bf16x2(low, high));
      }
    }
    return pack;
  }

  // Rounds value(i) for each i.
  template <class Value>
  static DEVICE Pack of(Value value) {
    float values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = value(i);
    return round(values);
  }

  DEVICE float operator[](int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return device::float_of(words[i]);
    } else if constexpr (std::is_same_v<T, F16>) {
      return device::widen_f16(uint16_t(words[i / 2] >> (i % 2 * 16)));
    } else {
      const uint32_t word = words[i / 2];
      return device::float_of(i % 2 ? word & 0xFFFF0000u : word << 16);
    }
  }
};

template <class T>
DEVICE float load_float(const T* from) {
  return Pack<T, 1>::load(from)[0];
}

template <class T>
DEVICE void store_float(T* to, float value) {
  Pack<T, 1>::round({value}).store(to);
}

template <class T>
DEVICE T* row_of(const Matrix& matrix, int64_t row) {
  return static_cast<T*>(matrix.data) + row * matrix.stride;
}

// Whether accesses of `bytes` work at `data` and at every multiple of each of `steps`, which count
// elements of `element` bytes.
template <class... Steps>
bool aligned(int bytes, int element, const void* data, Steps... steps) {
  return (reinterpret_cast<uintptr_t>(data) | ... | uintptr_t(steps * element)) % bytes == 0;
}

// The same for 16-byte accesses to the rows of a matrix.
template <class... Steps>
bool wide_rows(Float type, const Matrix& matrix, Steps... steps) {
  return aligned(16, size_of(type), matrix.data, matrix.stride, steps...);
}

template <class... Steps>
bool wide_rows(Float type, const Rows& rows, Steps... steps) {
  return aligned(16, size_of(type), rows.data, rows.outer_stride, rows.middle_stride,
                 rows.inner_stride, steps...);
}

inline Rows as_rows(const Matrix& matrix) { return {matrix.data, matrix.stride, 0, 0}; }

// Calls visit(T{}) with the type that `type` names.
template <class Visit>
void with_type(Float type, Visit&& visit) {
  switch (type) {
    case Float::f16:
      return visit(F16{});
    case Float::bf16:
      return visit(Bf16{});
    case Float::f32:
      return visit(float{});
  }
}

template <class Visit>
void with_half_type(Float type, Visit&& visit) {
  type == Float::f16 ? visit(F16{}) : visit(Bf16{});
}

// Calls visit(T{}, Int<N>{}), where N elements of T make one access: 16 bytes, or one element.
template <class Visit>
void with_pack(Float type, bool wide, Visit&& visit) {
  with_type(type, [&](auto element) {
    wide ? visit(element, Int<kWide<decltype(element)>>{}) : visit(element, Int<1>{});
  });
}

}  // namespace llm_kernels
