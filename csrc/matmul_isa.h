// The arithmetic on weights that is built once per instruction set. isa.h has the rules for such code.
#pragma once

#include "format.h"
#include "isa.h"

namespace stoker {

constexpr int kBlockRows = 64;  // the most weight rows in one multiply, and the stride of its output
// A multiply starts at a multiple of these rows. The second is for one token, and spreads a small expert more evenly.
constexpr int kUnitRows = 16, kSingleTokenRows = 8;
// With up to this many tokens, the vector kernels give each token bitwise the products that it gets alone.
constexpr int kFewTokens = 8;

// Activation in stoker/formats/record.py.
struct Activation {
  float limit, steepness, up_shift, cubic;
};

// The bytes for one token in any prepared form. An odd number of cache lines spreads tokens over L1's sets.
static constexpr size_t input_bytes(int slices, int cols) { return 4 * slices * round_up(cols, 128) + 3 * 64; }

// The bytes for several prepared tokens. AMX takes tokens 16 at a time.
static constexpr size_t inputs_bytes(int tokens, int slices, int cols) {
  return round_up(tokens, 16) * input_bytes(slices, cols);
}

// The bytes for a block's decoded scales, its offsets and the coarse factor of either.
static constexpr size_t work_bytes(int slices, int cols) {
  return 3 * slices * sizeof(float) * round_up(kBlockRows * ceil_div(cols, 16) + 128, 16);
}

// Inputs and `work` are aligned to 64 bytes.
struct MatmulKernels {
  // Converts tokens, which have the columns of every slice, to the form that `multiply` reads with this matrix and
  // this many tokens.
  void (*prepare)(const Matrix& matrix, const bf16* const* x, int tokens, uint8_t* inputs);
  // out[t * kBlockRows + r] = row (first + r) · input t. Each row comes from memory once, whatever the number of
  // tokens.
  void (*multiply)(const Matrix& matrix, int first, int count, const uint8_t* inputs, int tokens, float* out,
                   float* work);
  // Writes one row's weights times `scale`, in the order in which they are stored.
  void (*decode_row)(const Matrix& matrix, int row, float scale, float* out, float* work);
  // out = scale * activation(gate, up). `gate` and `up` are each one token's output of `multiply`.
  void (*activate)(const Activation& activation, const float* gate, const float* up, float scale, int count, bf16* out);
  // out = scale * values, where `values` is one token's output of `multiply`.
  void (*narrow)(const float* values, float scale, int count, bf16* out);
};

}  // namespace stoker
