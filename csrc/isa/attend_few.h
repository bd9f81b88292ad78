// Attention for decode tokens. They have too few query rows to fill a vector, so the lanes run along the head, whose
// size must be a multiple of kLanes. So few rows do not pay for a widened copy of a page either, and read it in place.
// The tokens take a page in turn while it is in the cache, each with the arithmetic that it would have alone.
#pragma once

#include "key_run.h"

namespace stoker {
namespace {

class FewTokens {
  static constexpr int kRows = kManyRegisters ? 4 : 2;

 public:
  FewTokens(const AttentionTile& tile, const PartialSoftmax& result, float* scratch)
      : tile(tile), result(result), queries(scratch), spare(spare_of(tile, scratch)) {}

  void run() const {
    const int width = tile.group * tile.dim;
    for (int token = 0; token < tile.tokens; ++token)
      for (int i = 0; i < width; i += kLanes) {
        store(queries + token * width + i, load_f16(tile.queries + token * tile.token_stride + i) * tile.scale);
        store(result.out + token * width + i, F32{});
      }
    for (int row = 0; row < tile.tokens * tile.group; ++row) result.peak[row] = kMasked, result.total[row] = 0;
    for (int first = tile.first_key; first < tile.end_key;) {
      const KeyRun page(tile, first, spare);
      for (int token = 0; token < tile.tokens; ++token) {
        const int end = tile.position + token + 1 - first, begin = end > tile.window ? end - tile.window : 0;
        const KeyRun seen = page.part(begin, lesser(end, page.count), tile.dim);
        if (seen.count <= 0) continue;
        for_pieces<kRows>(token * tile.group, (token + 1) * tile.group,
                          [&](auto rows, int row) { add_page<rows.kValue>(seen, row); });
      }
      first += page.count;
    }
  }

 private:
  template <int R>
  __attribute__((noinline, flatten)) void add_page(const KeyRun& page, int row) const {
    float scores[R][kPageTokens], decays[R];
    score<R>(page, row, scores);
    for (int r = 0; r < R; ++r) {
      if (page.key_scales) rescale(scores[r], page.key_scales, page.count);
      decays[r] = weigh(scores[r], page.count, row + r);
      if (page.value_scales) rescale(scores[r], page.value_scales, page.count);
    }
    for_pieces<4>(0, tile.dim / kLanes, [&](auto vectors, int first) {
      add_values<R, vectors.kValue>(page, row, first * kLanes, scores, decays);
    });
  }

  static void rescale(float* scores, const f16* scales, int count) {
    int key = 0;
    for (; key + kLanes <= count; key += kLanes) store(scores + key, load<F32>(scores + key) * load_f16(scales + key));
    for (; key < count; ++key) scores[key] *= to_float(scales[key]);
  }

  // Up to 3 keys past the run's end are read. Values follow the last of a page's keys, so the memory is there.
  template <int R>
  void score(const KeyRun& page, int row, float (*scores)[kPageTokens]) const {
    const int64_t dim = tile.dim;
    for (int key = 0; key < page.count; key += 4) {
      if (row == 0) prefetch_halves(page.next_keys + key * dim, lesser(4, page.count - key) * dim);
      F32 dots[R][4] = {};
      for (int64_t d = 0; d < dim; d += kLanes) {
        STOKER_UNROLL
        for (int i = 0; i < 4; ++i) {
          const F32 part = load_f16(page.keys + (key + i) * dim + d);
          STOKER_UNROLL
          for (int r = 0; r < R; ++r) dots[r][i] += part * load<F32>(queries + (row + r) * dim + d);
        }
      }
      STOKER_UNROLL
      for (int r = 0; r < R; ++r) store(scores[r] + key, sum_each(dots[r][0], dots[r][1], dots[r][2], dots[r][3]));
    }
  }

  // Converts scores to softmax weights, and returns the factor that rescales the row's earlier sums.
  float weigh(float* scores, int count, int row) const {
    for (int key = count; key < kPageTokens; ++key) scores[key] = kMasked;
    F32 peaks = splat(result.peak[row]), total = {};
    for (int key = 0; key < kPageTokens; key += kLanes) peaks = maximum(peaks, load<F32>(scores + key));
    const float peak = max_lanes(peaks), decay = exp(splat(result.peak[row] - peak))[0];
    for (int key = 0; key < kPageTokens; key += kLanes) {
      const F32 weight = exp(load<F32>(scores + key) - peak);
      store(scores + key, weight);
      total += weight;
    }
    result.total[row] = result.total[row] * decay + sum_each(total, total, total, total)[0];
    result.peak[row] = peak;
    return decay;
  }

  // Adds the weighted values to V vectors of each row's sum, from column `first`.
  template <int R, int V>
  void add_values(const KeyRun& page, int row, int first, const float (*weights)[kPageTokens],
                  const float* decays) const {
    const int64_t dim = tile.dim;
    float* const out = result.out + row * dim + first;
    F32 sums[R][V];
    STOKER_UNROLL
    for (int r = 0; r < R; ++r) {
      STOKER_UNROLL
      for (int v = 0; v < V; ++v) sums[r][v] = load<F32>(out + r * dim + v * kLanes) * decays[r];
    }
    for (int key = 0; key < page.count; ++key) {
      prefetch_halves(page.next_values + key * dim + first, V * kLanes);
      STOKER_UNROLL
      for (int v = 0; v < V; ++v) {
        const F32 part = load_f16(page.values + key * dim + first + v * kLanes);
        STOKER_UNROLL
        for (int r = 0; r < R; ++r) sums[r][v] += part * weights[r][key];
      }
    }
    STOKER_UNROLL
    for (int r = 0; r < R; ++r) {
      STOKER_UNROLL
      for (int v = 0; v < V; ++v) store(out + r * dim + v * kLanes, sums[r][v]);
    }
  }

  const AttentionTile tile;
  const PartialSoftmax result;
  float* const queries;  // [row][dim], scaled
  f16* const spare;
};

}  // namespace
}  // namespace stoker
