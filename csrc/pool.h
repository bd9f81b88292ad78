// The thread pool. Tasks are claimed, not dealt out, and a job ends when its tasks have, not when every thread has
// checked in. So a thread that has no core, or is asleep, holds nothing up.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace stoker {

// One wait for another thread: it spins at first, then offers its core to whoever has none.
class Backoff {
 public:
  // Returns how long this wait has lasted.
  std::chrono::nanoseconds pause();

 private:
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

class Pool {
 public:
  // `threads` counts the caller of `run`. `heartbeat`, if given, goes up as the caller finishes tasks.
  explicit Pool(int threads, std::atomic<int32_t>* heartbeat = nullptr);
  ~Pool();

  int threads() const { return workers_.size() + 1; }

  // Calls body(task, thread) for each task in [0, tasks), and returns when all have ended. One caller at a time.
  template <class Body>
  void run(int tasks, const Body& body) {
    dispatch({[](const void* body, int task, int thread) { (*static_cast<const Body*>(body))(task, thread); }, &body,
              tasks});
  }

 private:
  struct Job {
    void (*call)(const void* body, int task, int thread);
    const void* body;
    int tasks;
  };

  void dispatch(const Job& job);
  void run_task(const Job& job, int task, int thread);
  void work(int thread);
  void serve(int thread);
  void stop();

  // A claim that finds `unclaimed_` positive keeps the job from ending, so it may read `job_`.
  alignas(64) std::atomic<int> unclaimed_{0};
  alignas(64) Job job_{};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<int32_t>* const heartbeat_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
};

}  // namespace stoker
