// Scalar helpers. They are static so that each instruction set's build keeps its own copy.
#pragma once

#include <cstdint>
#include <cstring>

namespace stoker {

using bf16 = uint16_t;
enum class f16 : uint16_t {};

template <class To, class From>
static inline To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

static inline float to_float(bf16 value) { return bit_cast<float>(uint32_t{value} << 16); }

// Rounds to nearest, ties to even.
static inline bf16 to_bf16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// An FP16 subnormal has the mantissa of the same number plus 2^-14. Infinities are never stored.
static inline float to_float(f16 value) {
  const uint32_t bits = uint32_t(value), magnitude = (bits & 0x7fff) << 13;
  const float size =
      bits & 0x7c00 ? bit_cast<float>(magnitude + (112 << 23)) : bit_cast<float>(magnitude + (113 << 23)) - 0x1p-14f;
  return bits & 0x8000 ? -size : size;
}

// Rounds to nearest, ties to even, and saturates. Adding 0.5 leaves a subnormal's bits at the bottom of the mantissa.
static inline f16 to_f16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value), largest = bit_cast<uint32_t>(65504.f);
  const uint32_t size = (bits & 0x7fffffff) < largest ? bits & 0x7fffffff : largest;
  const uint32_t normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) & 0x7ff;
  return f16((size < (113 << 23) ? subnormal : normal) | (bits >> 16 & 0x8000));
}

// Converts to FP8 E4M3, rounding and saturating as to_f16 does.
static inline uint8_t to_e4m3(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value), largest = bit_cast<uint32_t>(448.f);
  const uint32_t size = (bits & 0x7fffffff) < largest ? bits & 0x7fffffff : largest;
  const uint32_t normal = (size - (120 << 23) + 0x7ffff + (size >> 20 & 1)) >> 20;
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0x1p14f) & 0xf;
  return (size < (121 << 23) ? subnormal : normal) | (bits >> 24 & 0x80);
}

static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
static constexpr int lesser(int a, int b) { return a < b ? a : b; }

}  // namespace stoker
