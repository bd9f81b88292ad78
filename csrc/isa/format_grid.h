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

// Loads four steps of a plane that has kBits for each lane. Byte s of a lane has its entry of step s in the low bits,
// and anything above them. With AVX-512, where a block has two steps, only those are right.
template <int kBits>
STOKER_INLINE U32 load_steps(const uint8_t* from) {
  constexpr int kStepBits = kLanes * kBits;
  const U32 bits = lane_numbers() * kBits;
  if constexpr (kStepBits == 4) {  // only the portable build has steps of less than a byte
    const auto step = [&](int s) { return load_part<kBits>(from, s) << 8 * s; };
    return step(0) | step(1) | step(2) | step(3);
  }
  if constexpr (kStepBits == 8) return (U32{} + load<uint32_t>(from)) >> bits;
  const U32 bytes = (bits / 8 * 0x01010101 + kStepBits / 8 * 0x03020100) & 0x0f0f0f0f;
  return (U32)shuffle_bytes(load_table(from), (I8)bytes) >> bits % 8;
}

// Joins four steps of 7 sign bits, and adds the eighth, which makes the parity even.
STOKER_INLINE I8 load_seven_signs(const uint8_t* const* planes, size_t index) {
  // Each table moves its part's bits to their place, and has their parity in bit 7.
  static constexpr uint8_t kFour[16] = {0, 0x81, 0x82, 3, 0x84, 5, 6, 0x87, 0x88, 9, 10, 0x8b, 12, 0x8d, 0x8e, 15};
  static constexpr uint8_t kThree[16] = {0, 0x90, 0xa0, 0x30, 0xc0, 0x50, 0x60, 0xf0};
  const U32 four = load_steps<4>(planes[0] + index * 2 * kLanes) & 0x0f0f0f0f;
  const U32 two = load_steps<2>(planes[1] + index * kLanes) & 0x03030303;
  const U32 one = load_steps<1>(planes[2] + index * kLanes / 2) & 0x01010101;
  return shuffle_bytes(load_table(kFour), (I8)four) ^ shuffle_bytes(load_table(kThree), (I8)(two | one << 2));
}

// Joins the kBits that codes have above their low byte, for vector number `index` of those bytes.
template <int kBits>
STOKER_INLINE I8 load_high_bits(const uint8_t* const* planes, size_t index) {
  if constexpr (kBits == 4) return (I8)load_small_entries<4>(planes, index * kByteLanes);
  if constexpr (kBits == 1) return load_bits(planes[0] + index * (kByteLanes / 8)) & 1;
  static constexpr uint8_t kPairs[16] = {0, 1, 2, 3, 1, 0, 0, 0, 2, 0, 0, 0, 3};  // two bits at bit 0, or at bit 2
  const U32 spread = load_repeated(planes[0] + index * kLanes) & 0xc0300c03;
  const I8 pairs = shuffle_bytes(load_table(kPairs), (I8)((spread | spread >> 4) & 0x0f0f0f0f));
  return kBits == 2 ? pairs : pairs | (load_bits(planes[1] + index * (kByteLanes / 8)) & 4);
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
    I8 steps[ceil_div(kBlockSteps, 4)];  // as load_steps leaves them
  };

  // A step's rows of the codebook, with their signs applied: nibbles if a code has 8 columns, and otherwise values.
  using Entries = std::conditional_t<kCodes == 1, U32, Bytes>;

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
      for (int i = 0; 4 * i < kBlockSteps; ++i) to.steps[i] = load_seven_signs(planes + kCodePlanes, i);
    }
  }

  // Looks up a step of a block that has been joined.
  STOKER_INLINE Entries find(const uint8_t* const* planes, const JoinedCodes& codes, const JoinedSigns& joined,
                             size_t step) const {
    const auto entries = [&](int code) {
      if constexpr (kBits == 8) return gather<kCodes>(grid, planes[0] + step * kLanes * kCodes, code);
      return gather<kCodes>(grid, codes.codes + step * kLanes * kCodes, code);
    };
    U32 signs = {};
    if constexpr (kSignBits == 8) signs = load_repeated(planes[kCodePlanes] + step * kLanes);
    if constexpr (kSignBits == 7)
      signs =
          (U32)shuffle_bytes(joined.steps[step / 4], (I8)((lane_numbers() % 4 * 4 + uint32_t(step % 4)) * 0x01010101));
    if constexpr (kCodes == 1)
      return entries(0) ^ (signs & 0x88442211);  // FlatFormat::grid says why this negates them
    else
      return {negate_where((I8)entries(0), signs, 0x08040201), negate_where((I8)entries(1), signs, 0x80402010)};
  }

  // Returns the values of entries, as Bytes or as Words.
  template <class Result>
  STOKER_INLINE Result values(const Entries& entries) const {
    constexpr bool kWords = std::is_same_v<Result, Words>;
    if constexpr (kCodes == 1 && kWords) return look_up(entries);
    if constexpr (kCodes == 1 && !kWords) return look_up_nibbles(levels, entries);
    if constexpr (kCodes == 2 && kWords) return widen(entries);
    if constexpr (kCodes == 2 && !kWords) return entries;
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
    return values<Result>(find(block, codes, signs, step % kBlockSteps));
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
