// Scalar helpers. They are static so that each instruction set's build keeps its own copy.
#pragma once

#include <cstdint>
#include <cstring>

namespace stoker {

using bf16 = uint16_t;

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

static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
static constexpr int lesser(int a, int b) { return a < b ? a : b; }

}  // namespace stoker
