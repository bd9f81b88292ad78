// Reads and writes the residual streams. stoker/kernels/hyper_connections/ops.py says what each op computes.
#include <algorithm>
#include <cmath>
#include <vector>

#include "ops.h"

namespace stoker {
namespace {

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// Divides each row or each column of a square matrix by its sum. Its elements are `step` apart, and the rows or columns
// start `pitch` apart.
void normalise(float* matrix, int count, int pitch, int step, float eps) {
  for (float* run = matrix; run < matrix + count * pitch; run += pitch) {
    float total = eps;
    for (int i = 0; i < count; ++i) total += run[i * step];
    for (int i = 0; i < count; ++i) run[i * step] /= total;
  }
}

void sinkhorn(float* mixing, int count, int rounds, float eps) {
  for (float* row = mixing; row < mixing + count * count; row += count) {
    const float peak = *std::max_element(row, row + count);
    for (int i = 0; i < count; ++i) row[i] = std::exp(row[i] - peak);
  }
  normalise(mixing, count, count, 1, 0);
  for (int i = 0; i < count * count; ++i) mixing[i] += eps;
  for (int round = 0; round < rounds; ++round) {
    if (round) normalise(mixing, count, count, 1, eps);
    normalise(mixing, count, 1, count, eps);
  }
}

void add_scaled(float* to, const float* from, float scale, int count) {
  for (int i = 0; i < count; ++i) to[i] += scale * from[i];
}

}  // namespace

void blend_streams(Cpu& cpu, const float* streams, const float* logits, int width, const float* scales,
                   const float* biases, int rounds, float eps, float* out, float* weights, int tokens, int count,
                   int hidden) {
  cpu.for_tokens(tokens, [=](int64_t token) {
    const auto logit = [&](int i) { return logits[token * width + i] * scales[i] + biases[i]; };
    std::fill_n(out + token * hidden, hidden, 0.f);
    for (int i = 0; i < count; ++i)
      add_scaled(out + token * hidden, streams + (token * count + i) * hidden, sigmoid(logit(i)) + eps, hidden);
    if (width == count) return;
    float* own = weights + token * (1 + count) * count;
    for (int i = 0; i < (1 + count) * count; ++i) own[i] = i < count ? 2 * sigmoid(logit(count + i)) : logit(count + i);
    sinkhorn(own + count, count, rounds, eps);
  });
}

void squeeze_streams(Cpu& cpu, const float* projected, bf16* out, float* weights, int tokens, int width, int rank,
                     int count) {
  cpu.for_tokens(tokens, [=](int64_t token) {
    const float* row = projected + token * width;
    for (int i = 0; i < rank; ++i) out[token * rank + i] = to_bf16(row[i] / count * sigmoid(row[i] / count));
    for (int i = rank; i < width; ++i) weights[token * count + i - rank] = 2 * sigmoid(row[i] / count);
  });
}

void gate_streams(Cpu& cpu, const bf16* normed, const float* logits, bf16* out, int tokens, int count, int hidden) {
  constexpr int kCols = 256;  // even one token's exponentials are worth several threads
  const int blocks = ceil_div(hidden, kCols);
  cpu.pool.run(tokens * blocks, [=](int task, int) {
    const int64_t token = task / blocks;
    for (int col = task % blocks * kCols, end = std::min(hidden, col + kCols); col < end; ++col) {
      float total = 0;
      for (int64_t at = token * count * hidden + col; at < (token + 1) * count * hidden; at += hidden)
        total += to_float(normed[at]) * sigmoid(logits[at]);
      out[token * hidden + col] = to_bf16(total / count);
    }
  });
}

void update_streams(Cpu& cpu, float* streams, float* out, const float* weights, int rows, int tokens, int count,
                    int hidden) {
  cpu.for_tokens(tokens, [=](int64_t token) {
    float* const own = streams + token * count * hidden;
    const float* shares = weights + token * rows * count;
    const std::vector<float> before(own, own + (rows - 1) * hidden);
    std::fill_n(own, before.size(), 0.f);
    for (int i = 0; i < count; ++i) {
      add_scaled(own + i * hidden, out + token * hidden, shares[i], hidden);
      for (int j = 0; j < rows - 1; ++j)
        add_scaled(own + i * hidden, before.data() + j * hidden, shares[(1 + j) * count + i], hidden);
    }
    std::fill_n(out + token * hidden, hidden, 0.f);
  });
}

}  // namespace stoker
