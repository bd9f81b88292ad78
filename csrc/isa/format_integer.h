// The unpackers, each of which converts a step of integer codes to signed bytes.
#pragma once

#include "integer_math.h"

namespace stoker {
namespace {

STOKER_INLINE Bytes split_nibbles(U32 codes) { return {(I8)(codes & 0x0f0f0f0f), (I8)(codes >> 4 & 0x0f0f0f0f)}; }

STOKER_INLINE Bytes look_up_nibbles(I8 levels, U32 codes) {
  const Bytes nibbles = split_nibbles(codes);
  return {shuffle_bytes(levels, nibbles.first), shuffle_bytes(levels, nibbles.second)};
}

#if STOKER_LANES == 16
// Turns a table for shuffle_bytes into one for look_up_words.
STOKER_INLINE U32 widen_table(I8 table) { return (U32)_mm512_cvtepi8_epi16(_mm512_castsi512_si256((__m512i)table)); }
#endif

// Four bits that pick one of 16 levels: E2M1, IQ4 and every 4-bit integer.
struct Nibbles {
  static constexpr int kPlaneBits[] = {32};
  static constexpr Order kOrder = Order::kAlternate;

  explicit Nibbles(const FlatFormat& format) : levels(load_table(format.levels)) {}

  STOKER_INLINE Bytes unpack(const uint8_t* const* planes, size_t step) const {
    return look_up_nibbles(levels, load<U32>(planes[0] + step * sizeof(U32)));
  }

#if STOKER_LANES == 16
  // The levels are in the table twice, so the bit above a nibble does no harm.
  STOKER_INLINE Words look_up(U32 codes) const {
    const auto at = [&](int bit) { return (I16)look_up_words(wide_levels, (I16)(codes >> bit)); };
    return {{at(0), at(8), at(4), at(12)}};
  }
#else
  STOKER_INLINE Words look_up(U32 codes) const { return widen(look_up_nibbles(levels, codes)); }
#endif

  const I8 levels;
#if STOKER_LANES == 16
  const U32 wide_levels = widen_table(levels);
#endif
};

STOKER_INLINE Words unpack_words(const Nibbles& nibbles, const uint8_t* const* planes, size_t step) {
  return nibbles.look_up(load<U32>(planes[0] + step * sizeof(U32)));
}

// Integers whose bits lie in a plane of kLow each, and perhaps one of kHigh each.
template <int kLow, int kHigh>
struct Integers {
  static constexpr int kPlaneBits[] = {8 * kLow, 8 * kHigh};
  static constexpr Order kOrder = Order::kAlternate;

  explicit Integers(const FlatFormat& format)
      : zero(I8{} + format.zero), pairs{pair_values(0) - zero, pair_values(2) - zero} {}

  // Returns a table from a nibble of two 2-bit entries to the value of the entry at `bit`.
  static I8 pair_values(int bit) {
    const U32 nibbles = lane_numbers() % 4 * 0x04040404 + 0x03020100;
    return (I8)((nibbles >> bit & 0x03030303) << (kHigh == 2 ? kLow : 0));
  }

  // A 2-bit part is looked up in a table, which subtracts the zero point at no cost.
  template <int kBits>
  STOKER_INLINE Bytes part(const uint8_t* plane, size_t step) const {
    if constexpr (kBits == 4) return split_nibbles(load<U32>(plane + step * sizeof(U32)));
    if constexpr (kBits == 2) {
      const U32 fours = load_u8_pairs(plane + step * 2 * kLanes);
      const I8 twos = (I8)((fours | fours << 4) & 0x0f0f0f0f);
      return {shuffle_bytes(pairs.first, twos), shuffle_bytes(pairs.second, twos)};
    }
    if constexpr (kBits == 1) {
      const I8 repeated = (I8)load_repeated(plane + step * kLanes), bit = (I8)(U32{} + (0x01010101 << kLow));
      const I8 even = (I8)(U32{} + 0x40100401u), odd = (I8)(U32{} + 0x80200802u);
      return {((repeated & even) == even) & bit, ((repeated & odd) == odd) & bit};
    }
    return {I8{}, I8{}};
  }

  STOKER_INLINE Bytes unpack(const uint8_t* const* planes, size_t step) const {
    const Bytes low = part<kLow>(planes[0], step), high = part<kHigh>(planes[1], step);
    const I8 rest = kLow == 2 || kHigh == 2 ? I8{} : zero;
    return {low.first + high.first - rest, low.second + high.second - rest};
  }

  const I8 zero;
  const Bytes pairs;
};

#if STOKER_LANES == 16
// A word has a byte of four codes, and each nibble of it is looked up twice.
STOKER_INLINE Words unpack_words(const Integers<2, 0>& integers, const uint8_t* const* planes, size_t step) {
  const U32 codes = load_u8_pairs(planes[0] + step * 2 * kLanes);
  const auto at = [&](I8 table, int bit) { return (I16)look_up_words(widen_table(table), (I16)(codes >> bit)); };
  const Bytes& pairs = integers.pairs;
  return {{at(pairs.first, 0), at(pairs.first, 4), at(pairs.second, 0), at(pairs.second, 4)}};
}
#endif

// Four bits that are used as an unsigned integer with no look-up, as in formats that have offsets.
struct PlainNibbles {
  static constexpr int kPlaneBits[] = {32};
  static constexpr Order kOrder = Order::kAlternate;

  explicit PlainNibbles(const FlatFormat&) {}

  STOKER_INLINE Bytes unpack(const uint8_t* const* planes, size_t step) const {
    return split_nibbles(load<U32>(planes[0] + step * sizeof(U32)));
  }
};

STOKER_INLINE Words unpack_words(const PlainNibbles&, const uint8_t* const* planes, size_t step) {
  const U16 codes = load<U16>(planes[0] + step * sizeof(U32));
  return {{(I16)(codes & 15), (I16)(codes >> 8 & 15), (I16)(codes >> 4 & 15), (I16)(codes >> 12)}};
}

// Bytes whose zero point is 128.
struct CentredBytes {
  static constexpr int kPlaneBits[] = {64};
  static constexpr Order kOrder = Order::kHalves;

  explicit CentredBytes(const FlatFormat&) {}

  STOKER_INLINE Bytes unpack(const uint8_t* const* planes, size_t step) const {
    const U32 a = load<U32>(planes[0] + 2 * step * sizeof(U32)),
              b = load<U32>(planes[0] + (2 * step + 1) * sizeof(U32));
    return {(I8)(even_lanes(a, b) ^ 0x80808080u), (I8)(odd_lanes(a, b) ^ 0x80808080u)};
  }
};

}  // namespace
}  // namespace stoker
