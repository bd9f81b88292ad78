// The native ops. stoker/kernels/ops.py says what each computes; stoker/kernels/cpu.py passes the arguments.
#pragma once

#include "cpu.h"
#include "matmul.h"

namespace stoker {

// One layer of KvPages in stoker/kernels/ops.py.
struct KvLayer {
  uintptr_t memory, table;  // this layer's keys in the page at offset zero; int32 [rows, table_width]
  int table_width, kv_heads, dim, window;
  bool fp8;

  // Values are the heads after the keys'.
  PageHead head(int index) const {
    f16* part = reinterpret_cast<f16*>(memory);
    const int entries = kPageTokens * dim;
    if (!fp8) return {part + index * entries, nullptr};
    return {part + index * entries / 2, part + kv_heads * entries + index * kPageTokens};
  }
  const int32_t* pages(int row) const { return reinterpret_cast<const int32_t*>(table) + int64_t{row} * table_width; }
};

// rows.cpp
void rms_norm(Cpu&, const float* x, const float* weight, float eps, bf16* out, int tokens, int hidden);
void route(Cpu&, const float* logits, int stride, const int32_t* positions, const int32_t* trace,
           const int32_t* trace_rows, bool renormalise, int32_t* routes, int32_t* log, float* weights, int tokens,
           int experts, int top_k);
void combine(Cpu&, const bf16* rows, const int32_t* routes, const bf16* host_rows, const int32_t* host_routes,
             float scale, float* residual, int tokens, int top_k, int hidden);

// attention.cpp
void rope_store(Cpu&, const float* qkv, int stride, const int32_t* positions, const int32_t* rows,
                const float* inverse_frequencies, int pairs, float magnitude, const float* q_norm, const float* k_norm,
                bool norm_per_head, float eps, KvLayer kv, f16* queries, int tokens, int heads);
void attention(Cpu&, const f16* queries, const int32_t* positions, const int32_t* rows, const int32_t* starts,
               KvLayer kv, float scale, const float* sinks, const float* gates, int gate_stride, bf16* out,
               int sequences, int heads);

// dram.cpp. It only brings every cache line in: the ceiling for the ops that read weights.
void read_memory(Cpu&, const uint8_t* memory, int64_t bytes);

// delta_net.cpp
void delta_net(Cpu&, const float* projected, const int32_t* positions, const int32_t* rows, const int32_t* starts,
               const int32_t* checkpoints, float* slots, int64_t slot_stride, DeltaShape shape, const float* filters,
               const float* rates, const float* biases, const float* norm, float eps, bf16* out, int sequences);

}  // namespace stoker
