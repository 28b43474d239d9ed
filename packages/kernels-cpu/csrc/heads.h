// Where a head's channels start. These are static for the reason that scalar.h gives.
#pragma once

#include "launch/attention.h"
#include "scalar.h"

namespace llm_kernels::cpu {

template <class T>
static T* head_of(const TokenHeads& heads, int64_t token, int64_t head) {
  return static_cast<T*>(heads.data) + token * heads.token_stride + head * heads.head_stride;
}

static inline int64_t offset_of(const PagedHeads& cache, int64_t page, int64_t row, int64_t head) {
  return page * cache.page_stride + row * cache.row_stride + head * cache.head_stride;
}

template <class T>
static T* head_of(const PagedHeads& cache, int64_t page, int64_t row, int64_t head) {
  return static_cast<T*>(cache.data) + offset_of(cache, page, row, head);
}

static inline float scale_of(const PagedHeads& cache, int64_t head) {
  return cache.scales.data ? cache.scales.data[head * cache.scales.stride] : 1.0f;
}

static inline float& lse_at(const Lse& lse, int64_t token, int64_t head) {
  return lse.data[token * lse.token_stride + head * lse.head_stride];
}

}  // namespace llm_kernels::cpu
