#include "ranking.h"

#include <algorithm>

#include "launch/moe.h"

namespace llm_kernels::cpu {

void rank_by_sorting(const int32_t* keys, int32_t count, int32_t k, int32_t* best) {
  static_assert((kMaxExperts & (kMaxExperts - 1)) == 0, "the low bits hold the index");
  int64_t order[kMaxExperts];
  for (int32_t i = 0; i < count; ++i) order[i] = -int64_t{keys[i]} * kMaxExperts + i;
  std::nth_element(order, order + k, order + count);
  std::sort(order, order + k);
  for (int32_t i = 0; i < k; ++i) best[i] = static_cast<int32_t>(order[i] & (kMaxExperts - 1));
}

}  // namespace llm_kernels::cpu
