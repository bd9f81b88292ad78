// Gated DeltaNet: a task for each value head of each sequence.
#include <algorithm>

#include "ops.h"

namespace stoker {

constexpr int kMaxHeadFloats = 128 * 128;  // from the largest of DELTA_HEAD_DIMS in stoker/kernels/ops.py

void delta_net(Cpu& cpu, const float* projected, const int32_t* positions, const int32_t* rows, const int32_t* starts,
               const int32_t* snapshot_rows, float* recurrent, int64_t row_stride, DeltaShape shape,
               const float* filters, const float* rates, const float* biases, const float* norm, float eps, bf16* out,
               int sequences, bool advances) {
  const int64_t channels = delta_channels(shape), stride = delta_projections(shape);
  const int64_t heads = shape.value_heads, width = heads * shape.value_dim;
  const int64_t head_floats = shape.value_dim * shape.key_dim;
  const auto state = [&](int row, int head) { return recurrent + row * row_stride + head * head_floats; };
  const auto tail = [&](int row) { return state(row, heads); };
  const auto end_of = [&](int sequence) {  // without padding
    int end = starts[sequence + 1];
    while (end > starts[sequence] && positions[end - 1] < 0) --end;
    return end;
  };

  cpu.pool.run(sequences * heads, [&](int task, int) {
    // So that every thread gets some of a prompt's heads.
    const int sequence = task % sequences, head = task / sequences;
    const int first = starts[sequence];
    bf16* to = out + first * width + head * shape.value_dim;
    const int tokens = end_of(sequence) - first, row = rows[first];
    for (int token = tokens; token < starts[sequence + 1] - first; ++token)
      std::fill_n(to + token * width, shape.value_dim, 0);
    if (tokens == 0) return;
    alignas(64) float copy[kMaxHeadFloats];
    float* const own = advances ? state(row, head) : copy;
    if (!advances) std::copy_n(state(row, head), head_floats, copy);
    for (int done = 0, end = 1; end <= tokens; ++end) {
      const int snapshot_row = snapshot_rows[first + end - 1];
      if (snapshot_row < 0 && end < tokens) continue;
      cpu.isa.delta_head({shape, head, done, end, positions[first], projected + first * stride, tail(row), filters,
                          norm, rates[head], biases[head], eps, own, to});
      if (snapshot_row >= 0) std::copy_n(own, head_floats, state(snapshot_row, head));
      done = end;
    }
  });
  if (!advances) return;

  // Value heads share their key head's part of the convolution's tail, so the tail is updated only after all heads have
  // run.
  const int kept = shape.taps - 1;
  cpu.for_tokens(sequences, [&](int sequence) {
    const int first = starts[sequence], row = rows[first];
    const auto keep_inputs_before = [&](int end, int to_row) {
      for (int token = std::max(first, end - kept); token < end; ++token)
        std::copy_n(projected + token * stride, channels, tail(to_row) + positions[token] % kept * channels);
    };
    for (int token = first; token < starts[sequence + 1]; ++token) {
      if (snapshot_rows[token] < 0) continue;
      std::copy_n(tail(row), kept * channels, tail(snapshot_rows[token]));
      keep_inputs_before(token + 1, snapshot_rows[token]);
    }
    keep_inputs_before(end_of(sequence), row);
  });
}

}  // namespace stoker
