// Host RAM as a cache of experts on disk, with the device cache's policy. stoker/experts/disk/worker.py drives it.
#pragma once

#include <functional>

#include "cache.h"
#include "mailbox.h"
#include "read_queue.h"

namespace stoker {

// DiskBank in stoker/experts/disk/bank.py.
struct RamSlots {
  int experts;                   // per layer
  std::vector<int> fitting;      // per layer: how many of the first slots are large enough for its records
  std::vector<int> parts;        // per layer: how many reads make up a record
  std::vector<int64_t> offsets;  // each slot's offset
  int64_t blank_offset;          // the offset of a record of zeros
  int64_t first_address;         // the address of offset 0, as the device sees it
  int64_t* addresses;            // [layers, experts]: where the device finds an expert once it is staged
};

// A failure sets the mailbox's FAILED, and every call after it does nothing.
class RamCache {
 public:
  using Run = std::function<void(const int32_t* slots)>;

  RamCache(Control* control, ReadQueue& reads, RamSlots slots, std::vector<int32_t> gain, std::vector<int32_t> lift);

  // Calls `run` with the routes as slots, or -1, until every route has run: the hits first, then the misses in waves.
  // Each wave is read from disk while the one before it runs. Routes before `scored_from` raise no score.
  void run(int layer, const int32_t* routes, int count, int scored_from, const Run& run);

  // Reads the experts that the device is about to fetch, and writes their addresses. They stay in RAM until the next
  // call. They must be whole experts, and fill at most half of the layer's slots.
  void stage(int layer, Transfers* transfers, bool scored);

  void fail();

  const int64_t* offsets() const { return slots_.offsets.data(); }
  int64_t staged_offset(int layer, int expert) const {
    return slots_.addresses[layer * slots_.experts + expert] - slots_.first_address;
  }

  std::atomic<int64_t> active{0}, missing{0};  // sums of each call's distinct experts

 private:
  using Experts = std::vector<int>;

  // Calls `use` with experts whose slots are fully read and held. `use` has to release them.
  void load_in_waves(int layer, const Experts& tokens, const Experts& uses,
                     const std::function<void(const Experts&)>& use);
  bool place(int layer, int expert);
  int& slot_of(int layer, int expert) { return slot_of_[layer * slots_.experts + expert]; }

  Control& control_;
  ReadQueue& reads_;
  const RamSlots slots_;
  const std::vector<int32_t> gain_, lift_;
  std::vector<int> slot_of_, owners_, holds_, staged_;
  std::vector<int64_t> scores_;
  int64_t clock_;
  int last_layer_ = -1;
  std::mutex mutex_;
};

}  // namespace stoker
