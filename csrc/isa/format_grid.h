// The unpackers of GGUF's IQ1, IQ2 and IQ3 types, whose codes pick rows of a codebook.
//
// Their rows are whole blocks of 256 columns. Codes and signs that lie in several planes are joined for a block at a
// time, since a step has too few of them to fill a vector of bytes.
#pragma once

#include <type_traits>

#include "format_integer.h"
#include "format_scales.h"

namespace stoker {
namespace {

// Loads vector number `index` of a plane of kBits each, with an entry in each byte, and maps it through `table`. An
// entry of 2 bits comes to the table as itself or times 4. For one bit, table[0] must be zero.
template <int kBits>
STOKER_INLINE I8 map_entries(const uint8_t* plane, size_t index, const uint8_t (&table)[16]) {
  const uint8_t* from = plane + index * (kByteLanes * kBits / 8);
  if constexpr (kBits == 1) return load_bits(from) & int8_t(table[1]);
  if constexpr (kBits == 4) {
    const U32 pairs = load_u8_pairs(from);
    return shuffle_bytes(load_table(table), (I8)((pairs | pairs << 4) & 0x0f0f0f0f));
  }
  const U32 spread = load_repeated(from) & 0xc0300c03;
  return shuffle_bytes(load_table(table), (I8)((spread | spread >> 4) & 0x0f0f0f0f));
}

// Joins 7 sign bits, and adds the eighth, which makes the parity even. Each table has its part's parity in bit 7.
STOKER_INLINE I8 load_seven_signs(const uint8_t* const* planes, size_t index) {
  static constexpr uint8_t kFour[16] = {0, 0x81, 0x82, 3, 0x84, 5, 6, 0x87, 0x88, 9, 10, 0x8b, 12, 0x8d, 0x8e, 15};
  static constexpr uint8_t kTwo[16] = {0, 0x90, 0xa0, 0x30, 0x90, 0, 0, 0, 0xa0, 0, 0, 0, 0x30}, kOne[16] = {0, 0xc0};
  return map_entries<4>(planes[0], index, kFour) ^ map_entries<2>(planes[1], index, kTwo) ^
         map_entries<1>(planes[2], index, kOne);
}

// Joins the kBits that codes have above their low byte.
template <int kBits>
STOKER_INLINE I8 load_high_bits(const uint8_t* const* planes, size_t index) {
  static constexpr uint8_t kLow[16] = {0, 1, 2, 3, 1, 0, 0, 0, 2, 0, 0, 0, 3}, kThird[16] = {0, 4};
  if constexpr (kBits == 4) return (I8)load_small_entries<4>(planes, index * kByteLanes);
  if constexpr (kBits == 3) return map_entries<2>(planes[0], index, kLow) | map_entries<1>(planes[1], index, kThird);
  return map_entries<kBits == 1 ? 1 : 2>(planes[0], index, kLow);
}

// A code of kBits picks kCols values, and kGroupCols columns share a scale. Each 8 columns have kSignBits of signs.
template <int kBits, int kCols, int kSignBits, int kGroupCols>
struct Grid : Nibbles {
  static constexpr int kBlockCols = 256, kBlockSteps = kBlockCols / IntegerMath::kStep, kGroup = kGroupCols;
  static constexpr int kCodes = 8 / kCols;  // in a lane
  static constexpr int kCodePlanes = __builtin_popcount(kBits), kMostPlanes = 5;

  // Returns the bits that 8 columns have in a plane, or 0 beyond the last plane.
  static constexpr int plane_bits(int plane) {
    for (int part = 8; part; part /= 2)
      if (kBits & part && plane-- == 0) return part * kCodes;
    for (int part = 8; part; part /= 2)
      if (kSignBits & part && plane-- == 0) return part;
    return 0;
  }

  static constexpr int kPlaneBits[] = {plane_bits(0), plane_bits(1), plane_bits(2), plane_bits(3), plane_bits(4)};
  static constexpr Order kOrder = Order::kHalves;

  // A block's joined codes and signs. Those of 8 bits are read where they are instead.
  struct JoinedCodes {
    alignas(I8) uint16_t codes[round_up(kBlockCols / kCols, kByteLanes)];
  };
  struct JoinedSigns {
    alignas(I8) uint8_t signs[round_up(kBlockCols / 8, kByteLanes)];
  };

  explicit Grid(const FlatFormat& format) : Nibbles(format), grid(format.grid) {}

  // `planes` point at the block. With AVX-512 these read up to a block too far, which is safe as scales follow.
  STOKER_INLINE static void join(const uint8_t* const* planes, JoinedCodes& to) {
    if constexpr (kBits > 8) {
      STOKER_UNROLL
      for (size_t i = 0; i < sizeof to.codes / 2 / kByteLanes; ++i)
        store_pairs(to.codes + i * kByteLanes, load<I8>(planes[0] + i * kByteLanes),
                    load_high_bits<kBits - 8>(planes + 1, i));
      asm("" : "+m"(to));  // loading a part is cheaper than extracting it
    }
  }

  STOKER_INLINE static void join(const uint8_t* const* planes, JoinedSigns& to) {
    if constexpr (kSignBits == 7) {
      STOKER_UNROLL
      for (size_t i = 0; i < sizeof to.signs / kByteLanes; ++i)
        store(to.signs + i * kByteLanes, load_seven_signs(planes + kCodePlanes, i));
      asm("" : "+m"(to));
    }
  }

  // Returns a step of a block that has been joined, as Bytes or as Words.
  template <class Result>
  STOKER_INLINE Result unpack(const uint8_t* const* planes, const JoinedCodes& codes, const JoinedSigns& joined,
                              size_t step) const {
    const auto entries = [&](int code) {
      if constexpr (kBits == 8) return gather<kCodes>(grid, planes[0] + step * kLanes * kCodes, code);
      return gather<kCodes>(grid, codes.codes + step * kLanes * kCodes, code);
    };
    U32 signs = {};
    if constexpr (kSignBits > 0)
      signs = load_repeated((kSignBits == 8 ? planes[kCodePlanes] : joined.signs) + step * kLanes);
    if constexpr (kCodes == 1) {
      const U32 nibbles = entries(0) ^ (signs & 0x88442211);  // FlatFormat::grid says why this negates them
      if constexpr (std::is_same_v<Result, Words>)
        return look_up(nibbles);
      else
        return look_up_nibbles(levels, nibbles);
    } else {
      const Bytes bytes = {negate_where((I8)entries(0), signs, 0x08040201),
                           negate_where((I8)entries(1), signs, 0x80402010)};
      if constexpr (std::is_same_v<Result, Words>)
        return widen(bytes);
      else
        return bytes;
    }
  }

  // Joins a whole block for one of its steps. That is for the loops over many tokens, where it hardly counts.
  template <class Result = Bytes>
  STOKER_INLINE Result unpack(const uint8_t* const* planes, size_t step) const {
    const uint8_t* block[kMostPlanes];
    STOKER_UNROLL
    for (int p = 0; p < kMostPlanes; ++p) block[p] = planes[p] + step / kBlockSteps * (kBlockCols / 64 * kPlaneBits[p]);
    JoinedCodes codes;
    JoinedSigns signs;
    join(block, codes);
    join(block, signs);
    return unpack<Result>(block, codes, signs, step % kBlockSteps);
  }

  const uint32_t* const grid;
};

template <int... kShape>
STOKER_INLINE Words unpack_words(const Grid<kShape...>& grid, const uint8_t* const* planes, size_t step) {
  return grid.template unpack<Words>(planes, step);
}

template <class Decoder, class = void>
constexpr bool kHasBlocks = false;

template <class Decoder>
constexpr bool kHasBlocks<Decoder, decltype(void(Decoder::kBlockCols))> = true;

}  // namespace
}  // namespace stoker
