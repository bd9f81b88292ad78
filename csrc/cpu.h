// The instruction set, threads and scratch memory that the native ops run on.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>

#include "isa.h"
#include "pool.h"

namespace stoker {

// Working memory that only grows. The pointer that `take` returns is valid until the next call.
class Scratch {
 public:
  template <class T>
  T* take(size_t count) {
    const size_t bytes = round_up(count * sizeof(T), 64);
    if (bytes > capacity_) {
      data_.reset(std::aligned_alloc(64, bytes));
      capacity_ = data_ ? bytes : 0;
      if (!data_) throw std::bad_alloc();
    }
    return static_cast<T*>(data_.get());
  }

 private:
  struct Free {
    void operator()(void* data) const { std::free(data); }
  };
  std::unique_ptr<void, Free> data_;
  size_t capacity_ = 0;
};

// The resources that every op is given. One thread at a time may use them.
struct Cpu {
  Cpu(const Isa& isa, int threads, std::atomic<int32_t>* heartbeat = nullptr) : isa(isa), pool(threads, heartbeat) {}

  // Calls body(token) for each token, a few to a task, so that a decode step never leaves the calling thread.
  template <class Body>
  void for_tokens(int tokens, const Body& body) {
    constexpr int kGrain = 4;
    pool.run(ceil_div(tokens, kGrain), [&](int task, int) {
      for (int token = task * kGrain; token < lesser(tokens, (task + 1) * kGrain); ++token) body(token);
    });
  }

  const Isa& isa;
  WorkerPool pool;
  Scratch first, second;
  bool row_invariant = true;  // whether a token's products must be bitwise the same in all steps of a few tokens
};

}  // namespace stoker
