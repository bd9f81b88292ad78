// The expert cache's policy and its copies. stoker/kernels/placement.py describes the tables and the rules.
// stoker/kernels/gpu/cache.py is the GPU's version, and the two must decide identically.
#pragma once

#include "ops.h"

namespace stoker {

struct SplitRule {
  int32_t max_fetches, link_cost, cpu_cost, cpu_token_cost, cpu_start_cost;
};

struct Promotion {
  int32_t owner, slot, first, end;
};

struct Transfers {
  int32_t fetched_slices, host_experts;
  alignas(16) Share device_share;
  alignas(16) Share host_share;
  alignas(16) Promotion promotion;

  struct Copy {
    int32_t expert, slot;
  };
  Copy* list() { return reinterpret_cast<Copy*>(this + 1); }
};

void assign(Cpu&, const int32_t* ids, int32_t* routes, int32_t* hits, int32_t* fetched, int32_t* host,
            int32_t* all_slot_of, int64_t* all_scores, int32_t* owners, int64_t* slot_scores, int64_t* clock,
            Promotion* promotion, const int32_t* gain, const int32_t* lift, const SplitRule* rule, Transfers* transfers,
            int64_t* counters, int layer, int count, int scored_from, int first_expert, int end_expert, int idle_units,
            int record_units, int top_k, int experts, int slots, int gains, int lifts, int slices, bool is_prefetch);
void fetch(Cpu&, Transfers* transfers, const uintptr_t* addresses, uint8_t* memory, const int64_t* offsets,
           int64_t slice_bytes, int slices, bool is_ring);
void promote(Cpu&, const Transfers* transfers, const uintptr_t* addresses, uint8_t* memory, const int64_t* offsets);
void add_clock(Cpu&, uint64_t* nanoseconds, const Transfers* transfers, int weight);

}  // namespace stoker
