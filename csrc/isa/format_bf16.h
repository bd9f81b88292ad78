// BF16 weights, row by row.
#pragma once

#include "multiply.h"

namespace stoker {
namespace {

struct Bf16 {
  using Row = const uint8_t*;
  static constexpr int kStep = 2 * kLanes;  // columns in a vector of weights
  static constexpr int kTileTokens = kManyRegisters ? 6 : 3;

  static int row_bytes(int cols) { return 2 * cols; }
  static Row row(const uint8_t* data, int, int cols, int index) { return data + int64_t{index} * row_bytes(cols); }
  static float multiplier(const uint8_t*, int, int, int) { return 1; }

#ifdef STOKER_BF16_DOT
  static constexpr int kStepBytes = sizeof(I32);
  static void put(uint8_t* input, int col, bf16 value) { store(input + 2 * col, value); }

  template <int T>
  static void step(const I32 (&w)[kTileRows], const uint8_t* const (&x)[T], int at, F32 (&sums)[kTileRows][T]) {
    STOKER_UNROLL
    for (int t = 0; t < T; ++t) {
      const I32 input = load<I32>(x[t] + at);
      STOKER_UNROLL
      for (int r = 0; r < kTileRows; ++r) sums[r][t] = dot_bf16(sums[r][t], w[r], input);
    }
  }
#else
  // A shift widens the even weights of a vector and a mask the odd ones, so an input step is a vector of each.
  static constexpr int kStepBytes = 2 * sizeof(F32);
  static void put(uint8_t* input, int col, bf16 value) {
    store(input + col / kStep * kStepBytes + col % 2 * sizeof(F32) + col % kStep / 2 * 4, to_float(value));
  }

  template <int T>
  static void step(const I32 (&w)[kTileRows], const uint8_t* const (&x)[T], int at, F32 (&sums)[kTileRows][T]) {
    STOKER_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      const F32 even = (F32)((U32)w[r] << 16), odd = (F32)((U32)w[r] & 0xffff0000u);
      STOKER_UNROLL
      for (int t = 0; t < T; ++t) {
        sums[r][t] += even * load<F32>(x[t] + at);
        sums[r][t] += odd * load<F32>(x[t] + at + sizeof(F32));
      }
    }
  }
#endif

  static size_t input_bytes(int cols) { return ceil_div(cols, kStep) * kStepBytes; }

  static void prepare(const bf16* x, int first, int count, int cols, uint8_t* input) {
    for (int i = 0; i < count; ++i) put(input, first + i, x[i]);
    if (first + count == cols)
      for (int col = cols; col % kStep; ++col) put(input, col, 0);
  }

  template <int T>
  static void accumulate(const Row (&rows)[kTileRows], const uint8_t* const (&x)[T], int cols, int rows_ahead,
                         F32 (&sums)[kTileRows][T]) {
    const int64_t ahead = int64_t{rows_ahead} * row_bytes(cols);
    const int steps = cols / kStep;
    I32 w[kTileRows];
    for (int i = 0; i < steps; ++i) {
      STOKER_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        w[r] = load<I32>(rows[r] + i * sizeof(I32));
        prefetch(rows[r] + i * sizeof(I32) + ahead);
      }
      step<T>(w, x, i * kStepBytes, sums);
    }
    if (cols % kStep) {
      STOKER_UNROLL
      for (int r = 0; r < kTileRows; ++r) w[r] = load_tail(rows[r] + steps * sizeof(I32), cols % kStep);
      step<T>(w, x, steps * kStepBytes, sums);
    }
  }

  __attribute__((noinline)) static I32 load_tail(const uint8_t* from, int cols) {
    I32 w = {};
    std::memcpy(&w, from, 2 * cols);
    return w;
  }
};

}  // namespace
}  // namespace stoker
