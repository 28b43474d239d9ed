// The end of Hopper's product. Rounded sums go through shared memory, which turns fragments into
// rows of the result, and from there through the gate.
#pragma once

#include "linear/gate.h"
#include "ptx/arithmetic.h"
#include "sm90/product_shared.h"

namespace llm_kernels {

using Quad = Pack<float, 4>;

template <int kCount>
DEVICE Quad quad_of(const float (&sums)[kCount], int i) {
  return Quad::of([&](int j) { return sums[4 * i + j]; });
}

template <int kCount>
DEVICE void add_quad(float (&sums)[kCount], int i, const Quad* from) {
  const uint4 words = *reinterpret_cast<const uint4*>(from);
  const Quad quad{{words.x, words.y, words.z, words.w}};
#pragma unroll
  for (int j = 0; j < 4; ++j) sums[4 * i + j] += quad[j];
}

// Stores one slab of staged tokens. Eight threads take a token.
template <class Shared>
class ResultWriter {
  using T = typename Shared::T;
  using Job = typename Shared::Job;

 public:
  DEVICE ResultWriter(const ProductParams& params, const Job& job, const Work& work, int slab)
      : p_(params),
        job_(job),
        first_(work.first),
        in_slab_(lane() % 8 * (params.gated ? 4 : 8)),
        column_((work.first_slab + slab) * params.slab_width + in_slab_),
        count_(column_ < params.width ? work.count : 0) {}

  static DEVICE bool is_plain(const ProductParams& p) { return !p.gated && !p.product.addend.data; }

  // Row `staged` of `tile` is the work's token `token`. This form has no branches.
  DEVICE void write_plain(const char* tile, int staged, int token, bool wanted) const {
    const auto values = read<8>(tile, staged, 0);
    T* to = place_in(p_.product.out, token);
    if (wanted && token < count_) values.store(to);
  }

  // The same for `kCount` tokens, `step` apart, with a bit of `wanted` for each.
  template <int kCount>
  DEVICE void write_any(const char* tile, int staged, int token, int step, uint32_t wanted) const {
    const Product& product = p_.product;
    if (product.gate == Gate::silu && !product.addend.data) {
#pragma unroll
      for (int i = 0; i < kCount; ++i, staged += step, token += step) {
        const auto values =
            gated(Activation::silu, read<4>(tile, staged, 0), read<4>(tile, staged, 1));
        T* to = place_in(product.out, token);
        if (wanted >> i & 1 && token < count_) values.store(to);
      }
      return;
    }
#pragma unroll 1
    for (int i = 0; i < kCount; ++i, staged += step, token += step) {
      if (!(wanted >> i & 1) || token >= count_) continue;
      T* to = place_in(product.out, token);
      if (p_.gated) {
        gated(product.gate, added<4>(tile, staged, token, 0), added<4>(tile, staged, token, 1))
            .store(to);
      } else {
        added<8>(tile, staged, token, 0).store(to);
      }
    }
  }

 private:
  template <int N>
  DEVICE Pack<T, N> read(const char* tile, int staged, int half) const {
    using Words = std::conditional_t<N == 8, uint4, uint2>;
    const int byte = (in_slab_ + half * kSlabRows / 2) * sizeof(T);
    const Words words =
        *reinterpret_cast<const Words*>(tile + swizzled_offset<kSwizzleBytes>(staged, byte));
    if constexpr (N == 8)
      return {{words.x, words.y, words.z, words.w}};
    else
      return {{words.x, words.y}};
  }

  template <int N>
  DEVICE Pack<T, N> added(const char* tile, int staged, int token, int half) const {
    const auto values = read<N>(tile, staged, half);
    if (!p_.product.addend.data) return values;
    const auto addend = Pack<T, N>::load(place_in(p_.product.addend, token) + half * p_.width);
    return Pack<T, N>::of([&](int i) { return values[i] + addend[i]; });
  }

  DEVICE T* place_in(const Matrix& matrix, int token) const {
    const int listed = job_.out_rows[token],
              row = p_.product.groups.out_rows ? listed : first_ + token;
    const void* place =
        step_wide(static_cast<T*>(matrix.data) + column_, row, matrix.stride * sizeof(T));
    return static_cast<T*>(const_cast<void*>(place));
  }

  const ProductParams& p_;
  const Job& job_;
  const int first_, in_slab_, column_, count_;
};

}  // namespace llm_kernels
