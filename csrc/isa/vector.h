// Vector types and the operations on them that the compiler can express for every instruction set.
//
// Everything under isa/ has internal linkage and uses no standard container. Otherwise the linker could keep the
// AVX-512 copy of a shared inline function, and an AVX2 processor would run it.
#pragma once

#include "../isa.h"

#define STOKER_UNROLL _Pragma("GCC unroll 8")
// A vector that crosses a call goes through memory.
#define STOKER_INLINE inline __attribute__((always_inline))

namespace stoker {
namespace {

constexpr int kLanes = STOKER_LANES;
constexpr bool kManyRegisters = STOKER_REGISTERS >= 32;

typedef float F32 __attribute__((vector_size(4 * kLanes)));
typedef int32_t I32 __attribute__((vector_size(4 * kLanes)));
typedef uint32_t U32 __attribute__((vector_size(4 * kLanes)));
typedef int16_t I16 __attribute__((vector_size(4 * kLanes)));
typedef uint16_t U16 __attribute__((vector_size(4 * kLanes)));
typedef int8_t I8 __attribute__((vector_size(4 * kLanes)));
typedef float F32x4 __attribute__((vector_size(16)));

template <int N>
struct Count {
  static constexpr int kValue = N;
};

// Calls body(Count<N>, first) for pieces of at most kMost that cover [first, end).
template <int kMost, class Body>
STOKER_INLINE void for_pieces(int first, int end, const Body& body) {
  for (; end - first >= kMost; first += kMost) body(Count<kMost>{}, first);
  if constexpr (kMost > 1) for_pieces<kMost / 2>(first, end, body);
}

template <class T>
inline T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Loads vectors into registers. Otherwise GCC may load one again for each instruction that reads it.
template <class T>
STOKER_INLINE T load_once(const void* from) {
  T value;
  STOKER_UNROLL
  for (size_t at = 0; at < sizeof value; at += sizeof(F32)) {
    F32 vector = load<F32>((const char*)from + at);
#ifdef __x86_64__
    asm("" : "+v"(vector));
#endif
    std::memcpy((char*)&value + at, &vector, sizeof vector);
  }
  return value;
}

template <class T>
inline void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

inline U32 lane_numbers() {
  constexpr uint32_t kNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<U32>(kNumbers);
}

inline F32 splat(float value) { return value - F32{}; }
inline F32 maximum(F32 a, F32 b) { return a > b ? a : b; }

inline float sum_lanes(F32 v) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += v[lane];
  return sum;
}

inline float max_lanes(F32 v) {
  float most = v[0];
  for (int lane = 1; lane < kLanes; ++lane) most = v[lane] > most ? v[lane] : most;
  return most;
}

// Accurate to about 3e-7 for arguments within ±80. Beyond that it saturates, which keeps subnormals out of later
// sums.
inline F32 exp(F32 x) {
  x = x < -80.f ? splat(-80.f) : x > 80.f ? splat(80.f) : x;
  const F32 shifted = x * 1.44269504f + 0x1.8p23f;  // the low mantissa bits now hold round(x / ln 2)
  const F32 whole = shifted - 0x1.8p23f;
  const F32 r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  const F32 series =
      1.f + r * (1.f + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  return series * (F32)(((U32)shifted + 127) << 23);
}

}  // namespace
}  // namespace stoker
