// NVFP4 weights, in the planes of stoker/formats/nvfp4.py.
//
// Products are 16-bit integer dot products. Each group of 16 inputs has its own scale, so an input is off by at
// most 2^-16 of the largest in its group: far less than BF16 rounded away before it got here.
#pragma once

#include "multiply.h"

namespace stoker {
namespace {

struct Nvfp4 {
  struct Row {
    const uint8_t *codes, *scales;
  };
  struct Step {
    int16_t values[4][2 * kLanes];  // [j][i] is column 4i + j, which meets nibble j of the codes' half i
    float scales[kLanes];
  };
  static constexpr int kStep = 8 * kLanes;  // columns in a vector of codes
  static constexpr int kTileTokens = kManyRegisters ? 4 : 2;
  static constexpr int8_t kTwiceE2m1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

  static int row_bytes(int cols) { return cols / 2; }
  static int64_t plane_bytes(int rows, int bytes) { return round_up(int64_t{rows} * bytes, 64); }

  static Row row(const uint8_t* data, int rows, int cols, int64_t index) {
    return {data + index * (cols / 2), data + plane_bytes(rows, cols / 2) + index * (cols / 16)};
  }

  // The lookup gives 512 times a code's value, and scales load as 1/256 of theirs.
  static float multiplier(const uint8_t* data, int rows, int cols, int index) {
    return load<float>(data + plane_bytes(rows, cols / 2) + plane_bytes(rows, cols / 16) + index / 16 * 4) / 2;
  }

  static size_t input_bytes(int cols) { return ceil_div(cols, kStep) * sizeof(Step); }

  // This runs on one thread while the others wait for it, so it is worth its vectors.
  static void prepare_group(const bf16* x, int col, Step* steps) {
    typedef uint32_t U32x4 __attribute__((vector_size(16)));
    typedef int16_t I16x4 __attribute__((vector_size(8)));
    const U32x4 low = load<U32x4>(x), high = load<U32x4>(x + 8);
    const U32x4 front = {low[0], low[2], high[0], high[2]}, back = {low[1], low[3], high[1], high[3]};
    const U32x4 columns[4] = {front << 16, front & 0xffff0000u, back << 16, back & 0xffff0000u};
    const auto larger = [](U32x4 a, U32x4 b) { return a > b ? a : b; };
    U32x4 peak = U32x4{} + bit_cast<uint32_t>(1e-30f);
    for (const U32x4& each : columns) peak = larger(peak, each & 0x7fffffffu);
    peak = larger(peak, U32x4{peak[2], peak[3], peak[0], peak[1]});
    peak = larger(peak, U32x4{peak[1], peak[0], peak[3], peak[2]});
    const F32x4 inverse = 32767.f / (F32x4)peak;
    Step& step = steps[col / kStep];
    const int group = col % kStep / 16;
    for (int j = 0; j < 4; ++j)  // adding the constant rounds, and leaves the result in the low bits
      store(step.values[j] + 4 * group,
            __builtin_convertvector((U32x4)((F32x4)columns[j] * inverse + 0x1.8p23f), I16x4));
    step.scales[2 * group] = step.scales[2 * group + 1] = ((F32x4)peak)[0] * (1.f / 32767);
  }

  static void prepare(const bf16* x, int first, int count, int cols, uint8_t* input) {
    constexpr bf16 kZeros[16] = {};
    Step* steps = reinterpret_cast<Step*>(input);
    for (int i = 0; i < count; i += 16) prepare_group(x + i, first + i, steps);
    if (first + count == cols)
      for (int col = cols; col % kStep; col += 16) prepare_group(kZeros, col, steps);
  }

  // A last, partial step reads on into the next row or plane. Any bytes decode to finite numbers, and meet zeros.
  template <int T>
  static void accumulate(const Row (&rows)[kTileRows], const uint8_t* const (&x)[T], int cols, int rows_ahead,
                         F32 (&sums)[kTileRows][T]) {
    for (int i = 0; i < ceil_div(cols, kStep); ++i) {
      prefetch(rows[0].scales + rows_ahead * (cols / 16) + i * kTileRows * kLanes / 2);
      STOKER_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        I32 values[4];
        look_up_nibbles(load<I32>(rows[r].codes + i * sizeof(I32)), kTwiceE2m1, values);
        prefetch(rows[r].codes + i * sizeof(I32) + rows_ahead * row_bytes(cols));
        const F32 scales = load_e4m3_twice(rows[r].scales + i * kLanes / 2);
        STOKER_UNROLL
        for (int t = 0; t < T; ++t) {
          const Step& input = reinterpret_cast<const Step*>(x[t])[i];
          I32 dot = {};
          STOKER_UNROLL
          for (int j = 0; j < 4; ++j) dot = dot_i16(dot, values[j], load<I32>(input.values[j]));
          sums[r][t] += __builtin_convertvector(dot, F32) * (scales * load<F32>(input.scales));
        }
      }
    }
  }
};

}  // namespace
}  // namespace stoker
