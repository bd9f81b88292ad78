// The arithmetic that is built once per instruction set. These functions run one task on one thread and allocate
// nothing: the ops own threads and memory, a format owns arithmetic.
#pragma once

#include <cstddef>

#include "scalars.h"

namespace stoker {

constexpr int kFormats = 2;      // indexed by Format.id in stoker/formats
constexpr int kBlockRows = 64;   // most weight rows in one multiply, and the stride of its output
constexpr int kPageTokens = 32;  // PAGE_TOKENS in stoker/kernels/ops.py
constexpr int kPageUnit = 128;   // PAGE_UNIT there
constexpr int kQueryRows = 64;   // most (token, head) pairs in one attention tile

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

// The heads that share one KV head, for consecutive tokens of a sequence, against a range of its keys.
struct AttentionTile {
  const f16* queries;  // [tokens, group, dim], tokens being `token_stride` apart
  int token_stride, tokens, group, dim;
  int position;  // of the first token
  int first_key, end_key;
  const f16 *keys, *values;  // this layer and head, in the page at offset zero
  const int32_t* pages;
  float scale;
};

// A softmax that other key ranges can be merged into: out is the sum of exp(score - peak) * value.
struct PartialSoftmax {
  float *out, *peak, *total;  // [tokens * group, dim], [tokens * group], [tokens * group]
};

static constexpr size_t attention_scratch_floats(int dim) {
  return round_up(dim, 64) * (2 * kQueryRows + 2 * kPageTokens) + (kPageTokens + 3) * kQueryRows;
}

struct Isa {
  const char* name;
  FormatKernels formats[kFormats];
  // out = silu(gate * scale) * up * scale. `gate` and `up` are rows of a multiply's output.
  void (*swiglu)(const float* gate, const float* up, float scale, int count, bf16* out);
  void (*attend)(const AttentionTile& tile, const PartialSoftmax& result, float* scratch);
};

// The builds that this processor can run, the widest first, ending in null.
const Isa* const* supported_isas();

}  // namespace stoker
