#include "mailbox.h"

#include <algorithm>
#include <utility>

namespace stoker {

using namespace std::chrono_literals;

constexpr auto kStayAwake = 200ms;  // after a post or a wake-up call
constexpr auto kDoze = 20ms;
constexpr int kShortPostTokens = 64;  // a longer one is a prompt, whose time goes by tokens and not by bytes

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

void await_answer(Cpu&, Control* control, float patience_seconds) {
  const auto waiting = [&] { return control->answered != control->posted && !control->failed; };
  while (waiting()) {
    const int32_t heartbeat = control->heartbeat;
    Backoff backoff;
    while (waiting() && backoff.pause() < std::chrono::duration<float>(patience_seconds)) continue;
    if (waiting() && control->heartbeat == heartbeat) control->failed = 1;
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
      if (backoff.pause() < kStayAwake) continue;
      std::unique_lock lock(mutex_);
      wake_.wait_for(lock, kDoze, [&] { return woken_.load(); });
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

void Worker::serve() {
  Control& control = *box_.control;
  for (int32_t seen = control.answered; wait_for_post(seen);) {
    seen = control.posted.load(std::memory_order_acquire);
    const auto began = std::chrono::steady_clock::now();
    const int layer = control.layer, tokens = control.tokens;
    const Size size = size_of_post();  // once it is answered, the device may write the next
    try {
      experts(cpu_, box_.x, layouts_[layer], bank_, offsets_ + layer * experts_, box_.routes, box_.weights,
              control.weight_on_input, &control.share, box_.out, tokens, box_.top_k, {});
    } catch (const std::bad_alloc&) {
      control.failed = 1;
    }
    control.answered.store(seen, std::memory_order_release);
    add_work(size, tokens, std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
  }
}

}  // namespace stoker
