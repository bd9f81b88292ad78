// Gated DeltaNet: a task for each value head of each sequence.
#include <algorithm>

#include "ops.h"

namespace stoker {

void delta_net(Cpu& cpu, const float* projected, const int32_t* positions, const int32_t* rows, const int32_t* starts,
               const int32_t* checkpoints, float* slots, int64_t slot_stride, DeltaShape shape, const float* filters,
               const float* rates, const float* biases, const float* norm, float eps, bf16* out, int sequences) {
  const int64_t channels = delta_channels(shape), stride = delta_projections(shape);
  const int64_t heads = shape.value_heads, width = heads * shape.value_dim;
  const int64_t head_floats = shape.value_dim * shape.key_dim;
  const auto state = [&](int row, int head) { return slots + row * slot_stride + head * head_floats; };
  const auto tail = [&](int row) { return state(row, heads); };

  cpu.pool.run(sequences * heads, [&](int task, int) {
    const int sequence = task % sequences, head = task / sequences;  // so that each thread is dealt a part of a prompt
    const int first = starts[sequence];
    bf16* to = out + first * width + head * shape.value_dim;
    if (positions[first] < 0) {
      std::fill_n(to, shape.value_dim, 0);
      return;
    }
    const int tokens = starts[sequence + 1] - first, row = rows[first];
    for (int done = 0, end = 1; end <= tokens; ++end) {
      const int checkpoint = checkpoints[first + end - 1];
      if (checkpoint < 0 && end < tokens) continue;
      cpu.isa.delta_head({shape, head, done, end, positions[first], projected + first * stride, tail(row), filters,
                          norm, rates[head], biases[head], eps, state(row, head), to});
      if (checkpoint >= 0) std::copy_n(state(row, head), head_floats, state(checkpoint, head));
      done = end;
    }
  });

  // Heads share their keys' part of the tail, so it changes only once they have all ended.
  const int kept = shape.taps - 1;
  cpu.for_tokens(sequences, [&](int sequence) {
    const int first = starts[sequence], row = rows[first];
    const auto keep_inputs_before = [&](int end, int to_row) {
      for (int token = std::max(first, end - kept); token < end && positions[token] >= 0; ++token)
        std::copy_n(projected + token * stride, channels, tail(to_row) + positions[token] % kept * channels);
    };
    for (int token = first; token < starts[sequence + 1]; ++token) {
      if (checkpoints[token] < 0) continue;
      std::copy_n(tail(row), kept * channels, tail(checkpoints[token]));
      keep_inputs_before(token + 1, checkpoints[token]);
    }
    keep_inputs_before(starts[sequence + 1], row);
  });
}

}  // namespace stoker
