#pragma once

#include <cstdint>

namespace llm_kernels::cpu {

// Writes the indices of the k largest of `count` keys, best first, a tie going to the lowest index.
// `count` is at most kMaxExperts.
void rank_by_sorting(const int32_t* keys, int32_t count, int32_t k, int32_t* best);

}  // namespace llm_kernels::cpu
