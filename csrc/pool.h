// The thread pool. Each thread is dealt an equal run of a job's tasks, which keeps its reads in one stream. When that
// is done it takes half of what another has left, since cores differ in speed, and from moment to moment.
//
// Every task is claimed before it runs, and a job ends when its tasks have, not when every thread has checked in. So
// a thread that has no core, or is asleep, holds nothing up.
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

struct alignas(8) Tasks {
  int size() const { return end - begin; }

  int begin, end;
};

class Pool {
 public:
  // What one thread takes on of one job.
  class Claims {
   public:
    // Moves on to the next tasks, if any are left.
    bool next();

    const int thread;
    Tasks tasks;

   private:
    friend Pool;
    Claims(Pool& pool, int thread, Tasks first) : thread(thread), tasks(first), pool_(pool) {}

    Pool& pool_;
    int finished_ = 0;
  };

  // `threads` counts the caller of a job. `heartbeat`, if given, goes up as the caller finishes tasks.
  explicit Pool(int threads, std::atomic<int32_t>* heartbeat = nullptr);
  ~Pool();

  int threads() const { return seats_.size(); }

  // Calls body(claims) on each of the first `hands` threads that gets any of [0, tasks), and returns when all have
  // ended. The body runs `claims.tasks` until `claims.next()` is false. One caller at a time.
  template <class Body>
  void share(int tasks, int hands, const Body& body) {
    const auto call = [](const void* body, Claims& claims) { (*static_cast<const Body*>(body))(claims); };
    dispatch({call, &body}, tasks, hands);
  }

  // The same with body(task, thread), for tasks that have nothing to pass on to the next.
  template <class Body>
  void run(int tasks, const Body& body) {
    share(tasks, threads(), [&](Claims& claims) {
      do {
        for (int task = claims.tasks.begin; task < claims.tasks.end; ++task) body(task, claims.thread);
      } while (claims.next());
    });
  }

  // The tasks that a thread starts with.
  static Tasks dealt(int tasks, int hands, int thread);

  // From inside a task: until its thread has another job, it calls `step` for as long as that returns true. A step is
  // short, and refers to nothing that may end with the job.
  void when_idle(int thread, std::function<bool()> step) { seats_[thread].idle_step = std::move(step); }

 private:
  struct Job {
    void (*call)(const void* body, Claims& claims);
    const void* body;
  };

  // A cache line for each thread to spin on, so that a small job starts without contention.
  struct alignas(64) Seat {
    bool is_empty() const { return left.load(std::memory_order_relaxed).size() == 0; }

    std::atomic<Tasks> left{Tasks{}};
    alignas(64) std::function<bool()> idle_step;  // only its own thread touches this
  };

  void dispatch(const Job& job, int tasks, int hands);
  Tasks take_own(int thread);
  Tasks take_any(int thread);
  void work(int thread, Tasks first);
  template <class Idle>
  void use_idle_time(int thread, const Idle& idle);
  void serve(int thread);
  void stop();

  // The job cannot end while a thread holds a claim, so whoever has one may read `job_`.
  alignas(64) Job job_{};
  std::vector<Seat> seats_;
  std::atomic<int32_t>* const heartbeat_;
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
};

}  // namespace stoker
