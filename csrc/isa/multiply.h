// The one matrix loop. A format supplies a Row, its size, and `accumulate`, which covers one slice of a tile of
// four rows and T tokens.
#pragma once

#include "../matmul_isa.h"
#include STOKER_SIMD

namespace stoker {
namespace {

constexpr int kTileRows = 4;
// Slices are too short for the hardware prefetcher to get going, so the loop asks this far ahead itself.
// On 14 Sapphire Rapids cores that takes NVFP4 from 63 to 96 GB/s; twice as far is slower.
constexpr int kPrefetchBytes = 4096;

inline void prefetch(const uint8_t* address) { __builtin_prefetch(address, 0, 2); }

template <class Format, int T>
void multiply_tile(const WeightBlock& w, int row, int rows_ahead, const uint8_t* const* inputs, int tokens,
                   float* out) {
  if constexpr (T > 1)
    if (tokens < T) return multiply_tile<Format, T - 1>(w, row, rows_ahead, inputs, tokens, out);
  F32 sums[kTileRows][T] = {};
  for (int slice = 0; slice < w.slices; ++slice) {
    typename Format::Row rows[kTileRows];
    const uint8_t* x[T];
    STOKER_UNROLL
    for (int r = 0; r < kTileRows; ++r)  // a last, partial tile repeats its last row
      rows[r] = Format::row(w.data + slice * w.slice_bytes, w.rows, w.cols, lesser(row + r, w.rows - 1));
    STOKER_UNROLL
    for (int t = 0; t < T; ++t) x[t] = inputs[t] + slice * Format::input_bytes(w.cols);
    Format::template accumulate<T>(rows, x, w.cols, rows_ahead, sums);
  }
  const float multiplier = Format::multiplier(w.data, w.rows, w.cols, row);
  STOKER_UNROLL
  for (int t = 0; t < T; ++t)
    store(out + t * kBlockRows, sum_each(sums[0][t], sums[1][t], sums[2][t], sums[3][t]) * multiplier);
}

template <class Format>
void multiply(const WeightBlock& w, const uint8_t* const* inputs, int tokens, float* out) {
  const int rows_ahead = round_up(ceil_div(kPrefetchBytes, Format::row_bytes(w.cols) * w.slices), kTileRows);
  for (int r = 0; r < w.count; r += kTileRows)
    for (int t = 0; t < tokens; t += Format::kTileTokens)
      multiply_tile<Format, Format::kTileTokens>(w, w.first + r, rows_ahead, inputs + t, tokens - t,
                                                 out + t * kBlockRows + r);
}

template <class Format>
constexpr FormatKernels kernels_of() {
  return {Format::input_bytes, Format::prepare, multiply<Format>};
}

}  // namespace
}  // namespace stoker
