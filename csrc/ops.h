// The native ops. stoker/kernels/ops.py says what each computes; stoker/kernels/cpu.py passes the arguments.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>

#include "isa.h"
#include "pool.h"

namespace stoker {

// Working memory that only grows. What `take` returns is valid until its next call.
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

// What an op runs on. One thread at a time may use it.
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
  Pool pool;
  Scratch first, second;
};

// ExpertLayout in stoker/formats/record.py.
struct ExpertLayout {
  int hidden, slices, slice_width, gate_up_format, down_format;
  int64_t up_offset, down_offset, slice_bytes;
};

// Routed.share in stoker/kernels/ops.py.
struct Share {
  int32_t route, first_slice, end_slice;
};

// One layer of KvPages in stoker/kernels/ops.py.
struct KvLayer {
  uintptr_t memory, table;  // this layer's keys in the page at offset zero; int32 [rows, table_width]
  int table_width, kv_heads, dim;

  f16* keys(int head) const { return reinterpret_cast<f16*>(memory) + head * kPageTokens * dim; }
  f16* values(int head) const { return keys(kv_heads + head); }
  const int32_t* pages(int row) const { return reinterpret_cast<const int32_t*>(table) + int64_t{row} * table_width; }
};

// rows.cpp
void embed(Cpu&, const bf16* table, const int32_t* ids, const int32_t* sampled, float scale, float* out, int tokens,
           int hidden);
void rms_norm(Cpu&, const float* x, const float* weight, float eps, bf16* out, int tokens, int hidden);
void route(Cpu&, const float* logits, const int32_t* positions, const int32_t* trace, const int32_t* trace_rows,
           bool renormalise, int32_t* routes, float* weights, int tokens, int experts, int top_k);
void combine(Cpu&, const bf16* rows, const int32_t* routes, const bf16* host_rows, const int32_t* host_routes,
             float scale, float* residual, int tokens, int top_k, int hidden);

// matmul.cpp
void linear(Cpu&, const bf16* x, const uint8_t* matrix, int format, const float* bias, float scale, bool accumulate,
            float* out, int out_stride, int tokens, int rows, int cols);
void experts(Cpu&, const bf16* x, ExpertLayout layout, const uint8_t* memory, const int64_t* offsets,
             const int32_t* routes, const float* weights, bool weight_on_input, const Share* share, bf16* out,
             int tokens, int top_k);

// attention.cpp
void rope_store(Cpu&, const float* qkv, const int32_t* positions, const int32_t* rows, const float* inverse_frequencies,
                float magnitude, const float* q_norm, const float* k_norm, bool norm_per_head, float eps, KvLayer kv,
                f16* queries, int tokens, int heads);
void attention(Cpu&, const f16* queries, const int32_t* positions, const int32_t* rows, const int32_t* starts,
               KvLayer kv, float scale, bf16* out, int sequences, int heads);

}  // namespace stoker
