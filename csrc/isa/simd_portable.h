// The primitives in plain C++, for any processor. This is also their specification.
#pragma once

#define STOKER_LANES 4
#define STOKER_REGISTERS 16
#include "vector.h"

namespace stoker {
namespace {

// a * b + c, rounded the same way wherever it is used. Some builds of GCC fuse the plain expression in one loop
// and not in another, which would make a row's result depend on the rows beside it.
inline F32 multiply_add(F32 a, F32 b, F32 c) {
#ifdef __FP_FAST_FMAF
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#else
  return a * b + c;
#endif
}

// The sum over each vector's lanes.
inline F32x4 sum_each(F32 a, F32 b, F32 c, F32 d) {
  return F32x4{sum_lanes(a), sum_lanes(b), sum_lanes(c), sum_lanes(d)};
}

inline F32 load_f16(const f16* from) {
  F32 values;
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = to_float(load<f16>(from + lane));
  return values;
}

// FP8 E4M3 numbers divided by 256, which is what their bits mean as FP16. NaN loads as a finite number.
inline F32 load_e4m3(const uint8_t* from) {
  I32 bytes;
  for (int lane = 0; lane < kLanes; ++lane) bytes[lane] = from[lane];
  const I32 size = bytes & 0x7f;
  const F32 value = size < 8 ? __builtin_convertvector(size, F32) * 0x1p-17f : (F32)((size << 20) + (112 << 23));
  return (F32)((U32)value | (U32)(bytes & 0x80) << 24);
}

// Unsigned numbers, each widened to a lane.
inline U32 load_u8(const uint8_t* from) {
  U32 values;
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = from[lane];
  return values;
}

inline U32 load_u16(const uint8_t* from) {
  U32 values;
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = load<uint16_t>(from + 2 * lane);
  return values;
}

// Unsigned bytes, each widened to half a lane.
inline U32 load_u8_pairs(const uint8_t* from) {
  I16 values;
  for (int half = 0; half < 2 * kLanes; ++half) values[half] = from[half];
  return (U32)values;
}

// A byte for each lane, repeated in all four of the lane's bytes.
inline U32 load_repeated(const uint8_t* from) { return load_u8(from) * 0x01010101; }

// A bit for each byte, lowest first: -1 where it is set, and else 0.
inline I8 load_bits(const uint8_t* from) {
  I8 bytes;
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = -(from[i / 8] >> i % 8 & 1);
  return bytes;
}

// Repeats 16 bytes, which makes a table for shuffle_bytes.
inline I8 load_table(const void* from) { return load<I8>(from); }

// Negates each byte of `values` where that byte of `bits` has the one bit that the same byte of `select` has.
inline I8 negate_where(I8 values, U32 bits, uint32_t select) { return (I8)(bits & select) != 0 ? -values : values; }

// from[index] in each lane. Indices are below kLanes / 2, and that many numbers may be read.
inline F32 load_spread(const float* from, U32 indices) {
  F32 values;
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = from[indices[lane]];
  return values;
}

// table[indices[lane * kStride + offset]] in each lane. The stride is 1 or 2, and the offset is below it.
template <int kStride, class Index>
inline U32 gather(const uint32_t* table, const Index* indices, int offset) {
  U32 values;
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = table[indices[lane * kStride + offset]];
  return values;
}

// Stores 16-bit numbers, given their low and their high bytes.
inline void store_pairs(uint16_t* to, I8 low, I8 high) {
  for (int i = 0; i < 4 * kLanes; ++i) to[i] = uint8_t(low[i]) | uint8_t(high[i]) << 8;
}

// Each byte of `indices`, which is below 16, picks among the 16 bytes of `table` that it is aligned with.
inline I8 shuffle_bytes(I8 table, I8 indices) {
#ifdef __clang__
  I8 bytes;
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = table[i / 16 * 16 + indices[i]];
  return bytes;
#else
  static_assert(kLanes == 4);
  return __builtin_shuffle(table, indices);
#endif
}

// Lanes 0, 2, 4... or 1, 3, 5... of `a` followed by `b`.
inline U32 even_lanes(U32 a, U32 b) { return U32{a[0], a[2], b[0], b[2]}; }
inline U32 odd_lanes(U32 a, U32 b) { return U32{a[1], a[3], b[1], b[3]}; }

// The signed low byte of each 16-bit half.
inline I16 low_bytes(I8 bytes) { return (I16)((U32)bytes << 8) >> 8; }

// In each lane, the sum of the two products of its halves, added to `sum` if there is one.
inline I32 dot_i16(I16 a, I16 b) {
  const auto low = [](I16 v) { return (I32)((U32)v << 16) >> 16; };
  return low(a) * low(b) + ((I32)a >> 16) * ((I32)b >> 16);
}

inline I32 dot_i16(I32 sum, I16 a, I16 b) { return sum + dot_i16(a, b); }

}  // namespace
}  // namespace stoker
