// Attention for several tokens. A page is widened to float once and serves every query row. Each SIMD lane holds one
// row, so queries and sums are [dim][row], and the online softmax needs no sum across lanes.
#pragma once

#include "key_run.h"

namespace stoker {
namespace {

// c[m][n] += sum over k of a[m * m_stride + k * k_stride] * b[k][n], for `rows` up to a multiple of 4 and a
// `width` that is a multiple of 64.
void add_product(const float* a, int m_stride, int k_stride, const float* b, float* c, int rows, int depth, int width) {
  constexpr int kVectors = kManyRegisters ? 4 : 2;
  for (int m = 0; m < rows; m += 4)
    for (int n = 0; n < width; n += kVectors * kLanes) {
      F32 sums[4][kVectors];
      STOKER_UNROLL
      for (int i = 0; i < 4; ++i) {
        STOKER_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[i][v] = load<F32>(c + (m + i) * width + n + v * kLanes);
      }
      for (int k = 0; k < depth; ++k) {
        STOKER_UNROLL
        for (int i = 0; i < 4; ++i) {
          const float factor = a[(m + i) * m_stride + k * k_stride];
          STOKER_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[i][v] += factor * load<F32>(b + k * width + n + v * kLanes);
        }
      }
      STOKER_UNROLL
      for (int i = 0; i < 4; ++i) {
        STOKER_UNROLL
        for (int v = 0; v < kVectors; ++v) store(c + (m + i) * width + n + v * kLanes, sums[i][v]);
      }
    }
}

inline void widen(const f16* from, float scale, int count, float* to) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load_f16(from + i) * scale);
  for (; i < count; ++i) to[i] = to_float(from[i]) * scale;
}

class ManyTokens {
 public:
  ManyTokens(const AttentionTile& tile, float* scratch)
      : tile(tile),
        width(round_up(tile.dim, 64)),
        queries(scratch),
        sums(queries + width * kQueryRows),
        keys(sums + width * kQueryRows),
        values(keys + width * kPageTokens),
        scores(values + width * kPageTokens),
        peaks(scores + kPageTokens * kQueryRows),
        totals(peaks + kQueryRows),
        positions(totals + kQueryRows),
        spare(spare_of(tile, scratch)) {
    std::memset(scratch, 0, attention_scratch_floats(tile.dim) * sizeof(float));
    for (int row = 0; row < kQueryRows; ++row) peaks[row] = kMasked;
  }

  void run(const PartialSoftmax& result) {
    const int rows = tile.tokens * tile.group;
    for (int row = 0; row < rows; ++row) {
      const f16* query = tile.queries + row / tile.group * tile.token_stride + row % tile.group * tile.dim;
      for (int d = 0; d < tile.dim; ++d) queries[d * kQueryRows + row] = to_float(query[d]) * tile.scale;
      positions[row] = tile.position + row / tile.group;
    }
    for (int first = tile.first_key; first < tile.end_key;) {
      const KeyRun page(tile, first, spare);
      widen_page(page);
      add_page(first, page.count);
      first += page.count;
    }
    for (int row = 0; row < rows; ++row) {
      for (int d = 0; d < tile.dim; ++d) result.out[row * tile.dim + d] = sums[d * kQueryRows + row];
      result.peak[row] = peaks[row];
      result.total[row] = totals[row];
    }
  }

 private:
  void widen_page(const KeyRun& page) {
    for (int key = 0; key < page.count; ++key) {
      prefetch_halves(page.next_keys + key * tile.dim, tile.dim);
      prefetch_halves(page.next_values + key * tile.dim, tile.dim);
      widen(page.keys + key * tile.dim, page.key_scales ? to_float(page.key_scales[key]) : 1, tile.dim,
            keys + key * width);
      widen(page.values + key * tile.dim, page.value_scales ? to_float(page.value_scales[key]) : 1, tile.dim,
            values + key * width);
    }
  }

  void add_page(int first, int count) {
    std::memset(scores, 0, kPageTokens * kQueryRows * sizeof(float));
    add_product(keys, width, 1, queries, scores, count, tile.dim, kQueryRows);
    for (int row = 0; row < kQueryRows; row += kLanes) {
      const F32 last_seen = load<F32>(positions + row) - float(first), old_peak = load<F32>(peaks + row);
      const F32 last_gone = last_seen - float(tile.window);
      const auto sees = [&](float key) { return (last_seen >= key) & (last_gone < key); };
      F32 peak = old_peak, total = {};
      for (int key = 0; key < count; ++key)
        peak = sees(key) ? maximum(peak, load<F32>(scores + key * kQueryRows + row)) : peak;
      for (int key = 0; key < count; ++key) {
        float* score = scores + key * kQueryRows + row;
        const F32 weight = sees(key) ? exp(load<F32>(score) - peak) : F32{};
        store(score, weight);
        total += weight;
      }
      const F32 decay = exp(old_peak - peak);
      for (int d = 0; d < tile.dim; ++d)
        store(sums + d * kQueryRows + row, load<F32>(sums + d * kQueryRows + row) * decay);
      store(totals + row, load<F32>(totals + row) * decay + total);
      store(peaks + row, peak);
    }
    add_product(values, 1, width, scores, sums, tile.dim, count, kQueryRows);
  }

  const AttentionTile tile;
  const int width;
  float *const queries, *const sums, *const keys, *const values, *const scores;
  float *const peaks, *const totals, *const positions;
  f16* const spare;
};

}  // namespace
}  // namespace stoker
