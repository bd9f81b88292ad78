// The keys that attention takes at a time.
#pragma once

#include STOKER_SIMD

namespace stoker {
namespace {

constexpr float kMasked = -1e30f;

// From key `first`, which a window may put anywhere in its page, to the end of that page or of the tile.
struct KeyRun {
  KeyRun(const AttentionTile& tile, int first) {
    const auto page_of = [&](int key) { return int64_t{tile.pages[key / kPageTokens]} * kPageUnit; };
    const int skipped = first % kPageTokens;
    const int64_t start = page_of(first) + skipped * tile.dim;
    const int64_t next = page_of(lesser(first + kPageTokens, tile.end_key - 1));
    count = lesser(kPageTokens - skipped, tile.end_key - first);
    keys = tile.keys + start, values = tile.values + start;
    next_keys = tile.keys + next, next_values = tile.values + next;
  }

  int count;
  const f16 *keys, *values;
  const f16 *next_keys, *next_values;  // pages lie anywhere, so the hardware cannot foresee these
};

STOKER_INLINE void prefetch_halves(const f16* from, int count) {
  for (int i = 0; i < count; i += 32) __builtin_prefetch(from + i, 0, 2);
}

}  // namespace
}  // namespace stoker
