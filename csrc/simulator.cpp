#include "simulator.h"

#include <utility>

#include "policy.h"

namespace stoker {

constexpr int64_t kEmpty = 0, kUnseen = 1;    // EMPTY and UNSEEN in stoker/kernels/placement.py
constexpr int64_t kNever = int64_t{1} << 43;  // _NEVER in stoker/experts/simulator.py
constexpr int kSlotBits = 20;                 // a key is a score, then a slot
constexpr uint64_t kAside = ~uint64_t{0};

void mark_distinct(const Routing& routing, bool* distinct) {
  std::vector<int64_t> seen_in(routing.layers * routing.experts, -1);
  routing.each_step([&](int64_t first, int64_t end) {
    for (int64_t layer = 0; layer < routing.layers; ++layer)
      routing.each_route(first, end, layer, [&](int64_t route) {
        distinct[route] = std::exchange(seen_in[layer * routing.experts + routing.ids[route]], first) != first;
      });
  });
}

void find_next_uses(const Routing& routing, int64_t first_token, int64_t* upcoming, int64_t* next_uses) {
  for (int64_t end = routing.tokens, first = end; end > 0; end = first) {
    while (first > 0 && routing.steps[first - 1] == routing.steps[end - 1]) --first;
    // Time orders steps, then layers, then ids, which is the order of waves.
    const int64_t start = (first_token + first) * routing.layers * routing.experts;
    for (int64_t layer = 0; layer < routing.layers; ++layer) {
      const auto owner = [&](int64_t route) { return layer * routing.experts + routing.ids[route]; };
      routing.each_route(first, end, layer, [&](int64_t route) { next_uses[route] = upcoming[owner(route)]; });
      routing.each_route(first, end, layer, [&](int64_t route) { upcoming[owner(route)] = start + owner(route); });
    }
  }
}

SlotScores::SlotScores(int slots) : keys_(slots), tree_(2 * slots, kAside) {
  for (int slot = 0; slot < slots; ++slot) set(slot, kEmpty);
}

inline void SlotScores::set(int slot, int64_t score) {
  uint64_t* tree = tree_.data();
  const uint64_t key = keys_[slot] = uint64_t(score) << kSlotBits | slot;
  for (size_t node = keys_.size() + slot; node && tree[node] > key; node /= 2) tree[node] = key;
}

inline void SlotScores::set_aside(int slot) { keys_[slot] = kAside; }

inline int SlotScores::lowest() {
  uint64_t *tree = tree_.data(), *keys = keys_.data();
  for (uint64_t least = tree[1];;) {
    const int slot = least & ((1 << kSlotBits) - 1);
    if (keys[slot] == least) return slot;
    size_t node = keys_.size() + slot;
    for (tree[node] = least = keys[slot]; node > 1; node /= 2) tree[node / 2] = least = std::min(least, tree[node ^ 1]);
  }
}

SimulatedCache::SimulatedCache(int layers, int experts, int slots, std::vector<int32_t> gain, std::vector<int32_t> lift)
    : experts_(experts),
      slots_(slots),
      gain_(std::move(gain)),
      lift_(std::move(lift)),
      clock_(kUnseen + lift_.size()),
      slot_of_(layers * experts, -1),
      owners_(slots, -1),
      scores_(layers * experts, kUnseen),
      used_at_(slots),
      slot_scores_(slots),
      tokens_(experts),
      missing_(experts),
      hits_(experts),
      misses_(experts) {}

void SimulatedCache::run(const Routing& routing, const int64_t* next_uses, bool* missed) {
  const ScoreTables tables{gain_.data(), lift_.data(), int(gain_.size()), int(lift_.size())};
  const int16_t* ids = routing.ids;
  int *tokens = tokens_.data(), *missing = missing_.data();
  std::vector<int> active(experts_ + 1);
  routing.each_step([&](int64_t first, int64_t end) {
    const bool in_waves = std::min<int64_t>((end - first) * routing.top_k, experts_) > slots_;
    const int wave_ids = in_waves ? slots_ : experts_;
    for (int layer = 0; layer < routing.layers; ++layer) {
      int64_t* scores = &scores_[layer * experts_];
      int* active_end = active.data();
      routing.each_route(first, end, layer, [&](int64_t route) {
        const int id = *active_end = ids[route];
        active_end += !tokens[id]++;
        if (next_uses) scores[id] = kUnseen + kNever - next_uses[route];
      });
      if (in_waves) std::sort(active.data(), active_end);
      int* wave = active.data();
      for (int first_id = 0; first_id < experts_; first_id += wave_ids) {
        int* wave_end = in_waves ? std::lower_bound(wave, active_end, first_id + wave_ids) : active_end;
        const int64_t now = ++clock_;
        if (!next_uses)
          std::for_each(wave, wave_end, [&](int id) { scores[id] = tables.raised(scores[id], now, tokens[id]); });
        place(layer, wave, wave_end);
        wave = wave_end;
      }
      routing.each_route(first, end, layer, [&](int64_t route) {
        const int id = ids[route];
        missed[route] = missing[id];
        tokens[id] = 0;
      });
    }
  });
}

// The experts must be distinct, and no more numerous than the slots.
void SimulatedCache::place(int layer, const int* first, const int* end) {
  int *slot_of = &slot_of_[layer * experts_], *owners = owners_.data(), *missing = missing_.data();
  const int64_t now = clock_, *scores = &scores_[layer * experts_];
  int64_t* used_at = used_at_.data();
  int *hits_end = hits_.data(), *misses_end = misses_.data();
  std::for_each(first, end, [&](int expert) {  // branchless, since a branch would be mispredicted
    const int absent = missing[expert] = slot_of[expert] < 0;
    *hits_end = *misses_end = expert;
    hits_end += !absent;
    misses_end += absent;
  });
  const auto use = [&](int expert) {
    used_at[slot_of[expert]] = now;
    slot_scores_.set(slot_of[expert], scores[expert]);
  };
  std::for_each(hits_.data(), hits_end, use);

  rank_misses(misses_.data(), misses_end, tokens_.data(), scores);
  bool any_aside = false;
  std::for_each(misses_.data(), misses_end, [&](int expert) {
    int victim;
    while (used_at[victim = slot_scores_.lowest()] == now) {
      slot_scores_.set_aside(victim);
      any_aside = true;
    }
    if (owners[victim] >= 0) slot_of_[owners[victim]] = -1;
    owners[victim] = layer * experts_ + expert;
    slot_of[expert] = victim;
    use(expert);
  });
  if (any_aside) std::for_each(first, end, use);
}

}  // namespace stoker
