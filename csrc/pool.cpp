#include "pool.h"

#include <algorithm>

namespace stoker {

using namespace std::chrono_literals;

// Workers stay hot across the gap between two layers or two tokens: waking one costs as much as an expert.
constexpr auto kStayAwake = 3ms;
constexpr auto kSpinBeforeYielding = 20us;

std::chrono::nanoseconds Backoff::pause() {
  const auto waited = std::chrono::steady_clock::now() - start_;
  if (waited > kSpinBeforeYielding) std::this_thread::yield();
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
  return waited;
}

Pool::Pool(int threads, std::atomic<int32_t>* heartbeat) : seats_(threads), heartbeat_(heartbeat) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&Pool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

template <class Idle>
void Pool::use_idle_time(int thread, const Idle& idle) {
  std::function<bool()>& step = seats_[thread].idle_step;
  while (step && idle() && step()) continue;
  step = nullptr;
}

void Pool::dispatch(const Job& job) {
  if (job.tasks <= 0) return;
  if (job.tasks == 1) return run_task(job, 0, 0);
  const int offers = std::min(job.tasks, threads());
  job_ = job;
  next_task_.store(offers, std::memory_order_relaxed);
  unfinished_.store(job.tasks, std::memory_order_relaxed);
  for (int thread = 1; thread < offers; ++thread) seats_[thread].offered.store(true, std::memory_order_release);
  if (sleepers_.fetch_add(0) > 0) {  // also the fence: a worker that lies down later sees its offer
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  work(0, 0);
  for (int thread = 1; thread < offers; ++thread)
    if (seats_[thread].offered.load(std::memory_order_relaxed) && seats_[thread].offered.exchange(false))
      work(thread, 0);
  const auto waiting = [&] { return unfinished_.load(std::memory_order_acquire) > 0; };
  use_idle_time(0, waiting);
  for (Backoff backoff; waiting();) backoff.pause();
}

void Pool::run_task(const Job& job, int task, int thread) {
  job.call(job.body, task, thread);
  if (thread == 0 && heartbeat_) heartbeat_->fetch_add(1, std::memory_order_relaxed);
}

void Pool::work(int first_task, int thread) {
  const Job job = job_;
  int finished = 0;
  for (int task = first_task; task < job.tasks; ++finished) {
    run_task(job, task, thread);
    task = job.tasks > threads() ? next_task_.fetch_add(1, std::memory_order_relaxed) : job.tasks;
  }
  unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Pool::serve(int thread) {
  Seat& seat = seats_[thread];
  while (!stopping_) {
    for (Backoff backoff; !seat.offered.load(std::memory_order_relaxed) && !stopping_;) {
      if (backoff.pause() < kStayAwake) continue;
      std::unique_lock lock(mutex_);
      ++sleepers_;
      if (!seat.offered && !stopping_) wake_.wait(lock);  // any job wakes it: the next may be for every thread
      --sleepers_;
      break;
    }
    if (seat.offered.exchange(false)) work(thread, thread);
    use_idle_time(thread, [&] { return !seat.offered.load(std::memory_order_relaxed); });
  }
}

}  // namespace stoker
