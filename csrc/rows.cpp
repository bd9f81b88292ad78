// Ops that treat each token's row alone.
#include <algorithm>
#include <cmath>

#include "ops.h"

namespace stoker {

void rms_norm(Cpu& cpu, const float* x, const float* weight, float eps, bf16* out, int tokens, int hidden) {
  cpu.for_tokens(tokens, [=](int64_t token) {
    const float* row = x + token * hidden;
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int i = 0; i < hidden; ++i) squares += row[i] * row[i];
    const float inverse = 1 / std::sqrt(squares / hidden + eps);
    for (int i = 0, end = hidden; i < end; ++i) out[token * end + i] = to_bf16(row[i] * inverse * weight[i]);
  });
}

void route(Cpu& cpu, const float* logits, int stride, const int32_t* positions, const int32_t* trace,
           const int32_t* trace_rows, bool renormalise, int32_t* routes, int32_t* log, float* weights, int tokens,
           int experts, int top_k) {
  cpu.for_tokens(tokens, [&](int64_t token) {
    const float* row = logits + token * stride;
    int32_t* chosen = routes + token * top_k;
    float* weight = weights + token * top_k;
    for (int expert = 0; expert < experts; ++expert) {  // insertion sort; ties go to the lower id
      int rank = std::min(expert, top_k);
      for (; rank > 0 && row[expert] > row[chosen[rank - 1]]; --rank)
        if (rank < top_k) chosen[rank] = chosen[rank - 1];
      if (rank < top_k) chosen[rank] = expert;
    }
    const float peak = row[chosen[0]];
    float total = 0;
    for (int i = 0; i < (renormalise ? top_k : experts); ++i)
      total += std::exp(row[renormalise ? chosen[i] : i] - peak);
    for (int i = 0; i < top_k; ++i) weight[i] = std::exp(row[chosen[i]] - peak) / total;
    if (trace) std::copy_n(trace + int64_t{trace_rows[token]} * top_k, top_k, chosen);
    if (positions[token] < 0) std::fill_n(chosen, top_k, -1);
    if (log) std::copy_n(chosen, top_k, log + token * top_k);
  });
}

void combine(Cpu& cpu, const bf16* rows, const int32_t* routes, const bf16* host_rows, const int32_t* host_routes,
             float scale, float* residual, int tokens, int top_k, int hidden) {
  constexpr int kChunk = 256;
  cpu.for_tokens(tokens, [=](int64_t token) {
    for (int first = 0; first < hidden; first += kChunk) {
      const int count = std::min(kChunk, hidden - first);
      float sums[kChunk] = {};
      for (int64_t route = token * top_k; route < (token + 1) * top_k; ++route) {
        const auto add = [&](const bf16* from) {
          for (int i = 0; i < count; ++i) sums[i] += to_float(from[route * hidden + first + i]);
        };
        if (routes[route] >= 0) add(rows);
        if (host_routes && host_routes[route] >= 0) add(host_rows);
      }
      for (int i = 0; i < count; ++i) residual[token * hidden + first + i] += scale * sums[i];
    }
  });
}

}  // namespace stoker
