// Attention over KV pages with a running softmax. A page is widened to float once and serves every query row.
#pragma once

#include STOKER_SIMD

namespace stoker {
namespace {

constexpr float kMasked = -1e30f;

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

inline void widen(const f16* from, int count, float* to) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load_f16(from + i));
  for (; i < count; ++i) to[i] = to_float(from[i]);
}

class Attention {
 public:
  Attention(const AttentionTile& tile, float* scratch)
      : tile(tile),
        width(round_up(tile.dim, 64)),
        queries(scratch),
        sums(queries + width * kQueryRows),
        keys(sums + width * kQueryRows),
        values(keys + width * kPageTokens),
        scores(values + width * kPageTokens),
        peaks(scores + kPageTokens * kQueryRows),
        totals(peaks + kQueryRows),
        positions(totals + kQueryRows) {
    std::memset(scratch, 0, attention_scratch_floats(tile.dim) * sizeof(float));
    for (int row = 0; row < kQueryRows; ++row) peaks[row] = kMasked;
  }

  // One token has too few rows to fill a vector, so lanes run along the head: queries and sums are [row][dim].
  // Several tokens put rows in the lanes, [dim][row], where the softmax needs no sum across lanes.
  void run(const PartialSoftmax& result) {
    const bool single = tile.tokens == 1;
    const int rows = tile.tokens * tile.group, row_stride = single ? width : 1, dim_stride = single ? 1 : kQueryRows;
    for (int row = 0; row < rows; ++row) {
      const f16* query = tile.queries + row / tile.group * tile.token_stride + row % tile.group * tile.dim;
      for (int d = 0; d < tile.dim; ++d) queries[row * row_stride + d * dim_stride] = to_float(query[d]) * tile.scale;
      positions[row] = tile.position + row / tile.group;
    }
    for (int first = tile.first_key, count; first < tile.end_key; first += count) {
      count = widen_page(first);
      single ? add_page_to_one_token(count) : add_page_to_many_tokens(first, count);
    }
    for (int row = 0; row < rows; ++row) {
      for (int d = 0; d < tile.dim; ++d) result.out[row * tile.dim + d] = sums[row * row_stride + d * dim_stride];
      result.peak[row] = peaks[row];
      result.total[row] = totals[row];
    }
  }

 private:
  // From key `first`, which a window may put anywhere in its page.
  int widen_page(int first) {
    const int skipped = first % kPageTokens, count = lesser(kPageTokens - skipped, tile.end_key - first);
    const int64_t page = int64_t{tile.pages[first / kPageTokens]} * kPageUnit + skipped * tile.dim;
    const int64_t next = int64_t{tile.pages[lesser(first + kPageTokens, tile.end_key - 1) / kPageTokens]} * kPageUnit;
    for (int key = 0; key < count; ++key) {
      for (int d = 0; d < tile.dim; d += 32) {
        __builtin_prefetch(tile.keys + next + key * tile.dim + d, 0, 2);
        __builtin_prefetch(tile.values + next + key * tile.dim + d, 0, 2);
      }
      widen(tile.keys + page + key * tile.dim, tile.dim, keys + key * width);
      widen(tile.values + page + key * tile.dim, tile.dim, values + key * width);
    }
    return count;
  }

  void add_page_to_one_token(int count) {
    for (int row = 0; row < tile.group; ++row) {
      float* score = scores + row * kPageTokens;
      for (int key = 0; key < count; key += 4) {
        F32 dots[4] = {};
        for (int d = 0; d < width; d += kLanes) {
          STOKER_UNROLL
          for (int i = 0; i < 4; ++i)
            dots[i] += load<F32>(queries + row * width + d) * load<F32>(keys + (key + i) * width + d);
        }
        store(score + key, sum_each(dots[0], dots[1], dots[2], dots[3]));
      }
      for (int key = count; key < kPageTokens; ++key) score[key] = kMasked;
      float peak = peaks[row];
#pragma omp simd reduction(max : peak)
      for (int key = 0; key < kPageTokens; ++key) peak = score[key] > peak ? score[key] : peak;
      F32 total = {};
      for (int key = 0; key < kPageTokens; key += kLanes) {
        const F32 weight = exp(load<F32>(score + key) - peak);
        store(score + key, weight);
        total += weight;
      }
      const float fade = exp(splat(peaks[row] - peak))[0];
      for (int d = 0; d < width; ++d) sums[row * width + d] *= fade;
      totals[row] = totals[row] * fade + sum_each(total, total, total, total)[0];
      peaks[row] = peak;
    }
    add_product(scores, kPageTokens, 1, values, sums, tile.group, count, width);
  }

  void add_page_to_many_tokens(int first, int count) {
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
      const F32 fade = exp(old_peak - peak);
      for (int d = 0; d < tile.dim; ++d)
        store(sums + d * kQueryRows + row, load<F32>(sums + d * kQueryRows + row) * fade);
      store(totals + row, load<F32>(totals + row) * fade + total);
      store(peaks + row, peak);
    }
    add_product(values, 1, width, scores, sums, tile.dim, count, kQueryRows);
  }

  const AttentionTile tile;
  const int width;
  float *const queries, *const sums, *const keys, *const values, *const scores;
  float *const peaks, *const totals, *const positions;
};

void attend(const AttentionTile& tile, const PartialSoftmax& result, float* scratch) {
  Attention(tile, scratch).run(result);
}

}  // namespace
}  // namespace stoker
