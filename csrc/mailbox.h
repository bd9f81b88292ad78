// The mailbox through which the device hands routes to CPU threads. stoker/kernels/mailbox.py gives the protocol.
#pragma once

#include "ops.h"

namespace stoker {

// Each side writes its own cache lines, apart from `busy` and `failed`.
struct Control {
  alignas(64) std::atomic<int32_t> posted;
  int32_t layer, tokens, weight_on_input;
  Share share;
  alignas(64) std::atomic<int32_t> answered;
  std::atomic<int32_t> busy;  // set by a GPU's post, and cleared when it need wait no longer
  alignas(64) std::atomic<int32_t> heartbeat;
  std::atomic<int32_t> reads_disk;  // if set, a CPU that acts as the device sleeps while it waits
  alignas(64) std::atomic<int32_t> failed;
};

struct Mailbox {
  Control* control;
  bf16* x;
  int32_t* routes;
  float* weights;
  bf16* out;
  int top_k;
};

// The device's side, for when the device is the CPU.
void post(Cpu&, const bf16* x, const int32_t* routes, const float* weights, const Share* share, const int32_t* needed,
          Control* control, bf16* box_x, int32_t* box_routes, float* box_weights, int layer, bool weight_on_input,
          int tokens, int top_k, int hidden);
void await_answer(Cpu&, Control* control);

// A thread that sets `failed` once a post has waited for `patience_seconds` without a heartbeat. The device cannot
// decide that, because a GPU keeps running while the process is stopped, and would take the pause for a dead worker.
class MailboxWatchdog {
 public:
  // `control` must outlive `stop`.
  MailboxWatchdog(Control* control, double patience_seconds);
  ~MailboxWatchdog() { stop(); }

  void stop();

 private:
  void watch(Control* control, double patience_seconds);

  bool stopping_ = false;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::thread thread_;
};

// Sums over the answered posts. This is CpuWork in stoker/experts/host.py.
struct Work {
  double seconds, bytes;
  double posts, short_seconds, short_bytes, bytes_squared, byte_seconds, token_bytes;
};

// PinnedRing in stoker/experts/ring.py.
struct Ring {
  uint8_t* memory;
  int64_t slot_bytes;
};

class RamCache;
struct Transfers;

// The CPU's side: a thread that answers posts with a pool of its own, reading experts in place from the bank.
class Worker {
 public:
  // `offsets` is [layers, experts]. The mailbox, the bank and the offsets must outlive `stop`.
  Worker(const Isa& isa, int threads, Mailbox box, const uint8_t* bank, const int64_t* offsets, int experts,
         std::vector<ExpertLayout> layouts);
  ~Worker() { stop(); }

  // Makes the worker read experts from the slots of `ram`, and lets posts ask for experts to be staged. Call it before
  // the first post.
  void read_through(RamCache* ram) { ram_ = ram; }
  // Makes the worker copy the experts that it stages to `ring`. Call it before the first post.
  void copy_through(const Ring& ring) { ring_ = ring; }
  // Says that posts are about to come. The device cannot wake a thread, so a sleeping worker would notice them late.
  void wake();
  void stop();
  Work work();

 private:
  struct Size {
    double bytes, token_bytes;
  };

  Size size_of_post();
  void add_work(Size size, int tokens, double seconds);
  void run_post();
  void stage(int layer, Transfers* transfers, bool scored);
  void serve();
  bool wait_for_post(int32_t seen);

  Cpu cpu_;
  const Mailbox box_;
  const uint8_t* const bank_;
  const int64_t* const offsets_;
  const int experts_;
  const std::vector<ExpertLayout> layouts_;
  std::atomic<RamCache*> ram_{nullptr};
  Ring ring_{};
  std::atomic<bool> woken_{false}, stopping_{false};
  std::vector<int> routed_;  // each expert's tokens in a post
  Work work_{};
  std::mutex mutex_, work_mutex_;
  std::condition_variable wake_;
  std::thread thread_;
};

}  // namespace stoker
