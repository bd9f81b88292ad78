#include "pool.h"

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

Pool::Pool(int threads, std::atomic<int32_t>* heartbeat) : heartbeat_(heartbeat) {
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

void Pool::dispatch(const Job& job) {
  if (job.tasks == 1) return run_task(job, 0, 0);
  job_ = job;
  unfinished_.store(job.tasks, std::memory_order_relaxed);
  unclaimed_ = job.tasks;
  if (sleepers_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  work(0);
  for (Backoff backoff; unfinished_.load(std::memory_order_acquire) > 0;) backoff.pause();
}

void Pool::run_task(const Job& job, int task, int thread) {
  job.call(job.body, task, thread);
  if (thread == 0 && heartbeat_) heartbeat_->fetch_add(1, std::memory_order_relaxed);
}

void Pool::work(int thread) {
  int finished = 0;
  for (int left; (left = unclaimed_.fetch_sub(1, std::memory_order_acquire)) > 0; ++finished) {
    run_task(job_, job_.tasks - left, thread);
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Pool::serve(int thread) {
  while (!stopping_) {
    for (Backoff backoff; unclaimed_.load(std::memory_order_relaxed) <= 0 && !stopping_;) {
      if (backoff.pause() < kStayAwake) continue;
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, [&] { return unclaimed_ > 0 || stopping_; });
      --sleepers_;
      break;
    }
    work(thread);
  }
}

}  // namespace stoker
