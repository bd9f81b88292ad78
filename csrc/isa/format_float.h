// Codes that are floats of a byte or more. They are widened, and multiplied in float32.
#pragma once

#include "planes.h"

namespace stoker {
namespace {

struct FloatMath {
  using Weights = F32;
  using Input = F32;
  static constexpr int kStep = kLanes;
  static constexpr int kTileTokens = kManyRegisters ? 6 : 3;
  static constexpr int kHeldRows = 4, kHeldSteps = kManyRegisters ? 4 : 2;
  static constexpr bool kTallTiles = false, kAlwaysFinite = false, kMayHaveOffsets = false;

  STOKER_INLINE static F32 add(F32 sum, Weights weights, Input input) { return multiply_add(weights, input, sum); }
};

template <int kBits>
struct FloatCodes {
  using Math = FloatMath;
  static constexpr int kPlaneBits[] = {8 * kBits};

  explicit FloatCodes(const FlatFormat&) {}

  static float weight(F32 weights, int col) { return weights[col]; }

  static void prepare(const Matrix& matrix, const bf16* x, uint8_t* input) {
    F32* to = (F32*)input;
    *to++ = splat(matrix.format->unit);
    for_steps<kLanes>(matrix, x, [&](const bf16* from) { *to++ = (F32)(load_u16((const uint8_t*)from) << 16); });
  }
};

struct Bf16Codes : FloatCodes<16> {
  using FloatCodes::FloatCodes;
  STOKER_INLINE F32 decode(const uint8_t* const* planes, size_t step, const float*) const {
    return (F32)(load_part<16>(planes[0], step) << 16);
  }
};

struct F16Codes : FloatCodes<16> {
  using FloatCodes::FloatCodes;
  STOKER_INLINE F32 decode(const uint8_t* const* planes, size_t step, const float*) const {
    return load_f16((const f16*)planes[0] + step * kLanes);
  }
};

struct F32Codes : FloatCodes<32> {
  using FloatCodes::FloatCodes;
  STOKER_INLINE F32 decode(const uint8_t* const* planes, size_t step, const float*) const {
    return load<F32>(planes[0] + step * sizeof(F32));
  }
};

// A step is a vector of bytes. Vectors 0 and 1 have the even and odd columns of its first half, 2 and 3 of its second.
struct ByteFloatMath {
  struct Weights {
    F32 values[4];
  };
  using Input = Weights;
  static constexpr int kStep = 4 * kLanes;
  static constexpr int kTileTokens = kManyRegisters ? 5 : 2;
  static constexpr int kHeldRows = kManyRegisters ? 4 : 2, kHeldSteps = 1;
  static constexpr bool kTallTiles = false, kAlwaysFinite = true, kMayHaveOffsets = false;

  STOKER_INLINE static F32 add(F32 sum, const Weights& weights, const Input& input) {
    STOKER_UNROLL
    for (int j = 0; j < 4; ++j) sum = multiply_add(weights.values[j], input.values[j], sum);
    return sum;
  }
};

// Decodes FP8 through FP16, in which the same bits stand for 1/256 of the value.
template <bool kScaled>
struct E4m3Codes {
  using Math = ByteFloatMath;
  static constexpr int kPlaneBits[] = {64};

  explicit E4m3Codes(const FlatFormat&) {}

  STOKER_INLINE Math::Weights decode(const uint8_t* const* planes, size_t step, const float* scale) const {
    const U16 bytes = load<U16>(planes[0] + step * sizeof(U16));
    U16 halves[2] = {(U16)((I16)(bytes << 8) >> 1) & 0xbf80, (U16)((I16)bytes >> 1) & 0xbf80};
    asm("" : "+m"(halves));  // loading a part is cheaper than extracting it
    const auto vector = [&](int j) {
      const F32 values = load_f16((const f16*)&halves[j % 2] + j / 2 * kLanes);
      return kScaled ? values * *scale : values;
    };
    return {{vector(0), vector(1), vector(2), vector(3)}};
  }

  static float weight(const Math::Weights& weights, int col) {
    return weights.values[col / (2 * kLanes) * 2 + col % 2][col / 2 % kLanes];
  }

  static void prepare(const Matrix& matrix, const bf16* x, uint8_t* input) {
    F32* to = (F32*)input;
    *to++ = splat(matrix.format->unit);
    const auto add_step = [&](const bf16* from) {
      for (int half = 0; half < 2; ++half) {
        const U32 pairs = load<U32>(from + half * 2 * kLanes);
        *to++ = (F32)(pairs << 16);
        *to++ = (F32)(pairs & 0xffff0000u);
      }
    };
    for_steps<Math::kStep>(matrix, x, add_step);
  }
};

}  // namespace
}  // namespace stoker
