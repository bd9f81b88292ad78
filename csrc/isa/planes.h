// Reading the planes of stoker/formats/field.py.
#pragma once

#include "../matmul_isa.h"
#include STOKER_SIMD

// A vector that crosses a call goes through memory.
#define STOKER_INLINE inline __attribute__((always_inline))

namespace stoker {
namespace {

constexpr int kLineBytes = 64;

STOKER_INLINE void prefetch(const uint8_t* address) { __builtin_prefetch(address, 0, 2); }

// Asks for rows [first, end) of planes [first_plane, end_plane).
inline void prefetch_planes(const Matrix& matrix, int first_plane, int end_plane, int first, int end) {
  for (int p = first_plane; p < end_plane; ++p) {
    const Plane& plane = matrix.format->planes[p];
    const int64_t bytes = row_bytes(plane, matrix.cols);
    const int64_t from = matrix.plane_offsets[p] + (first >> plane.row_shift) * bytes / kLineBytes * kLineBytes;
    const int64_t to = matrix.plane_offsets[p] + ceil_shift(end, plane.row_shift) * bytes;
    for (int slice = 0; slice < matrix.slices; ++slice)
      for (int64_t at = from; at < to; at += kLineBytes) prefetch(matrix.data + slice * matrix.slice_bytes + at);
  }
}

// Vector number `index` of a plane whose entries have kBits each. For less than a byte each it reads whole words,
// and so up to 3 bytes too many; a scale's plane always follows.
template <int kBits>
STOKER_INLINE U32 load_part(const uint8_t* plane, size_t index) {
  constexpr int kVectorBits = kLanes * kBits;
  const uint8_t* from = plane + (kVectorBits % 8 ? index * kVectorBits / 8 : index * (kVectorBits / 8));
  if constexpr (kBits == 16) return load_u16(from);
  if constexpr (kBits == 8) return load_u8(from);
  const U32 bits = lane_numbers() * kBits;
  U32 words = U32{} + (load<uint32_t>(from) >> index * kVectorBits % 8);
  if constexpr (kVectorBits > 32) words = bits < 32 ? words : U32{} + load<uint32_t>(from + 4);
  return words >> bits % 32 & ((1 << kBits) - 1);
}

// The same for a field that is cut into parts, each with a plane.
template <int kBits>
STOKER_INLINE U32 load_entries(const uint8_t* const* planes, size_t index) {
  constexpr int kPart = kBits >= 8 ? 8 : kBits >= 4 ? 4 : kBits >= 2 ? 2 : 1;
  U32 entries = load_part<kPart>(planes[0], index);
  if constexpr (kBits > kPart) entries |= load_entries<kBits - kPart>(planes + 1, index) << kPart;
  return entries;
}

}  // namespace
}  // namespace stoker
