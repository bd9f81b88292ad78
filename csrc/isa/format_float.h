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
  static constexpr bool kAlwaysFinite = false;

  STOKER_INLINE static F32 add(F32 sum, Weights weights, Input input) { return sum + weights * input; }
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
    for (int slice = 0, cols = matrix.cols; slice < matrix.slices; ++slice, x += cols) {
      for (int i = 0; i < cols / kLanes; ++i) *to++ = (F32)(load_part<16>((const uint8_t*)x, i) << 16);
      if (cols % kLanes == 0) continue;
      bf16 tail[kLanes] = {};
      std::memcpy(tail, x + cols / kLanes * kLanes, cols % kLanes * sizeof(bf16));
      *to++ = (F32)(load_u16((const uint8_t*)tail) << 16);
    }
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

template <bool kScaled>
struct E4m3Codes : FloatCodes<8> {
  using FloatCodes::FloatCodes;
  STOKER_INLINE F32 decode(const uint8_t* const* planes, size_t step, const float* scale) const {
    const F32 values = load_e4m3(planes[0] + step * kLanes);
    return kScaled ? values * *scale : values;
  }
};

}  // namespace
}  // namespace stoker
