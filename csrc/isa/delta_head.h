// One value head of a Gated DeltaNet. The rows of its state are independent, so a few rows at a time go through a whole
// block of tokens, and stay in L1 while they do.
#pragma once

#include STOKER_SIMD

namespace stoker {
namespace {

class DeltaBlock {
 public:
  static constexpr int kTokens = 16;

  DeltaBlock(const DeltaHead& task, int first, int count)
      : task(task), shape(task.shape), channels(delta_channels(shape)), first(first), count(count) {}

  void run() {
    for (int token = 0; token < count; ++token) prepare(token);
    for (int tile = 0; tile < shape.value_dim; tile += kTileRows)
      for (int token = 0; token < count; ++token)
        for (int row = tile; row < tile + kTileRows; row += 4) advance(token, row);
    for (int token = 0; token < count; ++token) finish(token);
  }

 private:
  static constexpr int kMaxDim = 128;  // the largest of DELTA_HEAD_DIMS in stoker/kernels/ops.py
  static constexpr int kTileRows = 16;

  static F32 silu(F32 x) { return x / (1.f + exp(-x)); }

  static float dot(const float* a, const float* b, int size) {
    F32 sum = {};
    for (int i = 0; i < size; i += kLanes) sum += load<F32>(a + i) * load<F32>(b + i);
    return sum_each(sum, sum, sum, sum)[0];
  }

  static void normalise(float* x, int size, float length) {
    const float factor = length / __builtin_sqrtf(dot(x, x, size) + 1e-6f);
    for (int i = 0; i < size; ++i) x[i] *= factor;
  }

  // Returns a token's projections. For a token of an earlier step, only the convolution's channels are available.
  const float* inputs(int token) const {
    const int64_t index = first + token;
    return index >= 0 ? task.projected + index * delta_projections(shape)
                      : task.tail + (task.position + index) % (shape.taps - 1) * channels;
  }

  void convolve(int token, int channel, int size, float* out) const {
    std::memset(out, 0, size * sizeof(float));
    for (int age = 0; age < lesser(shape.taps, task.position + first + token + 1); ++age) {
      const float *x = inputs(token - age) + channel,
                  *filter = task.filters + (shape.taps - 1 - age) * channels + channel;
      for (int i = 0; i < size; i += kLanes)
        store(out + i, load<F32>(out + i) + load<F32>(x + i) * load<F32>(filter + i));
    }
    for (int i = 0; i < size; i += kLanes) store(out + i, silu(load<F32>(out + i)));
  }

  void prepare(int token) {
    const int dim = shape.key_dim, key_width = shape.key_heads * dim;
    const int key_head = shape.tiled ? task.head % shape.key_heads : task.head / (shape.value_heads / shape.key_heads);
    convolve(token, key_head * dim, dim, queries[token]);
    convolve(token, key_width + key_head * dim, dim, keys[token]);
    convolve(token, 2 * key_width + task.head * shape.value_dim, shape.value_dim, values[token]);
    normalise(queries[token], dim, 1 / __builtin_sqrtf(dim));
    normalise(keys[token], dim, 1);
    overlaps[token] = dot(queries[token], keys[token], dim);

    const float* logits = inputs(token) + channels + shape.value_heads * shape.value_dim + task.head;
    const float decay_logit = logits[shape.value_heads] + task.bias;
    const float log_decay =
        -task.rate * (decay_logit > 20 ? decay_logit : __builtin_log1pf(__builtin_expf(decay_logit)));
    decays[token] = log_decay < -40 ? 0 : __builtin_expf(log_decay);  // subnormal products would be slow
    betas[token] = 1 / (1 + __builtin_expf(-logits[0]));
  }

  // Advances four rows of the state by one token. Their readouts overwrite the token's values.
  void advance(int token, int row) {
    const int dim = shape.key_dim;
    float* const state = task.state + row * dim;
    const float decay = decays[token];
    F32 held[4] = {}, read[4] = {};
    for (int d = 0; d < dim; d += kLanes) {
      const F32 key = load<F32>(keys[token] + d), query = load<F32>(queries[token] + d);
      STOKER_UNROLL
      for (int i = 0; i < 4; ++i) {
        const F32 entries = load<F32>(state + i * dim + d);
        held[i] += entries * key;
        read[i] += entries * query;
      }
    }
    const F32x4 change =
        (load<F32x4>(values[token] + row) - decay * sum_each(held[0], held[1], held[2], held[3])) * betas[token];
    store(values[token] + row, decay * sum_each(read[0], read[1], read[2], read[3]) + change * overlaps[token]);
    for (int d = 0; d < dim; d += kLanes) {
      const F32 key = load<F32>(keys[token] + d);
      STOKER_UNROLL
      for (int i = 0; i < 4; ++i) store(state + i * dim + d, load<F32>(state + i * dim + d) * decay + change[i] * key);
    }
  }

  void finish(int token) {
    const int dim = shape.value_dim;
    float* const readout = values[token];
    const float inverse = 1 / __builtin_sqrtf(dot(readout, readout, dim) / dim + task.eps);
    const float* gates = inputs(token) + channels + task.head * dim;
    for (int i = 0; i < dim; i += kLanes) {
      const F32 gate = load<F32>(gates + i), gate_value = shape.sigmoid_gate ? 1.f / (1.f + exp(-gate)) : silu(gate);
      store(readout + i, load<F32>(readout + i) * inverse * load<F32>(task.norm + i) * gate_value);
    }
    bf16* out = task.out + int64_t{first + token} * shape.value_heads * dim;
    for (int i = 0; i < dim; ++i) out[i] = to_bf16(readout[i]);
  }

  const DeltaHead task;
  const DeltaShape shape;
  const int channels, first, count;
  alignas(64) float queries[kTokens][kMaxDim], keys[kTokens][kMaxDim], values[kTokens][kMaxDim];
  float overlaps[kTokens], decays[kTokens], betas[kTokens];
};

void delta_head(const DeltaHead& task) {
  if (task.position + task.first == 0)
    std::memset(task.state, 0, task.shape.value_dim * task.shape.key_dim * sizeof(float));
  for (int first = task.first; first < task.end; first += DeltaBlock::kTokens)
    DeltaBlock(task, first, lesser(DeltaBlock::kTokens, task.end - first)).run();
}

}  // namespace
}  // namespace stoker
