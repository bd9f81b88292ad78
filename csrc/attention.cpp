// RoPE, the KV write, and attention cut into tiles.
#include <algorithm>
#include <climits>
#include <cmath>
#include <vector>

#include "ops.h"

namespace stoker {
namespace {

constexpr int kMaxHeadDim = 576;  // MAX_LATENT_DIM in stoker/kernels/latent/ops.py
// A decode token's keys are split at multiples of this, so that every thread gets some. The parts depend only on the
// token's position, and so does its result.
constexpr int kKeysPerPart = 512;
constexpr int kWidestVector = 16;  // only heads of whole vectors can share a tile between decode tokens

// Merges the softmaxes of `count` key ranges, which lie `stride` floats apart, into one row of the output.
void merge(const PartialSoftmax& parts, int count, size_t stride, int row, int dim, float sink, const float* gates,
           bf16* out) {
  float peak = sink, sums[kMaxHeadDim];
  std::fill_n(sums, dim, 0.f);
  for (int part = 0; part < count; ++part) peak = std::max(peak, parts.peak[part * stride + row]);
  float total = std::exp(sink - peak);
  for (int part = 0; part < count; ++part) {
    const float weight = std::exp(parts.peak[part * stride + row] - peak);
    total += weight * parts.total[part * stride + row];
    for (int d = 0; d < dim; ++d) sums[d] += weight * parts.out[part * stride + row * dim + d];
  }
  if (gates)
    for (int d = 0; d < dim; ++d) sums[d] /= 1 + std::exp(-gates[d]);
  for (int d = 0; d < dim; ++d) out[d] = to_bf16(sums[d] / total);
}

PartialSoftmax partial_at(float* data, int rows, int dim) { return {data, data + rows * dim, data + rows * (dim + 1)}; }

}  // namespace

void write_entry(PageHead head, int64_t page, int entry, const float* x, int dim) {
  if (!head.scales) {
    std::transform(x, x + dim, head.entries + page + entry * dim, [](float value) { return to_f16(value); });
    return;
  }
  float peak = 0;
  for (int i = 0; i < dim; ++i) peak = std::max(peak, std::abs(x[i]));
  const f16 scale = to_f16(std::clamp(peak * (256.f / 448), 0x1p-14f, 0x1p15f));  // FP8_SCALES in ops.py
  head.scales[page + entry] = scale;
  const float factor = 256 / to_float(scale);
  uint8_t* codes = reinterpret_cast<uint8_t*>(head.entries + page) + entry * dim;
  std::transform(x, x + dim, codes, [&](float value) { return to_e4m3(value * factor); });
}

void rope_store(Cpu& cpu, const float* qkv, int stride, const int32_t* positions, const int32_t* rope_positions,
                const int32_t* rows, const float* inverse_frequencies, int pairs, float magnitude, const float* q_norm,
                const float* k_norm, const float* v_norm, bool norm_per_head, float eps, KvLayer kv, f16* queries,
                int tokens, int heads) {
  cpu.for_tokens(tokens, [&](int64_t token) {
    const int position = positions[token], dim = kv.dim;
    if (position < 0) return;
    float cos[kMaxHeadDim / 2], sin[kMaxHeadDim / 2];
    for (int i = 0; i < pairs; ++i) {
      cos[i] = std::cos(rope_positions[token] * inverse_frequencies[i]) * magnitude;
      sin[i] = std::sin(rope_positions[token] * inverse_frequencies[i]) * magnitude;
    }
    const auto rotate = [&](const float* x, int count, const float* norm, int pairs, const auto& write) {
      const float whole = norm && !norm_per_head ? inverse_rms(x, count * dim, eps) : 1;
      for (int head = 0; head < count; ++head, x += dim) {
        float out[kMaxHeadDim];
        const float inverse = norm && norm_per_head ? inverse_rms(x, dim, eps) : whole;
        const float* weight = norm && !norm_per_head ? norm + head * dim : norm;
        const auto normed = [&](int i) { return x[i] * (norm ? inverse * weight[i] : 1); };
        for (int i = 0; i < pairs; ++i) {
          const float a = normed(i), b = normed(pairs + i);
          out[i] = a * cos[i] - b * sin[i];
          out[pairs + i] = b * cos[i] + a * sin[i];
        }
        for (int i = 2 * pairs; i < dim; ++i) out[i] = normed(i);
        write(head, out);
      }
    };
    const float *q = qkv + token * stride, *k = q + heads * dim, *v = k + kv.kv_heads * dim;
    const int64_t page = int64_t{kv.pages(rows[token])[position / kPageTokens]} * kPageUnit;
    const auto keep = [&](int head, const float* x) {
      write_entry(kv.head(head), page, position % kPageTokens, x, dim);
    };
    rotate(q, heads, q_norm, pairs,
           [&](int head, const float* x) { write_entry({queries, nullptr}, token * heads * dim, head, x, dim); });
    rotate(k, kv.kv_heads, k_norm, pairs, keep);
    rotate(v, kv.kv_heads, v_norm, 0, [&](int head, const float* x) { keep(kv.kv_heads + head, x); });
  });
}

void attention(Cpu& cpu, const f16* queries, const int32_t* positions, const int32_t* rows, const int32_t* starts,
               KvLayer kv, float scale, const float* sinks, const float* gates, int gate_stride, bf16* out,
               int sequences, int decode_sequences, int heads) {
  struct Task {
    int token, tokens, head, first_key, end_key;
    int part, parts;  // index among the tasks that share these query rows, which are adjacent
    size_t partial;   // where this task's partial result is kept, if there are several parts
    bool decode;
  };
  const int dim = kv.dim, group = heads / kv.kv_heads, tile_tokens = kQueryRows / group;
  const int window = kv.window ? kv.window : INT_MAX;
  std::vector<Task> tasks;
  std::vector<std::pair<int, int>> merges;  // the first task of several parts, and one of its tokens
  size_t partial_floats = 0;
  for (int sequence = 0; sequence < sequences; ++sequence) {
    const int first = starts[sequence], end = starts[sequence + 1];
    if (positions[first] < 0) {
      std::fill_n(out + int64_t{first} * heads * dim, (end - first) * heads * dim, 0);
      continue;
    }
    // Decode tokens share a tile, which reads their keys once, unless that would leave threads with no work.
    const bool decode = sequence < decode_sequences;
    const int shared_tasks = sequences * kv.kv_heads * ceil_div(std::min(positions[first] + 1, window), kKeysPerPart);
    const int size = decode && (dim % kWidestVector || shared_tasks < cpu.pool.threads()) ? 1 : tile_tokens;
    for (int head = 0; head < kv.kv_heads; ++head)
      for (int token = first; token < end; token += size) {
        const int tokens = std::min(size, end - token), keys = positions[token] + tokens;
        const int oldest = std::max(0, positions[token] + 1 - window);
        const int step = decode ? kKeysPerPart : keys, parts = ceil_div(keys, step) - oldest / step;
        for (int part = 0, key = oldest / step * step; part < parts; ++part, key += step) {
          tasks.push_back({token, tokens, head, std::max(oldest, key), std::min(keys, key + step), part, parts,
                           partial_floats, decode});
          if (parts > 1) partial_floats += tokens * group * (dim + 2);
        }
        if (parts > 1)
          for (int t = 0; t < tokens; ++t) merges.emplace_back(tasks.size() - parts, t);
      }
  }

  const size_t thread_floats = attention_scratch_floats(dim) + kQueryRows * (dim + 2);
  float* partials = cpu.first.take<float>(partial_floats);
  float* scratch = cpu.second.take<float>(cpu.pool.threads() * thread_floats);
  const auto offset = [&](const Task& task, int row) {
    return (int64_t{task.token + row / group} * heads + task.head * group + row % group) * dim;
  };
  const auto partial_of = [&](const Task& task) {
    return partial_at(partials + task.partial, task.tokens * group, dim);
  };
  const auto finish = [&](const Task& task, const PartialSoftmax& parts, int first_token, int end_token) {
    for (int row = first_token * group; row < end_token * group; ++row) {
      const int64_t token = task.token + row / group, head = task.head * group + row % group;
      merge(parts, task.parts, task.tokens * group * (dim + 2), row, dim, sinks ? sinks[head] : -INFINITY,
            gates ? gates + token * gate_stride + head * dim : nullptr, out + offset(task, row));
    }
  };
  cpu.pool.run(tasks.size(), [&](int index, int thread) {
    const Task& task = tasks[tasks.size() - 1 - index];  // reversed, so that a thread's shortest tasks come last
    float* own = scratch + thread * thread_floats;
    const PartialSoftmax result =
        task.parts > 1 ? partial_of(task) : partial_at(own + attention_scratch_floats(dim), kQueryRows, dim);
    cpu.isa.attend({queries + offset(task, 0), heads * dim, task.tokens, group, dim, positions[task.token],
                    task.first_key, task.end_key, window, kv.head(task.head), kv.head(kv.kv_heads + task.head),
                    kv.pages(rows[task.token]), scale, task.decode},
                   result, own);
    if (task.parts == 1) finish(task, result, 0, task.tokens);
  });
  cpu.for_tokens(merges.size(), [&](int index) {
    const auto [task, token] = merges[index];
    finish(tasks[task], partial_of(tasks[task]), token, token + 1);
  });
}

}  // namespace stoker
