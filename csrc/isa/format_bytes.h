// The decoders for ByteMath. In each of their formats a byte of codes stands for four adjacent columns.
#pragma once

#include "byte_math.h"
#include "format_grid.h"

namespace stoker {
namespace {

struct Int2Bytes : ByteCodes {
  static constexpr int kPlaneBits[] = {16};

  using ByteCodes::ByteCodes;

  // A group must be at least two lanes for load_spread. Rows of half a step would waste more than this decoder saves.
  static bool suits(const Matrix& matrix) {
    const FlatFormat& format = *matrix.format;
    return format.codes == Codes::kInt2 && !format.offsets.fine.bits && format.scales.fine.col_shift >= 5 &&
           matrix.cols > Math::kStep / 2;
  }

  STOKER_INLINE Math::Weights decode(const uint8_t* const* planes, size_t step, const float* scales) const {
    const I8 codes = load_once<I8>(planes[0] + step * sizeof(I8));
    return {{two_bits(codes, 0), two_bits(codes, 2), two_bits(codes, 4), two_bits(codes, 6)},
            load_spread(scales, groups)};
  }
};

#if STOKER_LANES == 16
// Reads the IQ3 types from FlatFormat::pair_grid, with permutations in place of gathers. A step is a block of Grid.
template <int kBits, int kSignBits>
struct Iq3Bytes : ByteCodes {
  using Block = Grid<kBits, 4, kSignBits, 32>;
  static constexpr auto& kPlaneBits = Block::kPlaneBits;

  explicit Iq3Bytes(const FlatFormat& format) : ByteCodes(format), format(format) {}

  STOKER_INLINE Math::Weights decode(const uint8_t* const* planes, size_t step, const float* scales) const {
    const I8 codes = load_once<I8>(planes[0] + step * sizeof(I8));
    const U32 signs = load_signs(planes + Block::kCodePlanes, step);
    Math::Weights weights;
    STOKER_UNROLL
    for (int pair = 0; pair < 2; ++pair) {
      I8 sizes = look_up_256(format.pair_grid[pair], codes);
      if constexpr (kBits == 9)
        sizes = select_bytes(planes[1] + step * 8, sizes, look_up_256(format.pair_grid[pair] + 256, codes));
      // A word's two codes have their signs from its bits 0 and 4 on. The pair's two move to bits 3 and 4 of a byte.
      const I8 starts = (I8)(lane_numbers() % 2 * 0x20202020 + 0x14100400) + int8_t(2 * pair - 3);
      const U32 both = (U32)sizes | ((U32)bytes_from_bits(signs, starts) & 0x18181818);
      weights.values[2 * pair] = look_up_64(format.pair_levels[0], (I8)both);
      weights.values[2 * pair + 1] = look_up_64(format.pair_levels[1], (I8)(both >> 2));
    }
    weights.scales = load_spread(scales, groups);
    return weights;
  }

  // Returns the signs of each 8 columns in the low byte of a word.
  STOKER_INLINE static U32 load_signs(const uint8_t* const* planes, size_t step) {
    if constexpr (kSignBits == 8) return load_u8_pairs(planes[0] + step * 2 * kLanes);
    const uint8_t* const block[] = {planes[0] + step * 16, planes[1] + step * 8, planes[2] + step * 4};
    const I8 signs = load_seven_signs(block, 0);
    return (U32)look_up_64(&signs, (I8)(lane_numbers() % 8 * 0x80008 + lane_numbers() / 8 * 0x10001 + 0x40000));
  }

  const FlatFormat& format;
};
#endif

}  // namespace
}  // namespace stoker
