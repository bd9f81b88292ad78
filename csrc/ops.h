// The native ops. stoker/kernels/ops.py says what each computes; stoker/kernels/cpu.py passes the arguments.
#pragma once

#include "cpu.h"
#include "matmul.h"

namespace stoker {

// One layer of KvPages in stoker/kernels/ops.py.
struct KvLayer {
  uintptr_t memory, table;  // this layer's keys in the page at offset zero; int32 [rows, table_width]
  int table_width, kv_heads, dim, window;
  bool fp8, latent;
  int every;

  int head_lines() const { return every < kPageTokens ? kPageTokens / every : 1; }

  // Values are the heads after the keys'. A latent page has one head, which stands for all.
  PageHead head(int index) const {
    f16* part = reinterpret_cast<f16*>(memory);
    if (latent) return {part, fp8 ? part + head_lines() * dim / 2 : nullptr};
    const int entries = kPageTokens * dim;
    if (!fp8) return {part + index * entries, nullptr};
    return {part + index * entries / 2, part + kv_heads * entries + index * kPageTokens};
  }
  const int32_t* pages(int row) const { return reinterpret_cast<const int32_t*>(table) + int64_t{row} * table_width; }
};

// Turn in stoker/kernels/lines/ops.py.
struct Turn {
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

// attention.cpp. `write_line` puts a token's vector at its `line` of a head, in the page at offset `page`.
void write_line(PageHead head, int64_t page, int line, const float* x, int dim);
void rope_store(Cpu&, const float* qkv, int stride, const int32_t* positions, const int32_t* rope_positions,
                const int32_t* rows, const float* inverse_frequencies, int pairs, float magnitude, const float* q_norm,
                const float* k_norm, const float* v_norm, bool norm_per_head, float eps, KvLayer kv, f16* queries,
                int tokens, int heads);
void attention(Cpu&, const f16* queries, const int32_t* positions, const int32_t* rows, const int32_t* starts,
               KvLayer kv, float scale, const float* sinks, const float* gates, int gate_stride, bf16* out,
               int sequences, int heads);

// turns.cpp
void turn(Cpu&, const void* x, int x_token, int x_head, bool from_brain, const int32_t* rope_positions, Turn how,
          uint16_t* out, int out_token, int out_head, bool to_brain, int tokens, int heads, int dim);
void store(Cpu&, const float* x, int stride, const int32_t* positions, const int32_t* rope_positions,
           const int32_t* rows, Turn how, KvLayer kv, int tokens);

// streams.cpp
void blend_streams(Cpu&, const float* streams, const float* logits, int width, const float* scales, const float* biases,
                   int rounds, float eps, float* out, float* weights, int tokens, int count, int hidden);
void squeeze_streams(Cpu&, const float* projected, bf16* out, float* weights, int tokens, int width, int rank,
                     int count);
void gate_streams(Cpu&, const bf16* normed, const float* logits, bf16* out, int tokens, int count, int hidden);
void update_streams(Cpu&, float* streams, float* out, const float* weights, int rows, int tokens, int count,
                    int hidden);

// dram.cpp. It only brings every cache line in: the ceiling for the ops that read weights.
void read_memory(Cpu&, const uint8_t* memory, int64_t bytes);

// delta_net.cpp
void delta_net(Cpu&, const float* projected, const int32_t* positions, const int32_t* rows, const int32_t* starts,
               const int32_t* checkpoints, float* slots, int64_t slot_stride, DeltaShape shape, const float* filters,
               const float* rates, const float* biases, const float* norm, float eps, bf16* out, int sequences);

}  // namespace stoker
