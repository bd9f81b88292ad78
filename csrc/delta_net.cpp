// Gated DeltaNet: a task for each value head of each sequence.
#include <algorithm>

#include "ops.h"

namespace stoker {

void delta_net(Cpu& cpu, const float* projected, const int32_t* positions, const int32_t* rows, const int32_t* starts,
               float* slots, int64_t slot_stride, DeltaShape shape, const float* filters, const float* rates,
               const float* biases, const float* norm, float eps, bf16* out, int sequences) {
  const int64_t channels = delta_channels(shape), stride = delta_projections(shape);
  const int64_t heads = shape.value_heads, width = heads * shape.value_dim;
  const auto slot = [&](int token) { return slots + rows[token] * slot_stride; };
  const auto tail = [&](int token) { return slot(token) + width * shape.key_dim; };

  cpu.pool.run(sequences * heads, [&](int task, int) {
    const int sequence = task % sequences, head = task / sequences;  // so that each thread is dealt a part of a prompt
    const int first = starts[sequence];
    bf16* to = out + first * width + head * shape.value_dim;
    if (positions[first] < 0) {
      std::fill_n(to, shape.value_dim, 0);
      return;
    }
    cpu.isa.delta_head({shape, head, starts[sequence + 1] - first, positions[first], projected + first * stride,
                        tail(first), filters, norm, rates[head], biases[head], eps,
                        slot(first) + head * shape.value_dim * shape.key_dim, to});
  });

  // Heads share their keys' part of the tail, so it changes only once they have all ended.
  const int kept = shape.taps - 1;
  cpu.for_tokens(sequences, [&](int sequence) {
    const int end = starts[sequence + 1];
    for (int token = std::max(starts[sequence], end - kept); token < end && positions[token] >= 0; ++token)
      std::copy_n(projected + token * stride, channels, tail(token) + positions[token] % kept * channels);
  });
}

}  // namespace stoker
