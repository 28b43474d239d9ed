// From a token's slot to its expert and its adapter.
#pragma once

#include "launch/experts.h"
#include "portable/indexing.h"

namespace llm_kernels {

// Slot j of token t has the number t * k + j.
struct Routing {
  IndexTable ids;
  Indices map, adapter_indices;
  int64_t mapped;
  Divisor k;
  int32_t slots, experts, adapters;

  Routing() = default;
  explicit Routing(const ExpertsArgs& args)
      : ids(args.topk_ids),
        map(args.expert_map),
        adapter_indices(args.lora.indices),
        mapped(args.mapped),
        k(args.k),
        slots(args.tokens * args.k),
        experts(args.gate_up.experts),
        adapters(args.lora.adapters) {}

  // How many experts the router chose among.
  int64_t choices() const { return map.data ? mapped : experts; }

  DEVICE int32_t token_of(int32_t slot) const { return k.divide(slot).whole; }

  DEVICE IndexEntry id_of(int32_t slot) const {
    const auto [token, j] = k.divide(slot);
    return entry(ids, token, j);
  }

  // -1 if the slot adds nothing.
  DEVICE int32_t expert_for(int64_t id) const {
    if (map.data) id = in_range(id, mapped) ? read(map, id) : -1;
    return or_none(id, experts);
  }

  DEVICE int32_t expert_of(int32_t slot) const { return expert_for(id_of(slot).read()); }

  // -1 if it has none. Only for a call with adapters.
  DEVICE int32_t adapter_of(int32_t token) const {
    return or_none(read(adapter_indices, token), adapters);
  }
};

// Whether slots so seldom share an expert that each may read its own. On an H100 the tuned kernels
// gain by that at 8 tokens of Qwen3-30B-A3B (int4: 53 against 60 us) but not at 16 (87 against 83),
// and lose at 4 tokens on Mixtral's few experts.
inline bool are_few(const ExpertsArgs& args, const Routing& routing) {
  constexpr int kMostSlots = 64;
  return routing.slots <= kMostSlots &&
         (args.tokens <= 2 || 2 * routing.slots <= routing.choices());
}

}  // namespace llm_kernels
