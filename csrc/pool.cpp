#include "pool.h"

#include <algorithm>

namespace stoker {

using namespace std::chrono_literals;

// Workers keep spinning between two layers or two tokens, because waking one takes as long as running an expert.
constexpr auto kStayAwake = 3ms;
constexpr auto kSpinBeforeYielding = 20us;
// A thread claims this share of its remaining tasks, so that it works in long runs at first and leaves some to steal.
constexpr int kClaimOneIn = 4, kMostClaimed = 8;

std::chrono::nanoseconds Backoff::pause() {
  const auto waited = std::chrono::steady_clock::now() - start_;
  if (waited > kSpinBeforeYielding) std::this_thread::yield();
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
  return waited;
}

WorkerPool::WorkerPool(int threads, std::atomic<int32_t>* heartbeat) : queues_(threads), heartbeat_(heartbeat) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&WorkerPool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

WorkerPool::~WorkerPool() { stop(); }

void WorkerPool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

template <class Idle>
void WorkerPool::use_idle_time(int thread, const Idle& idle) {
  std::function<bool()>& step = queues_[thread].idle_step;
  while (step && idle() && step()) continue;
  step = nullptr;
}

Tasks WorkerPool::initial_tasks(int tasks, int max_threads, int thread) {
  max_threads = std::min(tasks, max_threads);
  if (thread >= max_threads) return {};
  return {int(int64_t{tasks} * thread / max_threads), int(int64_t{tasks} * (thread + 1) / max_threads)};
}

void WorkerPool::dispatch(const Callback& job, int tasks, int max_threads) {
  if (tasks <= 0) return;
  job_ = job;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int thread = 0; thread < std::min(tasks, max_threads); ++thread)
    queues_[thread].left.store(initial_tasks(tasks, max_threads, thread), std::memory_order_release);
  if (tasks > 1 && sleepers_.fetch_add(0) > 0) {  // also a fence, so a worker that sleeps later sees its tasks
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  work(0, take_any(0));
  const auto waiting = [&] { return unfinished_.load(std::memory_order_acquire) > 0; };
  use_idle_time(0, waiting);
  for (Backoff backoff; waiting();) backoff.pause();
}

Tasks WorkerPool::take_own(int thread) {
  std::atomic<Tasks>& left = queues_[thread].left;
  for (Tasks seen = left.load(); seen.size();) {
    const int cut = seen.begin + std::clamp(seen.size() / kClaimOneIn, 1, kMostClaimed);
    if (left.compare_exchange_weak(seen, {cut, seen.end})) return {seen.begin, cut};
  }
  return {};
}

// Call this only from the job's caller, or while a claim keeps the job alive, so that nothing else fills this thread's
// queue meanwhile.
Tasks WorkerPool::take_any(int thread) {
  Tasks taken = take_own(thread);
  for (int step = 1; !taken.size() && step < threads(); ++step) {
    std::atomic<Tasks>& left = queues_[(thread + step) % threads()].left;
    for (Tasks seen = left.load(); !taken.size() && seen.size();) {
      const int cut = seen.begin + seen.size() / 2;
      if (!left.compare_exchange_weak(seen, {seen.begin, cut})) continue;
      queues_[thread].left.store({cut + 1, seen.end}, std::memory_order_release);
      taken = {cut, cut + 1};
    }
  }
  return taken;
}

bool WorkerPool::Claims::next() {
  finished_ += tasks.size();
  if (thread == 0 && pool_.heartbeat_) pool_.heartbeat_->fetch_add(1, std::memory_order_relaxed);
  tasks = pool_.take_any(thread);
  return tasks.size();
}

void WorkerPool::work(int thread, Tasks first) {
  if (!first.size()) return;
  Claims claims(*this, thread, first);
  job_.call(job_.body, claims);
  unfinished_.fetch_sub(claims.finished_, std::memory_order_release);
}

void WorkerPool::serve(int thread) {
  TaskQueue& queue = queues_[thread];
  while (!stopping_) {
    for (Backoff backoff; queue.is_empty() && !stopping_;) {
      if (backoff.pause() < kStayAwake) continue;
      std::unique_lock lock(mutex_);
      ++sleepers_;
      // Any job wakes this thread, even one without tasks for it, since the next job may need every thread.
      if (!queue.left.load().size() && !stopping_) wake_.wait(lock);
      --sleepers_;
      break;
    }
    work(thread, take_own(thread));
    use_idle_time(thread, [&] { return queue.is_empty(); });
  }
}

}  // namespace stoker
