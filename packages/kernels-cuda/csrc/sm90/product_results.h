// The end of Hopper's product. Rounded sums go through shared memory, which turns fragments into
// rows of the result, and from there through the gate.
#pragma once

#include "portable/linear/gate.h"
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
        column_(work.first_column + slab * params.slab_width + in_slab_),
        count_(column_ < min(params.width, work.first_column + params.block_width) ? work.count
                                                                                   : 0) {}

  // Row `staged` of `tile` is the work's token `token`. This form has no branches.
  DEVICE void write_plain(const char* tile, int staged, int token, bool wanted) const {
    const auto values = read<8>(tile, staged, 0);
    T* to = place_of(token);
    if (wanted && token < count_) values.store(to);
  }

  // The same through the gate for `kCount` tokens, `step` apart, with a bit of `wanted` for each.
  template <int kCount>
  DEVICE void write_gated(const char* tile, int staged, int token, int step,
                          uint32_t wanted) const {
    const auto write = [&](Gate gate, int i) {
      const int row = staged + i * step, own = token + i * step;
      const auto values = gated(gate, read<4>(tile, row, 0), read<4>(tile, row, 1));
      T* to = place_of(own);
      if (wanted >> i & 1 && own < count_) values.store(to);
    };
    if (p_.product.gate == Gate::silu) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) write(Gate::silu, i);
    } else {
#pragma unroll 1
      for (int i = 0; i < kCount; ++i) write(p_.product.gate, i);
    }
  }

 private:
  template <int N>
  DEVICE Pack<T, N> read(const char* tile, int staged, int half) const {
    using Words = std::conditional_t<N == 8, uint4, uint2>;
    const int byte = (in_slab_ + half * kSlabRows / 2) * sizeof(T);
    const Words words =
        *reinterpret_cast<const Words*>(tile + swizzled_offset<kSwizzleBytes>(staged, byte));
    if constexpr (N == 8) {
      return {{words.x, words.y, words.z, words.w}};
    } else {
      return {{words.x, words.y}};
    }
  }

  DEVICE T* place_of(int token) const {
    const Matrix& out = p_.product.out;
    const int listed = job_.out_rows[token];
    const int row = p_.product.groups.out_rows ? listed : first_ + token;
    const void* place = step_wide(static_cast<T*>(out.data) + column_, row, out.stride * sizeof(T));
    return static_cast<T*>(const_cast<void*>(place));
  }

  const ProductParams& p_;
  const Job& job_;
  const int first_, in_slab_, column_, count_;
};

}  // namespace llm_kernels
