#include "cache.h"

#include <algorithm>
#include <chrono>
#include <vector>

#include "policy.h"

namespace stoker {

constexpr int64_t kUnavailable = int64_t{1} << 45;  // UNAVAILABLE in stoker/kernels/placement.py

void assign(Cpu&, const int32_t* ids, int32_t* routes, int32_t* hits, int32_t* fetched, int32_t* host,
            int32_t* all_slot_of, int64_t* all_scores, int32_t* owners, int64_t* slot_scores, int64_t* clock,
            const int32_t* gain, const int32_t* lift, const SplitRule* rule, Transfers* transfers, int64_t* counters,
            int layer, int count, int scored_from, int first_expert, int end_expert, int experts, int slots, int gains,
            int lifts, int slices) {
  enum Place { kNowhere, kHit, kFetched, kShared, kHost };
  int32_t* slot_of = all_slot_of + layer * experts;
  int64_t* scores = all_scores + layer * experts;
  const auto wanted = [&](int id) { return id >= first_expert && id < end_expert; };
  std::vector<int> tokens(experts), uses(experts), misses;
  for (int route = 0; route < count; ++route)
    if (wanted(ids[route])) {
      ++tokens[ids[route]];
      uses[ids[route]] += route >= scored_from;
    }

  const int64_t now = ++*clock;
  const auto cpu_cost = [&](int expert) {
    return std::max<int64_t>(rule->cpu_cost, int64_t{rule->cpu_token_cost} * tokens[expert]);
  };
  std::vector<Place> places(experts, kNowhere);
  int64_t cpu_time = rule->cpu_start_cost;
  int active = 0;
  for (int expert = 0; expert < experts; ++expert) {
    if (!tokens[expert]) continue;
    if (uses[expert]) scores[expert] = ScoreTables{gain, lift, gains, lifts}.raised(scores[expert], now, uses[expert]);
    ++active;
    places[expert] = slot_of[expert] >= 0 ? kHit : kHost;
    if (places[expert] == kHit) {
      slot_scores[slot_of[expert]] = kUnavailable;  // until the victims are chosen
    } else {
      misses.push_back(expert);
      cpu_time += cpu_cost(expert);
    }
  }

  rank_misses(misses.begin(), misses.end(), tokens.data(), scores);
  int fetches = 0, fetched_slices = 0;
  transfers->device_share = transfers->host_share = {-1, 0, 0};
  for (const int expert : misses) {
    const int victim = std::min_element(slot_scores, slot_scores + slots) - slot_scores;
    if (slot_scores[victim] == kUnavailable || fetches == rule->max_fetches) break;
    // Slice j goes if the link has it before the CPU, relieved of those before it, would be done.
    const int64_t cost = cpu_cost(expert), lead = slices * (cpu_time - int64_t{rule->link_cost} * fetches) + cost - 1;
    const int moved = std::clamp<int64_t>(lead / (rule->link_cost + cost), 0, slices);
    if (!moved) break;
    transfers->list()[fetches++] = {expert, victim};
    fetched_slices += moved;
    cpu_time -= cost;
    places[expert] = moved == slices ? kFetched : kShared;
    if (owners[victim] >= 0) all_slot_of[owners[victim]] = -1;
    owners[victim] = layer * experts + expert;
    slot_of[expert] = victim;
    slot_scores[victim] = kUnavailable;
    if (moved < slices) {
      transfers->device_share = {victim, 0, moved};
      transfers->host_share = {expert, moved, slices};
      break;
    }
  }
  for (int expert = 0; expert < experts; ++expert)
    if (tokens[expert] && slot_of[expert] >= 0) slot_scores[slot_of[expert]] = scores[expert];
  transfers->fetched_slices = fetched_slices;
  transfers->host_experts = misses.size() - fetched_slices / slices;

  for (int route = 0; route < count; ++route) {
    const int id = ids[route];
    const Place place = wanted(id) ? places[id] : kNowhere;
    hits[route] = place == kHit ? slot_of[id] : -1;
    fetched[route] = place == kFetched || place == kShared ? slot_of[id] : -1;
    host[route] = place == kHost || place == kShared ? id : -1;
    routes[route] = std::max(hits[route], fetched[route]);
  }
  if (counters) {
    counters[0] += active;
    counters[1] += misses.size();
    counters[2] += fetches;
  }
}

void fetch(Cpu& cpu, Transfers* transfers, bool rest, const uintptr_t* addresses, uint8_t* memory,
           const int64_t* offsets, int64_t slice_bytes, int slices) {
  constexpr int64_t kPiece = 256 * 1024;
  const int first = rest ? transfers->fetched_slices : 0;
  const int end = rest ? round_up(first, slices) : transfers->fetched_slices, pieces = ceil_div(slice_bytes, kPiece);
  cpu.pool.run((end - first) * pieces, [&](int task, int) {
    const int slice = first + task / pieces;
    const auto [expert, slot] = transfers->list()[slice / slices];
    const int64_t done = task % pieces * kPiece, at = slice % slices * slice_bytes + done;
    std::memcpy(memory + offsets[slot] + at, reinterpret_cast<const uint8_t*>(addresses[expert]) + at,
                std::min(kPiece, slice_bytes - done));
  });
}

void add_clock(Cpu&, uint64_t* nanoseconds, const Transfers* transfers, int weight) {
  const std::chrono::nanoseconds now = std::chrono::steady_clock::now().time_since_epoch();
  if (transfers->fetched_slices + transfers->host_experts) *nanoseconds += weight * uint64_t(now.count());
}

}  // namespace stoker
