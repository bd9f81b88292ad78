#include "cache.h"

#include <algorithm>
#include <chrono>
#include <vector>

#include "policy.h"

namespace stoker {

// As in stoker/kernels/placement.py.
constexpr int64_t kEmpty = 0, kUnavailable = int64_t{1} << 45, kCopyUnit = 256;
enum Counter { kActive, kMissing, kFetched, kCopied = 4 };

void assign(Cpu&, const int32_t* ids, int32_t* routes, int32_t* hits, int32_t* fetched, int32_t* host,
            int32_t* all_slot_of, int64_t* all_scores, int32_t* owners, int64_t* slot_scores, int64_t* clock,
            Promotion* promotion, const int32_t* gain, const int32_t* lift, const SplitRule* rule, Transfers* transfers,
            int64_t* counters, int layer, int count, int scored_from, int first_expert, int end_expert, int idle_units,
            int record_units, int top_k, int experts, int slots, int gains, int lifts, int slices, bool is_prefetch) {
  enum Outcome { kNowhere, kHit, kWhole, kSplit, kHost };
  int32_t* slot_of = all_slot_of + layer * experts;
  int64_t* scores = all_scores + layer * experts;
  const auto wanted = [&](int id) { return id >= first_expert && id < end_expert; };
  std::vector<int> tokens(experts), uses(experts), misses;
  for (int route = 0; route < count; ++route)
    if (wanted(ids[route])) {
      tokens[ids[route]] += is_prefetch ? top_k - route % top_k : 1;
      uses[ids[route]] += route >= scored_from;
    }

  const int64_t now = *clock += !is_prefetch;
  const auto cpu_cost = [&](int expert) {
    return std::max<int64_t>(rule->cpu_cost, int64_t{rule->cpu_token_cost} * tokens[expert]);
  };
  std::vector<Outcome> outcomes(experts, kNowhere);
  int64_t cpu_time = rule->cpu_start_cost;
  int active = 0;
  for (int expert = 0; expert < experts; ++expert) {
    if (!tokens[expert]) continue;
    if (uses[expert]) scores[expert] = ScoreTables{gain, lift, gains, lifts}.raised(scores[expert], now, uses[expert]);
    ++active;
    outcomes[expert] = slot_of[expert] >= 0 ? kHit : kHost;
    if (outcomes[expert] == kHit) {
      slot_scores[slot_of[expert]] = kUnavailable;  // until the victims are chosen
    } else {
      misses.push_back(expert);
      cpu_time += cpu_cost(expert);
    }
  }

  const int promoting = promotion->first < promotion->end ? promotion->slot : -1;
  const auto find_victim = [&] {
    int victim = -1;
    int64_t lowest = kUnavailable;
    for (int slot = 0; slot < slots; ++slot) {
      if (slot_scores[slot] >= lowest || slot == promoting) continue;
      if (is_prefetch && owners[slot] >= 0 && owners[slot] / experts == layer - 1) continue;
      victim = slot, lowest = slot_scores[slot];
    }
    return victim;
  };
  const bool promotes = !is_prefetch && idle_units > 0 && promoting < 0;
  const int max_fetches = is_prefetch ? idle_units / record_units : rule->max_fetches;
  rank_misses(misses.begin(), misses.end(), tokens.data(), scores);
  int fetches = 0, fetched_slices = 0;
  transfers->device_share = transfers->host_share = {-1, 0, 0};
  for (const int expert : misses) {
    // Slice j is fetched if the PCIe link would deliver it before the CPU, without the earlier slices, would finish.
    const int64_t cost = cpu_cost(expert), lead = slices * (cpu_time - int64_t{rule->link_cost} * fetches) + cost - 1;
    const int moved = fetches < max_fetches ? std::clamp<int64_t>(lead / (rule->link_cost + cost), 0, slices) : 0;
    const int victim = moved || promotes ? find_victim() : -1, owner = layer * experts + expert;
    if (victim < 0) break;
    const bool stays = moved == slices || promotes;
    if (owners[victim] >= 0) all_slot_of[owners[victim]] = -1;
    owners[victim] = stays ? owner : -1;
    slot_of[expert] = stays ? victim : -1;
    slot_scores[victim] = stays ? kUnavailable : kEmpty;
    if (moved) {
      transfers->list()[fetches++] = {expert, victim};
      fetched_slices += moved;
      cpu_time -= cost;
      outcomes[expert] = moved == slices ? kWhole : kSplit;
    }
    if (moved == slices) continue;
    if (promotes) *promotion = {owner, victim, record_units / slices * moved, record_units};
    if (moved) {
      transfers->device_share = {victim, 0, moved};
      transfers->host_share = {expert, moved, slices};
    }
    break;
  }
  for (int expert = 0; expert < experts; ++expert)
    if (tokens[expert] && slot_of[expert] >= 0) slot_scores[slot_of[expert]] = scores[expert];
  transfers->fetched_slices = fetched_slices;
  transfers->host_experts = misses.size() - fetched_slices / slices;
  if (counters) counters[kCopied] += int64_t{record_units} / slices * fetched_slices;
  if (is_prefetch) return;
  transfers->promotion = *promotion;
  transfers->promotion.end = promotion->first = std::min(promotion->first + idle_units, promotion->end);

  for (int route = 0; route < count; ++route) {
    const int id = ids[route];
    const Outcome outcome = wanted(id) ? outcomes[id] : kNowhere;
    hits[route] = outcome == kHit ? slot_of[id] : -1;
    fetched[route] = outcome == kWhole ? slot_of[id] : outcome == kSplit ? transfers->device_share.route : -1;
    host[route] = outcome == kHost || outcome == kSplit ? id : -1;
    routes[route] = std::max(hits[route], fetched[route]);
  }
  if (counters) {
    counters[kActive] += active;
    counters[kMissing] += misses.size();
    counters[kFetched] += fetches;
    counters[kCopied] += transfers->promotion.end - transfers->promotion.first;
  }
}

static void copy(Cpu& cpu, uint8_t* to, uintptr_t from, int64_t first, int64_t end) {
  constexpr int64_t kPiece = 128 * 1024;
  cpu.pool.run(ceil_div(end - first, kPiece), [&](int task, int) {
    const int64_t at = first + task * kPiece;
    std::memcpy(to + at, reinterpret_cast<const uint8_t*>(from) + at, std::min(kPiece, end - at));
  });
}

void fetch(Cpu& cpu, Transfers* transfers, const uintptr_t* addresses, uint8_t* memory, const int64_t* offsets,
           int64_t slice_bytes, int slices, bool is_ring) {
  for (int at = 0, left = transfers->fetched_slices; left > 0; left -= slices, ++at) {
    const auto [expert, slot] = transfers->list()[at];
    copy(cpu, memory + offsets[slot], addresses[is_ring ? at : expert], 0, std::min(left, slices) * slice_bytes);
  }
}

void promote(Cpu& cpu, const Transfers* transfers, const uintptr_t* addresses, uint8_t* memory,
             const int64_t* offsets) {
  const auto [owner, slot, first, end] = transfers->promotion;
  copy(cpu, memory + offsets[slot], addresses[owner], first * kCopyUnit, end * kCopyUnit);
}

void add_clock(Cpu&, uint64_t* nanoseconds, const Transfers* transfers, int weight) {
  const std::chrono::nanoseconds now = std::chrono::steady_clock::now().time_since_epoch();
  if (transfers->fetched_slices + transfers->host_experts) *nanoseconds += weight * uint64_t(now.count());
}

}  // namespace stoker
