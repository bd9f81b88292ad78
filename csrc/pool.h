// The thread pool. Thread i is offered task i, and the other tasks go to whoever is free. Every task is claimed
// before it runs, and a job ends when its tasks have, not when every thread has checked in. So a thread that has
// no core, or is asleep, holds nothing up: the caller takes its task.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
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

  int threads() const { return seats_.size(); }

  // Calls body(task, thread) for each task in [0, tasks), and returns when all have ended. One caller at a time.
  template <class Body>
  void run(int tasks, const Body& body) {
    dispatch({[](const void* body, int task, int thread) { (*static_cast<const Body*>(body))(task, thread); }, &body,
              tasks});
  }

  // From inside a task: until its thread has another job, it calls `step` for as long as that returns true. A step is
  // short, and refers to nothing that may end with the job.
  void when_idle(int thread, std::function<bool()> step) { seats_[thread].idle_step = std::move(step); }

 private:
  struct Job {
    void (*call)(const void* body, int task, int thread);
    const void* body;
    int tasks;
  };

  // A cache line for each thread to spin on, so that a small job starts without contention.
  struct alignas(64) Seat {
    std::atomic<bool> offered{false};
    alignas(64) std::function<bool()> idle_step;  // only its own thread touches this
  };

  void dispatch(const Job& job);
  void run_task(const Job& job, int task, int thread);
  void work(int first_task, int thread);
  template <class Idle>
  void use_idle_time(int thread, const Idle& idle);
  void serve(int thread);
  void stop();

  // The job cannot end while a thread holds a claim, so whoever has one may read `job_`.
  alignas(64) Job job_{};
  std::vector<Seat> seats_;
  std::atomic<int32_t>* const heartbeat_;
  alignas(64) std::atomic<int> next_task_{0};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
};

}  // namespace stoker
