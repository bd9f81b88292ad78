// A work-stealing thread pool. Each thread is assigned an equal run of a job's tasks, which keeps its reads sequential.
// When that run is done, the thread steals half of what another has left, since cores differ in speed from each other
// and from moment to moment.
//
// Every task is claimed before it runs, and a job ends when its tasks have ended, not when every thread has checked in.
// So a thread that has no core, or is asleep, delays nothing.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace stoker {

// Paces one wait for another thread. It spins at first, and then yields its core.
class Backoff {
 public:
  // Returns how long this wait has lasted.
  std::chrono::nanoseconds pause();

 private:
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

struct alignas(8) Tasks {
  int size() const { return end - begin; }

  int begin, end;
};

class WorkerPool {
 public:
  // The tasks that one thread claims in one job.
  class Claims {
   public:
    // Moves on to the next tasks, if any are left.
    bool next();

    const int thread;
    Tasks tasks;

   private:
    friend WorkerPool;
    Claims(WorkerPool& pool, int thread, Tasks first) : thread(thread), tasks(first), pool_(pool) {}

    WorkerPool& pool_;
    int finished_ = 0;
  };

  // `threads` includes the thread that calls a job. `heartbeat`, if given, increases as that thread finishes tasks.
  explicit WorkerPool(int threads, std::atomic<int32_t>* heartbeat = nullptr);
  ~WorkerPool();

  int threads() const { return queues_.size(); }

  // Calls body(claims) on each of the first `max_threads` threads that gets any of [0, tasks), and returns when all
  // have ended. The body runs `claims.tasks` until `claims.next()` is false. Only one thread may call this at a time.
  template <class Body>
  void share(int tasks, int max_threads, const Body& body) {
    const auto call = [](const void* body, Claims& claims) { (*static_cast<const Body*>(body))(claims); };
    dispatch({call, &body}, tasks, max_threads);
  }

  // Works as `share` does, but calls body(task, thread), for tasks that pass nothing on to the next.
  template <class Body>
  void run(int tasks, const Body& body) {
    share(tasks, threads(), [&](Claims& claims) {
      do {
        for (int task = claims.tasks.begin; task < claims.tasks.end; ++task) body(task, claims.thread);
      } while (claims.next());
    });
  }

  // Returns the tasks that a thread starts with.
  static Tasks initial_tasks(int tasks, int max_threads, int thread);

  // Makes the thread call `step` while it has no job, for as long as `step` returns true. Call this from inside a task.
  // A step must be short, and refer to nothing that may end with the job.
  void when_idle(int thread, std::function<bool()> step) { queues_[thread].idle_step = std::move(step); }

 private:
  struct Callback {
    void (*call)(const void* body, Claims& claims);
    const void* body;
  };

  // A thread's unclaimed tasks. Each thread spins on a cache line of its own, so a small job starts without contention.
  struct alignas(64) TaskQueue {
    bool is_empty() const { return left.load(std::memory_order_relaxed).size() == 0; }

    std::atomic<Tasks> left{Tasks{}};
    alignas(64) std::function<bool()> idle_step;  // only its own thread touches this
  };

  void dispatch(const Callback& job, int tasks, int max_threads);
  Tasks take_own(int thread);
  Tasks take_any(int thread);
  void work(int thread, Tasks first);
  template <class Idle>
  void use_idle_time(int thread, const Idle& idle);
  void serve(int thread);
  void stop();

  // The job cannot end while a thread holds a claim, so whoever has one may read `job_`.
  alignas(64) Callback job_{};
  std::vector<TaskQueue> queues_;
  std::atomic<int32_t>* const heartbeat_;
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
};

}  // namespace stoker
