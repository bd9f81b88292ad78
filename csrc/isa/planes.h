// Reads the bit planes that stoker/formats/field.py defines.
#pragma once

#include "../matmul_isa.h"
#include STOKER_SIMD

namespace stoker {
namespace {

// Calls body(inputs) for each step of a token's columns. Zeros fill up a slice's last step.
template <int kStep, class Body>
STOKER_INLINE void for_steps(const Matrix& matrix, const bf16* x, const Body& body) {
  for (int slice = 0, cols = matrix.cols; slice < matrix.slices; ++slice, x += cols) {
    for (int col = 0; col + kStep <= cols; col += kStep) body(x + col);
    if (cols % kStep == 0) continue;
    bf16 tail[kStep] = {};
    std::memcpy(tail, x + cols / kStep * kStep, cols % kStep * sizeof(bf16));
    body(tail);
  }
}

// Loads vector number `index` of a plane whose entries have kBits each. For entries of less than a byte it reads whole
// words, and so up to 3 bytes too many, which is safe because a plane of scales always follows.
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

// Loads a vector of a field whose bits are cut into parts, each with its own plane.
template <int kBits>
STOKER_INLINE U32 load_entries(const uint8_t* const* planes, size_t index) {
  constexpr int kPart = kBits >= 8 ? 8 : kBits >= 4 ? 4 : kBits >= 2 ? 2 : 1;
  U32 entries = load_part<kPart>(planes[0], index);
  if constexpr (kBits > kPart) entries |= load_entries<kBits - kPart>(planes + 1, index) << kPart;
  return entries;
}

}  // namespace
}  // namespace stoker
