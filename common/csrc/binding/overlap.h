// Whether strided tensors can share memory. kernels_common/_overlap.py is the same rule in Python.
//
// Both tests are sound, not exact: they accept no true overlap, and may refuse an exotic layout.
#pragma once

#include <cstdint>

namespace llm_kernels::binding {

// The bytes of a tensor that has elements.
struct Footprint {
  static constexpr int kMaxSteps = 8;

  // A dimension longer than 1, with its stride in bytes.
  struct Step {
    int64_t size, stride;
  };

  int64_t start;
  int64_t item_size;
  int64_t extent;  // from the first byte to past the last
  int count;
  Step steps[kMaxSteps];

  // The extent without the strides that are multiples of `period`.
  int64_t extent_within(int64_t period) const {
    int64_t bytes = item_size;
    for (int i = 0; i < count; ++i) {
      if (steps[i].stride % period != 0) bytes += (steps[i].size - 1) * steps[i].stride;
    }
    return bytes;
  }
};

inline bool operator==(const Footprint& a, const Footprint& b) {
  bool same = a.start == b.start && a.item_size == b.item_size && a.count == b.count;
  for (int i = 0; same && i < a.count; ++i) {
    same = a.steps[i].size == b.steps[i].size && a.steps[i].stride == b.steps[i].stride;
  }
  return same;
}

// False if each stride steps over all that the smaller strides reach.
inline bool may_overlap_itself(const Footprint& footprint) {
  for (int i = 0; i < footprint.count; ++i) {
    const int64_t stride = footprint.steps[i].stride;
    int64_t reach = footprint.item_size;
    for (int j = 0; j < footprint.count; ++j) {
      const Footprint::Step& other = footprint.steps[j];
      if (j != i && other.stride <= stride) reach += (other.size - 1) * other.stride;
    }
    if (stride < reach) return true;
  }
  return false;
}

// False if the byte ranges are disjoint, outright or modulo a stride of either tensor. The second
// case admits slices that interleave, such as the q and k of a fused qkv.
inline bool may_overlap(const Footprint& a, const Footprint& b) {
  const int64_t distance = b.start - a.start;
  if (distance >= a.extent || -distance >= b.extent) return false;
  for (int i = 0; i < a.count + b.count; ++i) {
    const int64_t period = i < a.count ? a.steps[i].stride : b.steps[i - a.count].stride;
    if (period == 0) continue;
    int64_t phase = distance % period;
    if (phase < 0) phase += period;
    if (a.extent_within(period) <= phase && phase <= period - b.extent_within(period)) return false;
  }
  return true;
}

}  // namespace llm_kernels::binding
