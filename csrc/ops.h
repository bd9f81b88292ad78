// The native ops. stoker/kernels/interface.py says what each computes; stoker/kernels/cpu.py passes the arguments.
#pragma once

#include "cpu.h"
#include "matmul.h"

namespace stoker {

// KvPages in stoker/kernels/ops.py.
struct KvLayer {
  uintptr_t memory, table;  // this layer's keys in the page at offset zero; int32 [rows, table_width]
  int table_width, kv_heads, dim, window;
  bool fp8, latent;
  int tokens_per_entry;

  int head_entries() const { return tokens_per_entry < kPageTokens ? kPageTokens / tokens_per_entry : 1; }

  // The values' heads follow the keys' heads. A latent page has one head, which every index returns.
  PageHead head(int index) const {
    f16* part = reinterpret_cast<f16*>(memory);
    if (latent) return {part, fp8 ? part + head_entries() * dim / 2 : nullptr};
    const int elements = kPageTokens * dim;
    if (!fp8) return {part + index * elements, nullptr};
    return {part + index * elements / 2, part + kv_heads * elements + index * kPageTokens};
  }
  const int32_t* pages(int row) const { return reinterpret_cast<const int32_t*>(table) + int64_t{row} * table_width; }
};

// NormRope in stoker/kernels/latent/ops.py.
struct NormRope {
  int normed;
  uintptr_t weight;
  float eps;
  uintptr_t inverse_frequencies;
  int pairs;
  float magnitude;
  int first;
  bool interleaved;
};

// rows.cpp
void resolve_batch(Cpu&, int32_t* ids, int32_t* positions, int32_t* rope_positions, const int32_t* rows,
                   const int32_t* starts, const int32_t* last_tokens, int32_t* lengths, int sequences);
float inverse_rms(const float* x, int count, float eps);
void rms_norm(Cpu&, const float* x, const float* weights, int weight_rows, float eps, bf16* out, int rows, int hidden);
void add_normed(Cpu&, float* x, const float* weight, float eps, const float* plus, float scale, int tokens, int hidden);
void route(Cpu&, const float* logits, int stride, const int32_t* positions, const int32_t* forced, bool renormalise,
           int32_t* routes, int32_t* log, float* weights, int tokens, int experts, int top_k);
void route_scored(Cpu&, const float* logits, int stride, const int32_t* positions, const int32_t* ids,
                  const int32_t* forced, int score, bool renormalise, const float* scales, const float* bias,
                  int groups, int kept_groups, const int32_t* by_token, int32_t* routes, int32_t* log, float* weights,
                  int tokens, int experts, int top_k);
void combine(Cpu&, const bf16* rows, const int32_t* routes, const bf16* host_rows, const int32_t* host_routes,
             float scale, float* residual, int tokens, int top_k, int hidden);

// attention.cpp. `write_entry` stores a vector as a head's KV entry number `entry`, in the page at offset `page`.
void write_entry(PageHead head, int64_t page, int entry, const float* x, int dim);
void rope_store(Cpu&, const float* qkv, int stride, const int32_t* positions, const int32_t* rope_positions,
                const int32_t* rows, const float* inverse_frequencies, int pairs, float magnitude, const float* q_norm,
                const float* k_norm, const float* v_norm, bool norm_per_head, float eps, KvLayer kv, f16* queries,
                int tokens, int heads);
void attention(Cpu&, const f16* queries, const int32_t* positions, const int32_t* rows, const int32_t* starts,
               KvLayer kv, float scale, const float* sinks, const float* gates, int gate_stride, bf16* out,
               int sequences, int decode_sequences, int heads);

// norm_rope.cpp
void norm_rope(Cpu&, const void* x, int x_token, int x_head, bool x_is_bf16, const int32_t* rope_positions,
               NormRope transform, uint16_t* out, int out_token, int out_head, bool is_bf16, int tokens, int heads,
               int dim);
void store(Cpu&, const float* x, int stride, const int32_t* positions, const int32_t* rope_positions,
           const int32_t* rows, NormRope transform, KvLayer kv, int tokens);

// hyper_connections.cpp
void blend_streams(Cpu&, const float* streams, const float* logits, int width, const float* scales, const float* biases,
                   int rounds, float eps, float* out, float* weights, int tokens, int count, int hidden);
void squeeze_streams(Cpu&, const float* projected, bf16* out, float* weights, int tokens, int width, int rank,
                     int count);
void gate_streams(Cpu&, const bf16* normed, const float* logits, bf16* out, int tokens, int count, int hidden);
void update_streams(Cpu&, float* streams, float* out, const float* weights, int rows, int tokens, int count,
                    int hidden);

// dram.cpp. This op only touches every cache line, so its speed is the ceiling for the ops that read weights.
void read_memory(Cpu&, const uint8_t* memory, int64_t bytes);

// delta_net.cpp
void delta_net(Cpu&, const float* projected, const int32_t* positions, const int32_t* rows, const int32_t* starts,
               const int32_t* snapshot_rows, float* recurrent, int64_t row_stride, DeltaShape shape,
               const float* filters, const float* rates, const float* biases, const float* norm, float eps, bf16* out,
               int sequences, bool advances);

}  // namespace stoker
