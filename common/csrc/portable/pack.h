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

constexpr float kLog2E = 1.44269504f, kLn2 = 0.69314718f;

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

  // Joins element(i), a pack of one, for each i.
  template <class Element>
  static DEVICE Pack join(Element element) {
    Pack pack{};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      pack.words[i * kWords / N] |= Word(element(i).words[0]) << i % (N / kWords) * 16;
    }
    return pack;
  }

  // Elements [first, first + M).
  template <int M>
  DEVICE Pack<T, M> part(int first) const {
    return Pack<T, M>::join([&](int i) {
      const int n = first + i;
      return Pack<T, 1>{
          {typename Pack<T, 1>::Word(words[n * kWords / N] >> n % (N / kWords) * 16)}};
    });
  }

  // Loads `count` elements from any address, and zeros for the rest. Whole words need no joining,
  // so a thread does not wait for them here.
  static DEVICE Pack load_unaligned(const T* from, int count) {
    constexpr int M = N / kWords;
    if (M > 1 && (reinterpret_cast<uintptr_t>(from) / sizeof(T) | count) % M != 0) {
      return join([&](int i) { return Pack<T, 1>::load_or_zeros(from + i, i < count); });
    }
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      pack.words[i] = Pack<T, M>::load_or_zeros(from + i * M, i * M < count).words[0];
    }
    return pack;
  }

  // Stores `count` elements at any address.
  DEVICE void store_unaligned(T* to, int count) const {
    if (count == N) return store_at_phase<0>(to);
#pragma unroll
    for (int i = 0; i < N - 1; ++i) {
      if (i < count) part<1>(i).store(to + i);
    }
  }

  // Stores the fewest aligned pieces: each costs L2 as much as a wide one.
  template <int kPhase>
  DEVICE void store_at_phase(T* to) const {
    constexpr int kPeriod = 8 / sizeof(T);
    if constexpr (kPhase + 1 < kPeriod) {
      if (reinterpret_cast<uintptr_t>(to) / sizeof(T) % kPeriod != kPhase)
        return store_at_phase<kPhase + 1>(to);
    }
    store_pieces<kPhase, 0>(to);
  }

  template <int kPhase, int kFirst>
  DEVICE void store_pieces(T* to) const {
    if constexpr (kFirst < N) {
      constexpr int kPlace = (kPhase + kFirst) | int(8 / sizeof(T)), kLeft = N - kFirst;
      constexpr int M = min(kPlace & -kPlace, kLeft == 3 ? 2 : kLeft);
      part<M>(kFirst).store(to + kFirst);
      store_pieces<kPhase, kFirst + M>(to);
    }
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

// The same two where the type is known only at run time.
DEVICE float load_as(Float type, const void* data, int64_t offset) {
  if (type == Float::f32) return load_float(static_cast<const float*>(data) + offset);
  if (type == Float::f16) return load_float(static_cast<const F16*>(data) + offset);
  return load_float(static_cast<const Bf16*>(data) + offset);
}

DEVICE void store_as(Float type, void* data, int64_t offset, float value) {
  if (type == Float::f32) return store_float(static_cast<float*>(data) + offset, value);
  if (type == Float::f16) return store_float(static_cast<F16*>(data) + offset, value);
  store_float(static_cast<Bf16*>(data) + offset, value);
}

// Splits a row of any alignment into items of N elements that lie apart, so that a warp's accesses
// are adjacent. The last elements may repeat earlier ones, which keeps all of them in the row: so
// an output must not be an input.
template <class T, int N>
struct Apart {
  int64_t items, last;

  explicit Apart(int64_t columns) : items(ceil_div(columns, N)), last(columns - items) {}

  DEVICE int64_t offset(int i) const { return min(i * items, last); }

  DEVICE Pack<T, N> load(const T* first, bool present) const {
    return Pack<T, N>::join(
        [&](int i) { return Pack<T, 1>::load_or_zeros(first + offset(i), present); });
  }

  DEVICE void store(T* first, const Pack<T, N>& values) const {
#pragma unroll
    for (int i = 0; i < N; ++i) values.template part<1>(i).store(first + offset(i));
  }
};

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
