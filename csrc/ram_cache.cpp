#include "ram_cache.h"

#include <limits>
#include <utility>

#include "policy.h"

namespace stoker {

constexpr int64_t kEmptyScore = 0, kUnseenScore = 1;  // as in stoker/kernels/placement.py
// A wave this large keeps a disk busy. A prompt's misses reuse the slots of the wave before last, and leave the rest.
constexpr size_t kWaveExperts = 32;

RamCache::RamCache(Control* control, ReadQueue& reads, RamSlots slots, std::vector<int32_t> gain,
                   std::vector<int32_t> lift)
    : control_(*control),
      reads_(reads),
      slots_(std::move(slots)),
      gain_(std::move(gain)),
      lift_(std::move(lift)),
      slot_of_(slots_.fitting.size() * slots_.experts, -1),
      owners_(slots_.offsets.size(), -1),
      holds_(owners_.size()),
      scores_(slot_of_.size(), kUnseenScore),
      clock_(kUnseenScore + lift_.size()) {
  control_.reads_disk = 1;
}

void RamCache::run(int layer, const int32_t* routes, int count, int scored_from, const Run& run) {
  std::lock_guard lock(mutex_);
  Experts tokens(slots_.experts), uses(slots_.experts), in_wave(slots_.experts);
  for (int route = 0; route < count; ++route)
    if (routes[route] >= 0) ++tokens[routes[route]], uses[routes[route]] += route >= scored_from;
  std::vector<int32_t> slots(count);
  load_in_waves(layer, tokens, uses, [&](const Experts& wave) {
    std::fill(in_wave.begin(), in_wave.end(), -1);
    for (const int expert : wave) in_wave[expert] = slot_of(layer, expert);
    for (int route = 0; route < count; ++route) slots[route] = routes[route] < 0 ? -1 : in_wave[routes[route]];
    run(slots.data());
    for (const int expert : wave) --holds_[in_wave[expert]];
  });
}

void RamCache::stage(int layer, Transfers* transfers, bool scored) {
  std::lock_guard lock(mutex_);
  for (const int slot : std::exchange(staged_, {})) --holds_[slot];
  Experts tokens(slots_.experts);
  for (int copy = 0; copy < transfers->fetched_slices; ++copy) tokens[transfers->list()[copy].expert] = 1;
  load_in_waves(layer, tokens, scored ? tokens : Experts(slots_.experts), [&](const Experts& wave) {
    for (const int expert : wave) {
      staged_.push_back(slot_of(layer, expert));
      slots_.addresses[layer * slots_.experts + expert] = slots_.first_address + slots_.offsets[staged_.back()];
    }
  });
}

void RamCache::load_in_waves(int layer, const Experts& tokens, const Experts& uses,
                             const std::function<void(const Experts&)>& use) {
  if (control_.failed) return fail();
  // The clock ticks once per layer, though a layer may come here several times in a step, or not at all.
  const int layers = slots_.fitting.size();
  clock_ += layers == 1 ? 1 : (layer - std::exchange(last_layer_, layer) + layers) % layers;

  const ScoreTables tables{gain_.data(), lift_.data(), int(gain_.size()), int(lift_.size())};
  int64_t* scores = scores_.data() + layer * slots_.experts;
  Experts ready, misses;
  for (int expert = 0; expert < slots_.experts; ++expert) {
    if (!tokens[expert]) continue;
    if (uses[expert]) scores[expert] = tables.raised(scores[expert], clock_, uses[expert]);
    const int slot = slot_of(layer, expert);
    (slot < 0 ? misses : ready).push_back(expert);
    if (slot >= 0) ++holds_[slot];
  }
  active += ready.size() + misses.size();
  missing += misses.size();
  rank_misses(misses.begin(), misses.end(), tokens.data(), scores);

  for (auto next = misses.begin(); !ready.empty() || next != misses.end();) {
    Experts wave;
    while (next != misses.end() && wave.size() < kWaveExperts && place(layer, *next)) wave.push_back(*next++);
    if (ready.empty() && wave.empty()) return fail();  // more were staged than there is room for
    if (!ready.empty()) use(ready);
    if (!reads_.wait(control_.heartbeat)) return fail();
    ready = std::move(wave);
  }
}

// Gives the expert the lowest-scored slot that is not held, and starts to read it. Returns false if all are held.
bool RamCache::place(int layer, int expert) {
  int victim = -1;
  int64_t lowest = std::numeric_limits<int64_t>::max();
  for (int slot = 0; slot < slots_.fitting[layer]; ++slot) {
    const int64_t score = owners_[slot] < 0 ? kEmptyScore : scores_[owners_[slot]];
    if (score < lowest && !holds_[slot]) victim = slot, lowest = score;
  }
  if (victim < 0) return false;
  if (owners_[victim] >= 0) slot_of_[owners_[victim]] = -1;
  owners_[victim] = layer * slots_.experts + expert;
  slot_of(layer, expert) = victim;
  ++holds_[victim];
  for (int part = 0; part < slots_.parts[layer]; ++part) reads_.add({layer, expert, victim, part});
  return true;
}

// The device finishes its step before the host looks at FAILED. Until then it fetches zeros, which any kernel can run.
void RamCache::fail() {
  std::fill_n(slots_.addresses, slot_of_.size(), slots_.first_address + slots_.blank_offset);
  control_.failed = 1;
}

}  // namespace stoker
