// AVX2 with FMA and F16C. simd_portable.h says what each primitive means.
#pragma once

#include <immintrin.h>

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

inline I32 dot_i16(I32 sum, I32 a, I32 b) { return sum + (I32)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

inline void look_up_nibbles(I32 codes, const int8_t (&table)[16], I32 (&out)[4]) {
  const __m256i bytes = _mm256_broadcastsi128_si256(load<__m128i>(table));
  const __m256i low = _mm256_shuffle_epi8(bytes, (__m256i)(codes & 0x0f0f0f0f));
  const __m256i high = _mm256_shuffle_epi8(bytes, (__m256i)(codes >> 4 & 0x0f0f0f0f));
  const __m256i upper_byte = _mm256_set1_epi16(-256);
  out[0] = (I32)_mm256_slli_epi16(low, 8);
  out[1] = (I32)_mm256_slli_epi16(high, 8);
  out[2] = (I32)(low & upper_byte);
  out[3] = (I32)(high & upper_byte);
}

inline F32 load_e4m3_twice(const uint8_t* bytes) {
  const __m128i twice = _mm_setr_epi16(0, 0, 0x101, 0x101, 0x202, 0x202, 0x303, 0x303);
  const __m128i words = _mm_shuffle_epi8(_mm_cvtsi32_si128(load<int32_t>(bytes)), twice);
  return _mm256_cvtph_ps(_mm_slli_epi16(words, 7) & _mm_set1_epi16(0x3f80));
}

}  // namespace
}  // namespace stoker
