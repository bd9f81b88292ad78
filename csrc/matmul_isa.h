// The arithmetic on weights that is built once per instruction set. isa.h has the rules for such code.
#pragma once

#include "isa.h"

namespace stoker {

constexpr int kFormats = 2;
constexpr int kBlockRows = 64;  // most weight rows in one multiply, and the stride of its output

// Rows [first, first + count) of a matrix whose columns lie in `slices` packed pieces of [rows, cols] each.
struct WeightBlock {
  const uint8_t* data;
  int64_t slice_bytes;
  int slices, rows, cols, first, count;
};

struct FormatKernels {
  // The size of one token's input to one slice, in the form that `multiply` reads.
  size_t (*input_bytes)(int cols);
  // Converts x[0, count) to columns [first, first + count) of such an input. `first` is a multiple of 16.
  void (*prepare)(const bf16* x, int first, int count, int cols, uint8_t* input);
  // out[t * kBlockRows + r] = row r · input t. Each row comes from memory once, whatever the number of tokens.
  void (*multiply)(const WeightBlock& weights, const uint8_t* const* inputs, int tokens, float* out);
};

struct MatmulKernels {
  FormatKernels formats[kFormats];
};

}  // namespace stoker
