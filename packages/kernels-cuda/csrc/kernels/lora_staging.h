// How an expand keeps its low-rank rows in shared memory: as left operands of the matrix product.
#pragma once

#include "portable/collective.h"
#include "portable/lora_range.h"
#include "ptx/mma.h"

namespace llm_kernels {

constexpr int kGroup = 32;  // columns, and
constexpr int kChunk = 32;  // ranks, that a 16-byte access by each lane covers

struct alignas(16) Fragment {
  uint32_t words[4];
};
using Staged = Fragment[2][device::kWarp];  // one chunk of 16 low-rank rows

// Stages the lane's eight ranks of a row in the upper (0) or lower (1) half.
template <class T>
DEVICE void stage_half(Staged& staged, int half, const Pack<T, 8>& pack) {
#pragma unroll
  for (int i = 0; i < 4; ++i) staged[i / 2][lane()].words[i % 2 * 2 + half] = pack.words[i];
}

// The scale of a fragment's row, given the top magnitude of each lane's part.
DEVICE float row_scale(float top) {
  return range_scale(device::float_of(lanes_max<4>(device::bits_of(top))));
}

}  // namespace llm_kernels
