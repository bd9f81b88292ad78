#include "pool.h"

#include <algorithm>

namespace stoker {

using namespace std::chrono_literals;

// Workers stay hot across the gap between two layers or two tokens: waking one costs as much as an expert.
constexpr auto kStayAwake = 3ms;
constexpr auto kSpinBeforeYielding = 20us;
// A thread claims this share of what it has left, so that it works in long runs at first and can be helped at the end.
constexpr int kClaimOneIn = 4, kMostClaimed = 8;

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

Tasks Pool::dealt(int tasks, int hands, int thread) {
  hands = std::min(tasks, hands);
  if (thread >= hands) return {};
  return {int(int64_t{tasks} * thread / hands), int(int64_t{tasks} * (thread + 1) / hands)};
}

void Pool::dispatch(const Job& job, int tasks, int hands) {
  if (tasks <= 0) return;
  job_ = job;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int thread = 0; thread < std::min(tasks, hands); ++thread)
    seats_[thread].left.store(dealt(tasks, hands, thread), std::memory_order_release);
  if (tasks > 1 && sleepers_.fetch_add(0) > 0) {  // also the fence: a worker that lies down later sees its tasks
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  work(0, take_any(0));
  const auto waiting = [&] { return unfinished_.load(std::memory_order_acquire) > 0; };
  use_idle_time(0, waiting);
  for (Backoff backoff; waiting();) backoff.pause();
}

Tasks Pool::take_own(int thread) {
  std::atomic<Tasks>& left = seats_[thread].left;
  for (Tasks seen = left.load(); seen.size();) {
    const int cut = seen.begin + std::clamp(seen.size() / kClaimOneIn, 1, kMostClaimed);
    if (left.compare_exchange_weak(seen, {cut, seen.end})) return {seen.begin, cut};
  }
  return {};
}

// Only for the job's caller, or while a claim keeps the job alive: nothing else may fill this thread's seat meanwhile.
Tasks Pool::take_any(int thread) {
  Tasks taken = take_own(thread);
  for (int step = 1; !taken.size() && step < threads(); ++step) {
    std::atomic<Tasks>& left = seats_[(thread + step) % threads()].left;
    for (Tasks seen = left.load(); !taken.size() && seen.size();) {
      const int cut = seen.begin + seen.size() / 2;
      if (!left.compare_exchange_weak(seen, {seen.begin, cut})) continue;
      seats_[thread].left.store({cut + 1, seen.end}, std::memory_order_release);
      taken = {cut, cut + 1};
    }
  }
  return taken;
}

bool Pool::Claims::next() {
  finished_ += tasks.size();
  if (thread == 0 && pool_.heartbeat_) pool_.heartbeat_->fetch_add(1, std::memory_order_relaxed);
  tasks = pool_.take_any(thread);
  return tasks.size();
}

void Pool::work(int thread, Tasks first) {
  if (!first.size()) return;
  Claims claims(*this, thread, first);
  job_.call(job_.body, claims);
  unfinished_.fetch_sub(claims.finished_, std::memory_order_release);
}

void Pool::serve(int thread) {
  Seat& seat = seats_[thread];
  while (!stopping_) {
    for (Backoff backoff; seat.is_empty() && !stopping_;) {
      if (backoff.pause() < kStayAwake) continue;
      std::unique_lock lock(mutex_);
      ++sleepers_;
      // Any job wakes it: the next may be for every thread.
      if (!seat.left.load().size() && !stopping_) wake_.wait(lock);
      --sleepers_;
      break;
    }
    work(thread, take_own(thread));
    use_idle_time(thread, [&] { return seat.is_empty(); });
  }
}

}  // namespace stoker
