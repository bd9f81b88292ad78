// The primitives in plain C++, for any processor. This is also their specification.
#pragma once

#define STOKER_LANES 4
#define STOKER_REGISTERS 16
#include "vector.h"

namespace stoker {
namespace {

// The sum over each vector's lanes.
inline F32x4 sum_each(F32 a, F32 b, F32 c, F32 d) {
  return F32x4{sum_lanes(a), sum_lanes(b), sum_lanes(c), sum_lanes(d)};
}

inline F32 load_f16(const f16* from) {
  return F32{to_float(from[0]), to_float(from[1]), to_float(from[2]), to_float(from[3])};
}

// Adds to each lane the two products of its signed 16-bit halves.
inline I32 dot_i16(I32 sum, I32 a, I32 b) {
  const auto low = [](I32 v) { return (I32)((U32)v << 16) >> 16; };
  return sum + low(a) * low(b) + (a >> 16) * (b >> 16);
}

// In each 16-bit half, out[j] is 256 times the table's entry for nibble j of that half.
inline void look_up_nibbles(I32 codes, const int8_t (&table)[16], I32 (&out)[4]) {
  for (int j = 0; j < 4; ++j) {
    uint32_t halves[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const uint32_t nibbles = uint32_t(codes[lane]) >> 4 * j;
      halves[lane] = uint32_t{uint8_t(table[nibbles & 15])} << 8 | uint32_t{uint8_t(table[nibbles >> 16 & 15])} << 24;
    }
    out[j] = load<I32>(halves);
  }
}

// The magnitudes of kLanes / 2 FP8 E4M3 numbers, divided by 256, each in two adjacent lanes.
inline F32 load_e4m3_twice(const uint8_t* bytes) {
  U32 bits;
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = (bytes[lane / 2] & 0x7f) << 20;
  return (F32)bits * 0x1p112f;
}

}  // namespace
}  // namespace stoker
