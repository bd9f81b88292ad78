// Replays routing through an expert cache that holds no weights. stoker/experts/simulator.py is its only caller.
#pragma once

#include <cstdint>
#include <vector>

namespace stoker {

struct Routing {
  const int16_t* ids;    // [tokens, layers, top_k]; the arrays of one value per route have this shape too
  const int64_t* steps;  // [tokens]
  int64_t tokens, layers, top_k, experts;

  // Calls visit(first token, end token) for each step, in order.
  template <class Visit>
  void each_step(Visit visit) const {
    for (int64_t first = 0, end = 0; first < tokens; first = end) {
      while (end < tokens && steps[end] == steps[first]) ++end;
      visit(first, end);
    }
  }

  // Calls visit(route) for each route of these tokens in this layer.
  template <class Visit>
  void each_route(int64_t first, int64_t end, int64_t layer, Visit visit) const {
    for (int64_t token = first; token < end; ++token)
      for (int64_t rank = 0; rank < top_k; ++rank) visit((token * layers + layer) * top_k + rank);
  }
};

// Marks one route for each distinct expert of a step and layer.
void mark_distinct(const Routing&, bool* distinct);

// Gives each route the time at which its expert is next used. The routing starts at a trace's `first_token`.
// `upcoming`, [layers, experts], holds the first uses after the routing's end, and is moved to its start.
void find_next_uses(const Routing&, int64_t first_token, int64_t* upcoming, int64_t* next_uses);

// Finds the slot with the lowest score, then the lowest index, in a tree of minima. Most score changes are rises, and
// most slots rise again before it matters, so the tree is updated for a rise only when that slot comes out lowest.
class SlotScores {
 public:
  explicit SlotScores(int slots);
  void set(int slot, int64_t score);
  void set_aside(int slot);  // excludes the slot from `lowest` until its next `set`
  int lowest();

 private:
  std::vector<uint64_t> keys_, tree_;
};

// Decides as `assign` in cache.h does when every miss is fetched.
class SimulatedCache {
 public:
  SimulatedCache(int layers, int experts, int slots, std::vector<int32_t> gain, std::vector<int32_t> lift);
  // With `next_uses`, the victim is the expert whose next use is furthest off (Belady's rule), and scores are ignored.
  void run(const Routing&, const int64_t* next_uses, bool* missed);

 private:
  void place(int layer, const int* first, const int* end);

  int experts_, slots_;
  std::vector<int32_t> gain_, lift_;
  int64_t clock_;
  std::vector<int> slot_of_, owners_;
  std::vector<int64_t> scores_, used_at_;  // per expert and per slot
  SlotScores slot_scores_;
  std::vector<int> tokens_, missing_, hits_, misses_;  // scratch for the current layer
};

}  // namespace stoker
