// Dot products of small integer codes with 16-bit inputs.
//
// In a step each lane has 8 adjacent columns, and so one scale of the weights. A lane's inputs share one scale
// along the whole row, which is therefore applied once, at the end. An input is off by at most 2^-16 of the largest
// in its lane; BF16 rounded it by up to 2^-9 of itself before it got here.
#pragma once

#include "planes.h"

namespace stoker {
namespace {

// Which of a lane's columns its four bytes hold in each of two vectors. Inputs are put in the order that the codes
// unpack to.
enum class Order {
  kAlternate,  // 0 2 4 6 and 1 3 5 7
  kHalves,     // 0 1 2 3 and 4 5 6 7
};

struct Bytes {
  I8 first, second;
};

struct Words {
  I16 values[4];
};

struct IntegerMath {
  // Vector j has, in a lane's half h, byte j % 2 + 2h of Bytes' vector j / 2.
  struct Input {
    I16 values[4];
  };
  struct Weights {
    I16 values[4];
    F32 scales;
  };
  static constexpr int kStep = 8 * kLanes;
  static constexpr int kTileTokens = kManyRegisters ? 3 : 2;
  static constexpr int kHeldRows = kManyRegisters ? 4 : 2, kHeldSteps = 1;
  // With 16 registers, two tokens' inputs would be reloaded for every row. One token's inputs stay in registers, and a
  // panel's weights are then memory operands, which cost no instruction.
  static constexpr bool kTallTiles = !kManyRegisters;
  static constexpr bool kAlwaysFinite = true, kMayHaveOffsets = true;

  static constexpr int column(Order order, int vector, int half) {
    const int byte = vector % 2 + 2 * half;
    return order == Order::kAlternate ? 2 * byte + vector / 2 : byte + vector / 2 * 4;
  }

  STOKER_INLINE static F32 add(F32 sum, const Weights& weights, const Input& input) {
    I32 dot = dot_i16(weights.values[0], input.values[0]);
    STOKER_UNROLL
    for (int j = 1; j < 4; ++j) dot = dot_i16(dot, weights.values[j], input.values[j]);
    return multiply_add(__builtin_convertvector(dot, F32), weights.scales, sum);
  }
};

// Stores a step of BF16 so that vector j has each lane's columns 2j and 2j + 1. Returns the maximum of `peak` and their
// magnitudes.
STOKER_INLINE I16 transpose_step(const bf16* x, IntegerMath::Input& to, I16 peak) {
  const U32 a = load<U32>(x), b = load<U32>(x + 2 * kLanes), c = load<U32>(x + 4 * kLanes),
            d = load<U32>(x + 6 * kLanes);
  const U32 even[2] = {even_lanes(a, b), even_lanes(c, d)}, odd[2] = {odd_lanes(a, b), odd_lanes(c, d)};
  const U32 pairs[4] = {even_lanes(even[0], even[1]), even_lanes(odd[0], odd[1]), odd_lanes(even[0], even[1]),
                        odd_lanes(odd[0], odd[1])};
  STOKER_UNROLL
  for (int j = 0; j < 4; ++j) {
    const I16 size = (I16)pairs[j] & 0x7fff;
    to.values[j] = (I16)pairs[j];
    peak = size > peak ? size : peak;
  }
  return peak;
}

// Peaks start from this, which keeps their inverses finite and the products normal.
STOKER_INLINE I16 least_peaks() { return I16{} + int16_t(to_bf16(1e-20f)); }

// Returns the larger of each lane's two BF16 magnitudes.
STOKER_INLINE F32 lane_peaks(I16 peaks) {
  const U32 low = (U32)peaks << 16, high = (U32)peaks & 0xffff0000u;
  return (F32)(low > high ? low : high);
}

// Scales one of a pair of BF16. Adding the constant rounds, and leaves the result in the low bits.
STOKER_INLINE U32 quantise_column(U32 pair, bool second, F32 inverse) {
  return (U32)((F32)(second ? pair & 0xffff0000u : pair << 16) * inverse + 0x1.8p23f);
}

template <Order kOrder>
STOKER_INLINE void quantise_step(IntegerMath::Input& step, F32 inverse) {
  U32 columns[8];
  STOKER_UNROLL
  for (int col = 0; col < 8; ++col) columns[col] = quantise_column((U32)step.values[col / 2], col % 2, inverse);
  STOKER_UNROLL
  for (int j = 0; j < 4; ++j)
    step.values[j] =
        (I16)((columns[IntegerMath::column(kOrder, j, 0)] & 0xffff) | columns[IntegerMath::column(kOrder, j, 1)] << 16);
}

// Returns where the group sums start in a prepared input. They are floats, negated, and multiply the matrix's offsets.
inline size_t group_sums_offset(const Matrix& matrix) {
  return sizeof(F32) + matrix.slices * ceil_div(matrix.cols, IntegerMath::kStep) * sizeof(IntegerMath::Input);
}

// The sums are of the rounded inputs, so that rounding cancels where codes and offsets do.
inline void sum_groups(const Matrix& matrix, const IntegerMath::Input* step, F32 scales, F32* to) {
  const int shift = matrix.format->offsets.fine.col_shift - 3, steps = ceil_div(matrix.cols, IntegerMath::kStep);
  for (int slice = 0; slice < matrix.slices; ++slice) {
    // A vector of groups is 2^shift steps. Adding neighbours merges two vectors into one, as in a binary counter.
    F32 pending[32];
    for (int i = 0; i < round_up(steps, 1 << shift); ++i) {
      I32 total = {};
      if (i < steps)
        for (const I16& values : step++->values) total = dot_i16(total, values, I16{} + 1);
      F32 sums = __builtin_convertvector(total, F32) * -scales;
      int level = 0;
      for (; level < shift && i >> level & 1; ++level)
        sums = (F32)even_lanes((U32)pending[level], (U32)sums) + (F32)odd_lanes((U32)pending[level], (U32)sums);
      (level == shift ? *to++ : pending[level]) = sums;
    }
  }
}

template <Order kOrder>
void prepare_integers(const Matrix& matrix, const bf16* x, uint8_t* input) {
  auto *const begin = (IntegerMath::Input*)(input + sizeof(F32)), *end = begin;
  I16 peaks = least_peaks();
  for_steps<IntegerMath::kStep>(matrix, x, [&](const bf16* from) { peaks = transpose_step(from, *end++, peaks); });
  const F32 peak = lane_peaks(peaks), inverse = 32767.f / peak, scales = peak * (1.f / 32767);
  for (auto* step = begin; step < end; ++step) quantise_step<kOrder>(*step, inverse);
  store(input, scales * matrix.format->unit);
  if (matrix.format->offsets.fine.bits) sum_groups(matrix, begin, scales, (F32*)end);
}

// Widens bytes to words, in the order of IntegerMath::Input.
STOKER_INLINE Words widen(const Bytes& bytes) {
  return {{low_bytes(bytes.first), (I16)bytes.first >> 8, low_bytes(bytes.second), (I16)bytes.second >> 8}};
}

// An unpacker may overload this with a faster way to the same words.
template <class Unpacker>
STOKER_INLINE Words unpack_words(const Unpacker& unpacker, const uint8_t* const* planes, size_t step) {
  return widen(unpacker.unpack(planes, step));
}

// Makes a decoder from an unpacker, which converts a step to signed bytes.
template <class Unpacker>
struct IntegerCodes : Unpacker {
  using Math = IntegerMath;
  static constexpr auto prepare = prepare_integers<Unpacker::kOrder>;

  explicit IntegerCodes(const FlatFormat& format)
      : Unpacker(format), groups(lane_numbers() * 8 >> format.scales.fine.col_shift) {}

  STOKER_INLINE Math::Weights decode(const uint8_t* const* planes, size_t step, const float* scales) const {
    return with_scales(unpack_words(static_cast<const Unpacker&>(*this), planes, step), scales);
  }

  STOKER_INLINE Math::Weights with_scales(const Words& words, const float* scales) const {
    return {{words.values[0], words.values[1], words.values[2], words.values[3]}, load_spread(scales, groups)};
  }

  static float weight(const Math::Weights& weights, int col) {
    const bool alternate = Unpacker::kOrder == Order::kAlternate;
    const int lane = col / 8, byte = alternate ? col % 8 / 2 : col % 4, second = alternate ? col % 2 : col % 8 / 4;
    return weights.values[2 * second + byte % 2][2 * lane + byte / 2] * weights.scales[lane];
  }

  const U32 groups;  // which of a step's scales each lane takes
};

}  // namespace
}  // namespace stoker
