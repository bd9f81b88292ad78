// The ops that read weights, and the descriptions of formats that they work from.
#pragma once

#include <vector>

#include "cpu.h"
#include "matmul_isa.h"

namespace stoker {

// Field in stoker/formats/field.py.
struct Field {
  Field(int kind, int bits, int cols, int rows, float zero, float step, std::vector<int8_t> table)
      : kind(Kind(kind)), bits(bits), cols(cols), rows(rows), zero(zero), step(step), table(std::move(table)) {}

  Kind kind;
  int bits, cols, rows;
  float zero, step;
  std::vector<int8_t> table;
};

// Format in stoker/formats/base.py. An instance must outlive every op that it is given to.
struct Format : FlatFormat {
  Format(const Field& codes, int sign_bits, const std::vector<Field>& scales, const std::vector<Field>& offsets,
         bool zero_point, bool ordered);
};

// ExpertLayout in stoker/formats/record.py.
struct ExpertLayout {
  int hidden, slices, slice_width;
  const Format *gate, *up, *down;
  int64_t up_offset, down_offset, bias_offset, slice_bytes;  // bias_offset is 0 without biases
  Activation activation;
};

// Blocking in stoker/kernels/tables.py.
struct Blocking {
  int tokens = 96;  // per block; their inputs stay in L2 while the weights are read
  // Smaller tasks balance the threads better, but each must be claimed, and a stolen one has its inputs prepared again.
  int task_weights = 256 * 1024;
  int threads = 0;  // 0 uses every thread
};

// Routed.share in stoker/kernels/ops.py.
struct Share {
  int32_t route, first_slice, end_slice;
};

// Converts to BF16 if `is_bf16`, and else to FP16.
inline void narrow(const float* values, int count, bool is_bf16, uint16_t* out) {
  for (int i = 0; i < count; ++i) out[i] = is_bf16 ? to_bf16(values[i]) : bit_cast<uint16_t>(to_f16(values[i]));
}

void embed(Cpu&, const uint8_t* table, const Format* format, int64_t stride, const int32_t* ids, float scale,
           float* out, int rows, int tokens, int hidden);
void linear(Cpu&, const bf16* x, const uint8_t* matrix, const Format* format, const float* bias, float scale,
            bool accumulate, float* out, int out_stride, int tokens, int rows, int cols);
void stacked_linear(Cpu&, const bf16* x, int x_step, const uint8_t* stack, const Format* format, int64_t stride,
                    uint16_t* out, int out_step, bool is_bf16, int tokens, int count, int rows, int cols);
void gated(Cpu&, const bf16* x, const uint8_t* gate, const Format* gate_format, const uint8_t* up,
           const Format* up_format, Activation activation, const float* logits, int logit_stride, bf16* out, int tokens,
           int rows, int cols);
void experts(Cpu&, const bf16* x, ExpertLayout layout, const uint8_t* memory, const int64_t* offsets,
             const int32_t* routes, const float* weights, bool weight_on_input, const Share* share, bf16* out,
             int tokens, int top_k, Blocking blocking);

}  // namespace stoker
