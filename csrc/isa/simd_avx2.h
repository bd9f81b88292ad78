// AVX2 with FMA and F16C. simd_portable.h says what each primitive means.
#pragma once

#include <immintrin.h>

#include <type_traits>

#define STOKER_LANES 8
#define STOKER_REGISTERS 16
#include "vector.h"

namespace stoker {
namespace {

inline F32x4 sum_each(F32 a, F32 b, F32 c, F32 d) {
  const __m256 ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
  const __m256 cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
  const __m256 all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
  return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}

inline F32 load_f16(const f16* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

inline F32 load_e4m3(const uint8_t* from) {
  const __m128i words = _mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from)));
  return _mm256_cvtph_ps(_mm_slli_epi16(words, 7) & _mm_set1_epi16(~0x4000));
}

inline U32 load_u8(const uint8_t* from) { return (U32)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))); }
inline U32 load_u16(const uint8_t* from) { return (U32)_mm256_cvtepu16_epi32(load<__m128i>(from)); }
inline U32 load_u8_pairs(const uint8_t* from) { return (U32)_mm256_cvtepu8_epi16(load<__m128i>(from)); }

inline F32 load_spread(const float* from, U32 indices) {
  return _mm256_permutevar_ps(_mm256_broadcast_ps((const __m128*)from), (__m256i)indices);
}

// The gather instruction is several times slower than this on Intel cores with the microcode against Downfall.
// One load brings two indices or more, which spares the load ports. A wider one would take more shifts than it saves.
template <int kStride, class Index>
STOKER_INLINE U32 gather(const uint32_t* table, const Index* indices, int offset) {
  using Word = std::conditional_t<kStride * sizeof(Index) == 1, uint16_t, uint32_t>;
  const auto at = [&](int lane) {
    const size_t byte = (lane * kStride + offset) * sizeof(Index), within = byte % sizeof(Word);
    return table[Index(load<Word>((const uint8_t*)indices + byte - within) >> 8 * within)];
  };
  const auto four = [&](int lane) {
    const __m128i two = _mm_insert_epi32(_mm_cvtsi32_si128(at(lane)), at(lane + 1), 1);
    return _mm_insert_epi32(_mm_insert_epi32(two, at(lane + 2), 2), at(lane + 3), 3);
  };
  return (U32)_mm256_set_m128i(four(4), four(0));
}

inline void store_pairs(uint16_t* to, I8 low, I8 high) {
  const __m256i first = _mm256_unpacklo_epi8((__m256i)low, (__m256i)high);
  const __m256i second = _mm256_unpackhi_epi8((__m256i)low, (__m256i)high);
  _mm256_storeu2_m128i((__m128i*)to + 2, (__m128i*)to, first);
  _mm256_storeu2_m128i((__m128i*)to + 3, (__m128i*)to + 1, second);
}

inline I8 shuffle_bytes(I8 table, I8 indices) { return (I8)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices); }

inline I8 load_table(const void* from) { return (I8)_mm256_broadcastsi128_si256(load<__m128i>(from)); }

inline U32 load_repeated(const uint8_t* from) {
  return (U32)shuffle_bytes((I8)_mm256_set1_epi64x(load<int64_t>(from)), (I8)(lane_numbers() * 0x01010101));
}

inline I8 load_bits(const uint8_t* from) {
  const I8 repeated = shuffle_bytes((I8)(U32{} + load<uint32_t>(from)), (I8)(lane_numbers() / 2 * 0x01010101));
  const I8 select = (I8)_mm256_set1_epi64x(0x8040201008040201);
  return (repeated & select) == select;
}

// Adding 127 makes a byte negative if it has a bit set, and never makes it zero.
inline I8 negate_where(I8 values, U32 bits, uint32_t select) {
  return (I8)_mm256_sign_epi8((__m256i)values, (__m256i)((bits & select) + 0x7f7f7f7f));
}

inline U32 even_lanes(U32 a, U32 b) {
  return (U32)_mm256_permute4x64_epi64((__m256i)_mm256_shuffle_ps((F32)a, (F32)b, 0x88), 0xd8);
}

inline U32 odd_lanes(U32 a, U32 b) {
  return (U32)_mm256_permute4x64_epi64((__m256i)_mm256_shuffle_ps((F32)a, (F32)b, 0xdd), 0xd8);
}

inline I16 low_bytes(I8 bytes) { return (I16)_mm256_maddubs_epi16(_mm256_set1_epi16(1), (__m256i)bytes); }

inline F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

inline I32 dot_i16(I16 a, I16 b) { return (I32)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
inline I32 dot_i16(I32 sum, I16 a, I16 b) { return sum + dot_i16(a, b); }

// The portable build lacks the next two primitives, which serve ByteMath.

// Returns the two bits of each byte that start at `bit`.
inline I8 two_bits(I8 bytes, int bit) { return (I8)((U32)bytes >> bit & 0x03030303); }

// Adds to each lane the products of its 16 unsigned weights with 256 * high + low. Here weights must be below 32, so
// that eight products fit in a word.
STOKER_INLINE I32 dot_split(I32 sum, const I8* weights, const I8* high, const I8* low) {
  const auto dot = [&](const I8* inputs) {
    const auto at = [&](int j) { return (I16)_mm256_maddubs_epi16((__m256i)weights[j], (__m256i)inputs[j]); };
    return at(0) + at(1) + at(2) + at(3);
  };
  return dot_i16(dot_i16(sum, dot(high), I16{} + 256), dot(low), I16{} + 1);
}

}  // namespace
}  // namespace stoker
