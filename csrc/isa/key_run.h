// The run of keys that attention processes at a time.
#pragma once

#include STOKER_SIMD

namespace stoker {
namespace {

constexpr float kMasked = -1e30f;

STOKER_INLINE void prefetch_halves(const f16* from, int count) {
  for (int i = 0; i < count; i += 32) __builtin_prefetch(from + i, 0, 2);
}

// The keys from `first`, which a window may put anywhere in its page, to the end of that page or of the tile. FP8 codes
// are converted to FP16 in `spare`, which holds a page's keys and values. The caller applies their scales.
struct KeyRun {
  KeyRun(const AttentionTile& tile, int first, f16* spare) {
    const auto page_of = [&](int key) { return int64_t{tile.pages[key / kPageTokens]} * kPageUnit; };
    const int skipped = first % kPageTokens;
    const int64_t page = page_of(first), next = page_of(lesser(first + kPageTokens, tile.end_key - 1));
    count = lesser(kPageTokens - skipped, tile.end_key - first);
    next_keys = tile.keys.entries + next, next_values = tile.values.entries + next;
    if (tile.keys.scales) {
      keys = expand(tile.keys.entries + page + skipped * tile.dim / 2, count * tile.dim, spare);
      values =
          expand(tile.values.entries + page + skipped * tile.dim / 2, count * tile.dim, spare + kPageTokens * tile.dim);
      key_scales = tile.keys.scales + page + skipped, value_scales = tile.values.scales + page + skipped;
    } else {
      keys = tile.keys.entries + page + skipped * tile.dim, values = tile.values.entries + page + skipped * tile.dim;
    }
  }

  // Returns keys [begin, end) of this run.
  KeyRun part(int begin, int end, int dim) const {
    KeyRun run = *this;
    run.count = end - begin;
    run.keys += begin * dim, run.values += begin * dim;
    if (key_scales) run.key_scales += begin, run.value_scales += begin;
    return run;
  }

  static const f16* expand(const f16* codes, int count, f16* to) {
    const int8_t* from = reinterpret_cast<const int8_t*>(codes);
#pragma omp simd
    for (int i = 0; i < count; ++i) to[i] = f16(from[i] * 128 & 0xbfff);
    return to;
  }

  int count;
  const f16 *keys, *values;
  const f16 *key_scales = nullptr, *value_scales = nullptr;
  const f16 *next_keys, *next_values;  // pages are scattered, so the hardware cannot prefetch these
};

// Returns the part of a tile's scratch that serves as a run's `spare`.
inline f16* spare_of(const AttentionTile& tile, float* scratch) {
  return reinterpret_cast<f16*>(scratch + attention_scratch_floats(tile.dim) - kPageTokens * tile.dim);
}

}  // namespace
}  // namespace stoker
