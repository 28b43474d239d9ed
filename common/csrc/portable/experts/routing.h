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

}  // namespace llm_kernels
