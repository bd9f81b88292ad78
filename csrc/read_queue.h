// The reads that the RAM cache is waiting for. Python's threads take them, since checkpoints are decoded there.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>

namespace stoker {

struct Read {
  int layer, expert, slot, part;
};

// The queue closes for good once a read has failed or stalled, or after `close`, because a slot may be half written.
class ReadQueue {
 public:
  explicit ReadQueue(double patience_seconds) : patience_(patience_seconds) {}

  void add(Read read) {
    std::lock_guard lock(mutex_);
    waiting_.push_back(read);
    ++unfinished_;
    added_.notify_one();
  }

  // Waits for all added reads, and increments the heartbeat while they make progress. Returns false if the queue is
  // closed. It counts beats instead of reading a clock, so a pause of the whole process counts as one beat.
  bool wait(std::atomic<int32_t>& heartbeat) {
    std::unique_lock lock(mutex_);
    int silent = 0;
    for (int left = unfinished_; !ended_.wait_for(lock, kBeat, [&] { return closed_ || !unfinished_; });) {
      ++heartbeat;
      if (unfinished_ < left) left = unfinished_, silent = 0;
      if (++silent * kBeat > patience_) stalled_ = closed_ = true;
    }
    ++heartbeat;
    return !closed_;
  }

  // Returns the next read to a reader thread, sleeping until there is one. Returns nothing once the queue is closed.
  std::optional<Read> take() {
    std::unique_lock lock(mutex_);
    added_.wait(lock, [&] { return closed_ || !waiting_.empty(); });
    if (closed_) return std::nullopt;
    const Read read = waiting_.front();
    waiting_.pop_front();
    return read;
  }

  void finish() {
    std::lock_guard lock(mutex_);
    if (!--unfinished_) ended_.notify_all();
  }

  void close() {
    std::lock_guard lock(mutex_);
    closed_ = true;
    added_.notify_all();
    ended_.notify_all();
  }

  bool stalled() const { return stalled_; }

 private:
  static constexpr std::chrono::milliseconds kBeat{10};

  const std::chrono::duration<double> patience_;
  std::deque<Read> waiting_;
  int unfinished_ = 0;
  bool closed_ = false;
  std::atomic<bool> stalled_{false};
  std::mutex mutex_;
  std::condition_variable added_, ended_;
};

}  // namespace stoker
