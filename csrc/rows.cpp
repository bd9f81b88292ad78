// The ops that treat each token or each sequence separately.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "ops.h"

namespace stoker {

namespace {

enum Score { kSoftmax, kSigmoid, kSqrtSoftplus };  // Score in stoker/kernels/ops.py

// Writes the indices of the `most` greatest values to `chosen`, the best first. Ties go to the lower index.
void take_best(const float* values, int count, int most, int32_t* chosen) {
  for (int index = 0; index < count; ++index) {
    int rank = std::min(index, most);
    for (; rank > 0 && values[index] > values[chosen[rank - 1]]; --rank)
      if (rank < most) chosen[rank] = chosen[rank - 1];
    if (rank < most) chosen[rank] = index;
  }
}

// Applies forced routes and padding to a token's choice, and logs the result.
void finish_routes(int64_t token, const int32_t* positions, const int32_t* forced, int top_k, int32_t* chosen,
                   int32_t* log) {
  if (forced) std::copy_n(forced + token * top_k, top_k, chosen);
  if (positions[token] < 0) std::fill_n(chosen, top_k, -1);
  if (log) std::copy_n(chosen, top_k, log + token * top_k);
}

std::vector<float> scores_of(const float* logits, int experts, int score) {
  std::vector<float> scores(experts);
  const float peak = *std::max_element(logits, logits + experts);
  std::transform(logits, logits + experts, scores.begin(), [&](float x) {
    if (score == kSigmoid) return 1 / (1 + std::exp(-x));
    return score == kSoftmax ? std::exp(x - peak) : std::sqrt(std::max(x, 0.f) + std::log1p(std::exp(-std::abs(x))));
  });
  if (score != kSoftmax) return scores;
  const float total = std::accumulate(scores.begin(), scores.end(), 0.f);
  for (float& value : scores) value /= total;
  return scores;
}

void drop_worst_groups(std::vector<float>& choice_scores, int groups, int kept) {
  const int size = choice_scores.size() / groups;
  std::vector<float> sums(groups);
  std::vector<int32_t> ranked(groups);
  for (int group = 0; group < groups; ++group) {
    const float* own = choice_scores.data() + group * size;
    int32_t two[2];
    take_best(own, size, 2, two);
    sums[group] = own[two[0]] + own[two[1]];
  }
  take_best(sums.data(), groups, groups, ranked.data());
  for (int rank = kept; rank < groups; ++rank)
    std::fill_n(choice_scores.begin() + ranked[rank] * size, size, -INFINITY);
}

}  // namespace

void resolve_batch(Cpu&, int32_t* ids, int32_t* positions, int32_t* rope_positions, const int32_t* rows,
                   const int32_t* starts, const int32_t* last_tokens, int32_t* lengths, int sequences) {
  for (int sequence = 0; sequence < sequences; ++sequence) {
    const int start = starts[sequence], end = starts[sequence + 1];
    if (start >= end || positions[start] < 0) continue;
    const int row = rows[start];
    if (ids[start] == -1) {
      ids[start] = last_tokens[row];
      const int shift = lengths[row] - positions[start];
      for (int token = start; token < end; ++token) {
        positions[token] += shift;
        rope_positions[token] += shift;
      }
    }
    lengths[row] = positions[end - 1] + 1;
  }
}

float inverse_rms(const float* x, int count, float eps) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int i = 0; i < count; ++i) squares += x[i] * x[i];
  return 1 / std::sqrt(squares / count + eps);
}

void rms_norm(Cpu& cpu, const float* x, const float* weights, int weight_rows, float eps, bf16* out, int rows,
              int hidden) {
  cpu.for_tokens(rows, [=](int64_t index) {
    const float *row = x + index * hidden, *weight = weights + index % weight_rows * hidden;
    const float inverse = inverse_rms(row, hidden, eps);
    for (int i = 0, end = hidden; i < end; ++i) out[index * end + i] = to_bf16(row[i] * inverse * weight[i]);
  });
}

void add_normed(Cpu& cpu, float* x, const float* weight, float eps, const float* plus, float scale, int tokens,
                int hidden) {
  cpu.for_tokens(tokens, [=](int64_t token) {
    float* row = x + token * hidden;
    const float inverse = inverse_rms(row, hidden, eps);
    for (int i = 0; i < hidden; ++i)
      row[i] = scale * (row[i] * inverse * weight[i] + (plus ? plus[token * hidden + i] : 0));
  });
}

void route(Cpu& cpu, const float* logits, int stride, const int32_t* positions, const int32_t* forced, bool renormalise,
           int32_t* routes, int32_t* log, float* weights, int tokens, int experts, int top_k) {
  cpu.for_tokens(tokens, [&](int64_t token) {
    const float* row = logits + token * stride;
    int32_t* chosen = routes + token * top_k;
    float* weight = weights + token * top_k;
    take_best(row, experts, top_k, chosen);
    const float peak = row[chosen[0]];
    float total = 0;
    for (int i = 0; i < (renormalise ? top_k : experts); ++i)
      total += std::exp(row[renormalise ? chosen[i] : i] - peak);
    for (int i = 0; i < top_k; ++i) weight[i] = std::exp(row[chosen[i]] - peak) / total;
    finish_routes(token, positions, forced, top_k, chosen, log);
  });
}

void route_scored(Cpu& cpu, const float* logits, int stride, const int32_t* positions, const int32_t* ids,
                  const int32_t* forced, int score, bool renormalise, const float* scales, const float* bias,
                  int groups, int kept_groups, const int32_t* by_token, int32_t* routes, int32_t* log, float* weights,
                  int tokens, int experts, int top_k) {
  cpu.for_tokens(tokens, [&](int64_t token) {
    const std::vector<float> scores = scores_of(logits + token * stride, experts, score);
    int32_t* chosen = routes + token * top_k;
    if (by_token) {
      std::copy_n(by_token + int64_t{ids[token]} * top_k, top_k, chosen);
    } else {
      std::vector<float> choice_scores = scores;
      for (int expert = 0; bias && expert < experts; ++expert) choice_scores[expert] += bias[expert];
      if (kept_groups < groups) drop_worst_groups(choice_scores, groups, kept_groups);
      take_best(choice_scores.data(), experts, top_k, chosen);
    }
    float total = renormalise ? 1e-20f : 1;
    for (int i = 0; renormalise && i < top_k; ++i) total += scores[chosen[i]];
    for (int i = 0; i < top_k; ++i) weights[token * top_k + i] = scores[chosen[i]] / total * scales[chosen[i]];
    finish_routes(token, positions, forced, top_k, chosen, log);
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
