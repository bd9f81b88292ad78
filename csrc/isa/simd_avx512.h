// AVX-512 with VNNI and BF16. simd_portable.h says what each primitive means.
#pragma once

// GCC 12 warns of the undefined operand inside its own intrinsics.
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#define STOKER_LANES 16
#define STOKER_REGISTERS 32
#define STOKER_BF16_DOT
#include "vector.h"

namespace stoker {
namespace {

inline F32 dot_bf16(F32 sum, I32 a, I32 b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

inline F32x4 sum_each(F32 a, F32 b, F32 c, F32 d) {
  const __m512 ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  const __m512 cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  const __m512 all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
  const __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

inline F32 load_f16(const f16* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }

inline I32 dot_i16(I32 sum, I32 a, I32 b) { return (I32)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b); }

inline void look_up_nibbles(I32 codes, const int8_t (&table)[16], I32 (&out)[4]) {
  // The permute reads five index bits, so a table held twice saves masking the fifth.
  const __m256i bytes = _mm256_broadcastsi128_si256(load<__m128i>(table));
  const __m512i words = _mm512_slli_epi16(_mm512_cvtepi8_epi16(bytes), 8);
  out[0] = (I32)_mm512_permutexvar_epi16((__m512i)codes, words);
  out[1] = (I32)_mm512_permutexvar_epi16(_mm512_srli_epi16((__m512i)codes, 4), words);
  out[2] = (I32)_mm512_permutexvar_epi16(_mm512_srli_epi16((__m512i)codes, 8), words);
  out[3] = (I32)_mm512_permutexvar_epi16(_mm512_srli_epi16((__m512i)codes, 12), words);
}

inline F32 load_e4m3_twice(const uint8_t* bytes) {
  const __m256i twice = _mm256_setr_epi16(0, 0, 0x101, 0x101, 0x202, 0x202, 0x303, 0x303, 0x404, 0x404, 0x505, 0x505,
                                          0x606, 0x606, 0x707, 0x707);
  const __m256i words = _mm256_shuffle_epi8(_mm256_set1_epi64x(load<int64_t>(bytes)), twice);
  return _mm512_cvtph_ps(_mm256_slli_epi16(words, 7) & _mm256_set1_epi16(0x3f80));
}

}  // namespace
}  // namespace stoker
