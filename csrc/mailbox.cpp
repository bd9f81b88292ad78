#include "mailbox.h"

#include <algorithm>
#include <cstring>
#include <utility>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "ram_cache.h"

namespace stoker {

using namespace std::chrono_literals;

constexpr auto kStayAwake = 200ms;  // after a post or a wake-up call
constexpr std::chrono::nanoseconds kLongestSleep = 250ms;
constexpr int kShortPostTokens = 64;     // a longer post is a prompt, whose time depends on tokens and not on bytes
constexpr int kScoredPromptTokens = 16;  // _PREFILL_SCORED_TOKENS in stoker/startup/backends.py
constexpr auto kDiskSleep = 50us;
constexpr int64_t kRingTaskBytes = 32 * 1024;  // small, so that even one expert is shared evenly between threads
constexpr int kChecks = 30;  // how often the watchdog checks within `patience_seconds`

// A post's kind is its `layer` divided by the number of layers. A staging post carries a layer's Transfers in place of
// routes.
enum PostKind { kRun, kStage, kStageUnscored };

void post(Cpu&, const bf16* x, const int32_t* routes, const float* weights, const Share* share, const int32_t* needed,
          Control* control, bf16* box_x, int32_t* box_routes, float* box_weights, int layer, bool weight_on_input,
          int tokens, int top_k, int hidden) {
  if ((needed && !*needed) || control->failed) return;
  std::copy_n(x, int64_t{tokens} * hidden, box_x);
  std::copy_n(routes, tokens * top_k, box_routes);
  std::copy_n(weights, tokens * top_k, box_weights);
  control->layer = layer;
  control->tokens = tokens;
  control->weight_on_input = weight_on_input;
  control->share = share ? *share : Share{-1, 0, 0};
  ++control->posted;
}

void await_answer(Cpu&, Control* control) {
  for (Backoff backoff; control->answered != control->posted && !control->failed;) {
    backoff.pause();
    if (control->reads_disk) std::this_thread::sleep_for(kDiskSleep);  // the threads that read the disk need this core
  }
}

MailboxWatchdog::MailboxWatchdog(Control* control, double patience_seconds)
    : thread_(&MailboxWatchdog::watch, this, control, patience_seconds) {}

void MailboxWatchdog::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  if (thread_.joinable()) thread_.join();
}

// The watchdog counts its checks instead of reading a clock, so a pause of the process counts as one check.
void MailboxWatchdog::watch(Control* control, double patience_seconds) {
  const std::chrono::duration<double> interval(patience_seconds / kChecks);
  std::unique_lock lock(mutex_);
  std::pair<int32_t, int32_t> seen;
  for (int silent = 0; !wake_.wait_for(lock, interval, [&] { return stopping_; });) {
    const std::pair progress{control->answered.load(), control->heartbeat.load()};
    const bool stands_still = std::exchange(seen, progress) == progress && control->posted != progress.first;
    silent = stands_still ? silent + 1 : 0;
    if (silent >= kChecks) control->failed = 1;
    if (control->failed) control->busy = 0;
  }
}

Worker::Worker(const Isa& isa, int threads, Mailbox box, const uint8_t* bank, const int64_t* offsets, int experts,
               std::vector<ExpertLayout> layouts)
    : cpu_(isa, threads, &box.control->heartbeat),
      box_(box),
      bank_(bank),
      offsets_(offsets),
      experts_(experts),
      layouts_(std::move(layouts)),
      routed_(experts),
      thread_(&Worker::serve, this) {}

void Worker::wake() {
  std::lock_guard lock(mutex_);
  woken_ = true;
  wake_.notify_one();
}

void Worker::stop() {
  stopping_ = true;
  wake();
  if (thread_.joinable()) thread_.join();
}

bool Worker::wait_for_post(int32_t seen) {
  const auto posted = [&] { return box_.control->posted.load(std::memory_order_acquire) != seen; };
  while (!posted() && !stopping_) {
    woken_ = false;
    for (Backoff backoff; !posted() && !woken_ && !stopping_;) {
      const auto waited = backoff.pause();
      if (waited < kStayAwake) continue;
      // A post that comes with no wake-up call is late by a tenth of the silence before it, at most.
      std::unique_lock lock(mutex_);
      wake_.wait_for(lock, std::min(waited / 10, kLongestSleep), [&] { return woken_.load(); });
    }
  }
  return !stopping_;
}

Work Worker::work() {
  std::lock_guard lock(work_mutex_);
  return work_;
}

Worker::Size Worker::size_of_post() {
  const Control& control = *box_.control;
  const ExpertLayout& layout = layouts_[control.layer];
  const int32_t *first = box_.routes, *end = first + control.tokens * box_.top_k;
  for (const int32_t* route = first; route < end; ++route)
    if (*route >= 0) ++routed_[*route];
  Size size{};
  for (const int32_t* route = first; route < end; ++route) {
    if (*route < 0 || !routed_[*route]) continue;
    const Share& share = control.share;
    const double bytes =
        layout.slice_bytes * (share.route == *route ? share.end_slice - share.first_slice : layout.slices);
    size.bytes += bytes;
    size.token_bytes += bytes * std::exchange(routed_[*route], 0);
  }
  return size;
}

void Worker::add_work(Size size, int tokens, double seconds) {
  std::lock_guard lock(work_mutex_);
  work_.seconds += seconds;
  work_.bytes += size.bytes;
  if (tokens > kShortPostTokens || !size.bytes) return;
  work_.posts += 1;
  work_.short_seconds += seconds;
  work_.short_bytes += size.bytes;
  work_.bytes_squared += size.bytes * size.bytes;
  work_.byte_seconds += size.bytes * seconds;
  work_.token_bytes += size.token_bytes;
}

void Worker::run_post() {
  const Control& control = *box_.control;
  const int layer = control.layer, tokens = control.tokens;
  const auto run = [&](const int64_t* offsets, const int32_t* routes, const Share* share) {
    experts(cpu_, box_.x, layouts_[layer], bank_, offsets, routes, box_.weights, control.weight_on_input, share,
            box_.out, tokens, box_.top_k, {});
  };
  RamCache* const ram = ram_;
  if (!ram) return run(offsets_ + layer * experts_, box_.routes, &control.share);
  const int unscored = tokens > kShortPostTokens ? tokens - kScoredPromptTokens : 0;
  ram->run(layer, box_.routes, tokens * box_.top_k, unscored * box_.top_k,
           [&](const int32_t* slots) { run(ram->offsets(), slots, nullptr); });
}

// Writes past the CPU's caches, since the device reads a line far more slowly while a core holds it.
static void copy_for_device(uint8_t* to, const uint8_t* from, int64_t bytes) {
#ifdef __SSE2__
  constexpr int kLine = 64, kAhead = 2048;
  for (int64_t line = 0; line < bytes; line += kLine) {
    prefetch(from + line + kAhead);
    for (int64_t at = line; at < line + kLine; at += sizeof(__m128i))
      _mm_stream_si128((__m128i*)(to + at), _mm_loadu_si128((const __m128i*)(from + at)));
  }
  _mm_sfence();
#else
  std::memcpy(to, from, bytes);
#endif
}

void Worker::stage(int layer, Transfers* transfers, bool scored) {
  RamCache* const ram = ram_;
  if (ram) ram->stage(layer, transfers, scored);
  if (!ring_.memory) return;
  const Transfers::Copy* copies = transfers->list();
  const int64_t record_bytes = layouts_[layer].slice_bytes * layouts_[layer].slices;
  const int count = transfers->fetched_slices, tasks_each = ceil_div(record_bytes, kRingTaskBytes);
  cpu_.pool.run(count * tasks_each, [&](int task, int) {
    const int slot = task / tasks_each, expert = copies[slot].expert;
    const int64_t at = task % tasks_each * kRingTaskBytes;
    const uint8_t* record = bank_ + (ram ? ram->staged_offset(layer, expert) : offsets_[layer * experts_ + expert]);
    copy_for_device(ring_.memory + slot * ring_.slot_bytes + at, record + at, std::min(kRingTaskBytes, record_bytes - at));
  });
}

void Worker::serve() {
  cpu_.row_invariant = false;  // which experts the CPU runs depends on the step anyway
  Control& control = *box_.control;
  for (int32_t seen = control.answered; wait_for_post(seen);) {
    seen = control.posted.load(std::memory_order_acquire);
    const auto began = std::chrono::steady_clock::now();
    const int layers = layouts_.size(), kind = control.layer / layers, tokens = control.tokens;
    // Measured now, since the device may overwrite a post once it is answered.
    const Size size = kind == kRun ? size_of_post() : Size{};
    RamCache* const ram = ram_;
    try {
      if (kind == kRun) {
        run_post();
      } else {
        stage(control.layer % layers, reinterpret_cast<Transfers*>(box_.routes), kind == kStage);
      }
    } catch (const std::bad_alloc&) {
      if (ram) ram->fail();
      control.failed = 1;
    }
    control.busy.store(0, std::memory_order_release);  // first, since the next post may follow the answer at once
    control.answered.store(seen, std::memory_order_release);
    if (kind != kRun) continue;
    add_work(size, tokens, std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
  }
}

}  // namespace stoker
