// The arithmetic that is built once per instruction set. These functions run one task on one thread and allocate
// nothing, because the ops own the threads and the memory.
#pragma once

#include <cstddef>

#include "scalars.h"

namespace stoker {

constexpr int kPageTokens = 32;  // PAGE_TOKENS in stoker/kernels/ops.py
constexpr int kPageUnit = 128;   // PAGE_UNIT in the same file
constexpr int kQueryRows = 64;   // the most (token, head) pairs in one attention tile

// One head's keys or values in the page at offset zero. If there are scales, the entries are FP8 codes.
struct PageHead {
  f16 *entries, *scales;
};

// One attention task: the heads that share a KV head, for consecutive tokens of a sequence, over a range of its keys.
struct AttentionTile {
  const f16* queries;  // [tokens, group, dim], tokens being `token_stride` apart
  int token_stride, tokens, group, dim;
  int position;            // of the first token
  int first_key, end_key;  // some of the tokens may see none of these keys
  int window;              // how many keys a token sees
  PageHead keys, values;
  const int32_t* pages;
  float scale;
  bool decode;  // each token must get bitwise the result that it gets in a tile of its own
};

// A softmax that other key ranges can be merged into: out is the sum of exp(score - peak) * value.
struct PartialSoftmax {
  float *out, *peak, *total;  // [tokens * group, dim], [tokens * group], [tokens * group]
};

static constexpr size_t attention_scratch_floats(int dim) {
  return round_up(dim, 64) * (2 * kQueryRows + 3 * kPageTokens) + (kPageTokens + 3) * kQueryRows;
}

// As in stoker/kernels/ops.py, which gives the layouts. Head sizes are multiples of 16.
struct DeltaShape {
  int key_heads, value_heads, key_dim, value_dim, taps;
  bool tiled, sigmoid_gate;
};

static constexpr int delta_channels(const DeltaShape& shape) {
  return 2 * shape.key_heads * shape.key_dim + shape.value_heads * shape.value_dim;
}

static constexpr int delta_projections(const DeltaShape& shape) {
  return delta_channels(shape) + shape.value_heads * (shape.value_dim + 2);
}

// One value head of a Gated DeltaNet, for consecutive tokens of a sequence.
struct DeltaHead {
  DeltaShape shape;
  int head;
  int first, end;          // the tokens to process, among those that the sequence has in this step
  int position;            // the position of the sequence's first token in this step
  const float* projected;  // that token's projections
  const float *tail, *filters, *norm;
  float rate, bias, eps;
  float* state;  // this head's state matrix
  bf16* out;     // that token's output for this head
};

struct MatmulKernels;  // matmul_isa.h

struct Isa {
  const char* name;
  const MatmulKernels& matmul;
  const MatmulKernels& vector_matmul;  // differs only from AMX's `matmul`, whose tiles round unlike a single token
  void (*attend)(const AttentionTile& tile, const PartialSoftmax& result, float* scratch);
  void (*delta_head)(const DeltaHead& task);
};

// Returns the builds that this processor can run, the widest first, in a list that ends with null.
const Isa* const* supported_isas();

}  // namespace stoker
