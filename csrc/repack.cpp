// A vector holds the same byte of sixteen blocks, so that any move is one shift and one mask for them all.
#include "repack.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace stoker {
namespace {

constexpr int kLanes = kRepackLanes;
using Bytes = uint8_t __attribute__((vector_size(kLanes)));
using Halves = uint16_t __attribute__((vector_size(kLanes)));  // x86 cannot shift bytes

template <int I>
Bytes interleave(Bytes a, Bytes b) {
#define STOKER_PAIRS(n) n, n + 16, n + 1, n + 17, n + 2, n + 18, n + 3, n + 19
#ifdef __clang__
  return __builtin_shufflevector(a, b, STOKER_PAIRS(I), STOKER_PAIRS(I + 4));
#else
  return __builtin_shuffle(a, b, Bytes{STOKER_PAIRS(I), STOKER_PAIRS(I + 4)});
#endif
}

template <int kRounds = 4>
__attribute__((always_inline)) inline void transpose(const Bytes* from, Bytes* to) {
  Bytes next[kLanes];
#pragma GCC unroll 8
  for (int i = 0; i < kLanes / 2; ++i) {
    next[2 * i] = interleave<0>(from[i], from[i + kLanes / 2]);
    next[2 * i + 1] = interleave<kLanes / 2>(from[i], from[i + kLanes / 2]);
  }
  if constexpr (kRounds > 1) return transpose<kRounds - 1>(next, to);
  std::copy_n(next, kLanes, to);
}

}  // namespace

void repack(const uint8_t* blocks, int64_t count, int block_bytes, const uint8_t* flips, const BitMove* moves,
            int move_count, const RepackedPlane* planes, int plane_count) {
  std::vector<Bytes> in(block_bytes), start, out;
  for (int plane = 0; plane < plane_count; ++plane)
    for (int byte = 0; byte < planes[plane].width; ++byte) start.push_back(Bytes{} + flips[start.size()]);
  start.resize(start.size() + kLanes);
  std::vector<Bytes> masks;
  for (int i = 0; i < move_count; ++i) masks.push_back(Bytes{} + uint8_t(moves[i].mask));

  Bytes rows[kLanes];
  for (int64_t first = 0; first < count; first += kLanes) {
    for (int next = 0; next < block_bytes; next += kLanes) {
      const int byte = std::min(next, block_bytes - kLanes);
      for (int lane = 0; lane < kLanes; ++lane)
        std::memcpy(rows + lane, blocks + std::min(first + lane, count - 1) * block_bytes + byte, kLanes);
      transpose(rows, &in[byte]);
    }
    out = start;
    for (int i = 0; i < move_count; ++i) {
      const auto [to, from, shift, _] = moves[i];
      out[to] ^= Bytes(shift > 0 ? Halves(in[from]) << shift : Halves(in[from]) >> -shift) & masks[i];
    }
    // Stores are whole vectors. In this order, the bytes that one spills into the next blocks are overwritten later.
    const Bytes* result = out.data();
    for (int plane = 0; plane < plane_count; ++plane) {
      const auto [data, width] = planes[plane];
      for (int byte = (width - 1) / kLanes * kLanes; byte >= 0; byte -= kLanes) {
        transpose(result + byte, rows);
        for (int lane = 0; lane < kLanes; ++lane)
          std::memcpy(data + (first + lane) * width + byte, rows + lane, kLanes);
      }
      result += width;
    }
  }
}

}  // namespace stoker
