// Dot products of unsigned bytes with 16-bit inputs that are split into two signed bytes.
//
// This takes as many multiplications as IntegerMath, but the weights need no widening, which is most of the work on
// small codes when there are few tokens. In a step each lane has 16 adjacent columns. Byte b of vector j is column
// 4b + j. Inputs are scaled as in IntegerMath.
#pragma once

#include "integer_math.h"

namespace stoker {
namespace {

struct ByteMath {
  struct Input {
    I8 high[4], low[4];  // an input is 256 * high + low
    I32 bias;            // each lane's sum of inputs, times minus the weights' zero point
  };
  struct Weights {
    I8 values[4];
    F32 scales;
  };
  static constexpr int kStep = 16 * kLanes;
  static constexpr int kTileTokens = 2;
  static constexpr int kHeldRows = kManyRegisters ? 4 : 2, kHeldSteps = 1;
  static constexpr bool kAlwaysFinite = true, kMayHaveOffsets = false;
  static constexpr float kLargestInput = 256 * 127 + 127;

  STOKER_INLINE static F32 add(F32 sum, const Weights& weights, const Input& input) {
    const I32 dot = dot_split(input.bias, weights.values, input.high, input.low);
    return multiply_add(__builtin_convertvector(dot, F32), weights.scales, sum);
  }
};

// Stores a step of BF16 so that vector j has each lane's columns 2j and 2j + 1. Returns the maximum of `peak` and their
// magnitudes.
STOKER_INLINE I16 transpose_long_step(const bf16* x, U32* to, I16 peak) {
  IntegerMath::Input halves[2];
  transpose_step(x, halves[0], peak);
  transpose_step(x + IntegerMath::kStep, halves[1], peak);
  STOKER_UNROLL
  for (int j = 0; j < 8; ++j) {
    const U32 a = (U32)halves[0].values[j % 4], b = (U32)halves[1].values[j % 4];
    to[j] = j < 4 ? even_lanes(a, b) : odd_lanes(a, b);
    const I16 size = (I16)to[j] & 0x7fff;
    peak = size > peak ? size : peak;
  }
  return peak;
}

STOKER_INLINE ByteMath::Input split_step(const U32* pairs, F32 inverse, int16_t zero) {
  const auto column = [&](int col) { return quantise_column(pairs[col / 2], col % 2, inverse); };
  const auto two = [&](int col) { return (U16)((column(col) & 0xffff) | column(col + 8) << 16); };
  ByteMath::Input step = {};
  STOKER_UNROLL
  for (int j = 0; j < 4; ++j) {
    const U16 even = two(j), odd = two(j + 4);
    step.low[j] = (I8)((even & 0xff) | odd << 8);
    step.high[j] = (I8)((even + 128) >> 8 | ((odd + 128) & 0xff00));
    step.bias = dot_i16(dot_i16(step.bias, (I16)even, I16{} - zero), (I16)odd, I16{} - zero);
  }
  return step;
}

inline void prepare_bytes(const Matrix& matrix, const bf16* x, uint8_t* input) {
  auto *const begin = (ByteMath::Input*)(input + sizeof(F32)), *end = begin;
  I16 peaks = least_peaks();
  for_steps<ByteMath::kStep>(matrix, x,
                             [&](const bf16* from) { peaks = transpose_long_step(from, (U32*)end++, peaks); });
  const F32 peak = lane_peaks(peaks), inverse = ByteMath::kLargestInput / peak;
  for (auto* step = begin; step < end; ++step) *step = split_step((const U32*)step, inverse, matrix.format->zero);
  store(input, peak * (1 / ByteMath::kLargestInput) * matrix.format->unit);
}

// The part that ByteMath's decoders share. They serve only the loops for a few tokens, and so have no `weight`.
struct ByteCodes {
  using Math = ByteMath;
  static constexpr auto prepare = prepare_bytes;

  explicit ByteCodes(const FlatFormat& format) : groups(lane_numbers() * 16 >> format.scales.fine.col_shift) {}

  const U32 groups;  // which of a step's scales each lane takes
};

}  // namespace
}  // namespace stoker
