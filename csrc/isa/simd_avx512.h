// AVX-512 with VNNI, BF16, VBMI and GFNI. simd_portable.h or simd_avx2.h says what each primitive means.
#pragma once

// GCC 12 warns of the undefined operand inside its own intrinsics.
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#define STOKER_LANES 16
#define STOKER_REGISTERS 32
#include "vector.h"

namespace stoker {
namespace {

inline F32x4 sum_each(F32 a, F32 b, F32 c, F32 d) {
  const __m512 ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  const __m512 cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  const __m512 all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
  const __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

inline F32 load_f16(const f16* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }

inline F32 load_e4m3(const uint8_t* from) {
  const __m256i words = _mm256_cvtepi8_epi16(load<__m128i>(from));
  return _mm512_cvtph_ps(_mm256_slli_epi16(words, 7) & _mm256_set1_epi16(~0x4000));
}

inline U32 load_u8(const uint8_t* from) { return (U32)_mm512_cvtepu8_epi32(load<__m128i>(from)); }
inline U32 load_u16(const uint8_t* from) { return (U32)_mm512_cvtepu16_epi32(load<__m256i>(from)); }
inline U32 load_u8_pairs(const uint8_t* from) { return (U32)_mm512_cvtepu8_epi16(load<__m256i>(from)); }

inline F32 load_spread(const float* from, U32 indices) {
  return _mm512_permutexvar_ps((__m512i)indices, _mm512_castps256_ps512(load<__m256>(from)));
}

template <int kStride, class Index>
STOKER_INLINE U32 gather(const uint32_t* table, const Index* indices, int offset) {
  constexpr int kBits = 8 * sizeof(Index), kLaneBytes = kStride * sizeof(Index);
  const uint8_t* from = (const uint8_t*)indices;
  U32 lanes = kLaneBytes == 1 ? load_u8(from) : kLaneBytes == 2 ? load_u16(from) : load<U32>(from);
  if constexpr (kStride == 2) lanes = offset ? lanes >> kBits : lanes & ((1 << kBits) - 1);
  return (U32)_mm512_i32gather_epi32((__m512i)lanes, table, 4);
}

inline void store_pairs(uint16_t* to, I8 low, I8 high) {
  const __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);  // unpacking works within each 128 bits
  const __m512i a = _mm512_permutexvar_epi64(order, (__m512i)low), b = _mm512_permutexvar_epi64(order, (__m512i)high);
  store(to, _mm512_unpacklo_epi8(a, b));
  store(to + 2 * kLanes, _mm512_unpackhi_epi8(a, b));
}

inline I8 shuffle_bytes(I8 table, I8 indices) { return (I8)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices); }

inline I8 load_table(const void* from) { return (I8)_mm512_broadcast_i32x4(load<__m128i>(from)); }

inline U32 load_repeated(const uint8_t* from) {
  return (U32)shuffle_bytes(load_table(from), (I8)(lane_numbers() * 0x01010101));
}

inline I8 load_bits(const uint8_t* from) { return (I8)_mm512_movm_epi8(load<uint64_t>(from)); }

inline I8 negate_where(I8 values, U32 bits, uint32_t select) {
  const __mmask64 negative = _mm512_test_epi8_mask((__m512i)bits, _mm512_set1_epi32(select));
  return (I8)_mm512_mask_sub_epi8((__m512i)values, negative, __m512i{}, (__m512i)values);
}

// Only AVX-512 has the next five primitives.

// The low 5 bits of each 16-bit index pick a 16-bit word of `table`.
inline U32 look_up_words(U32 table, I16 indices) {
  return (U32)_mm512_permutexvar_epi16((__m512i)indices, (__m512i)table);
}

// The low 6 bits of each index pick a byte of `table`.
inline I8 look_up_64(const void* table, I8 indices) {
  return (I8)_mm512_permutexvar_epi8((__m512i)indices, load<__m512i>(table));
}

// Each index picks a byte of `table`. On Intel cores a permutation of two vectors costs more than two masked ones.
STOKER_INLINE I8 look_up_256(const uint8_t* table, I8 indices) {
  const __mmask64 odd = _mm512_movepi8_mask(_mm512_add_epi8((__m512i)indices, (__m512i)indices)),
                  upper = _mm512_movepi8_mask((__m512i)indices);
  const __mmask64 masks[] = {odd, upper, _kand_mask64(odd, upper)};
  __m512i bytes = (__m512i)look_up_64(table, indices);
  STOKER_UNROLL
  for (int i = 1; i < 4; ++i)
    bytes = _mm512_mask_permutexvar_epi8(bytes, masks[i - 1], (__m512i)indices, load<__m512i>(table + 64 * i));
  return (I8)bytes;
}

// `bits` has a bit for each byte, lowest first, which says whether it comes from `clear` or from `set`.
inline I8 select_bytes(const uint8_t* bits, I8 clear, I8 set) {
  return (I8)_mm512_mask_blend_epi8(load<uint64_t>(bits), (__m512i)clear, (__m512i)set);
}

// Each byte takes 8 of the 64 bits that it lies in, from bit `starts` on, and wraps around at their end.
inline I8 bytes_from_bits(U32 bits, I8 starts) {
  return (I8)_mm512_multishift_epi64_epi8((__m512i)starts, (__m512i)bits);
}

inline U32 even_lanes(U32 a, U32 b) {
  return (U32)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(lane_numbers() * 2), (__m512i)b);
}

inline U32 odd_lanes(U32 a, U32 b) {
  return (U32)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(lane_numbers() * 2 + 1), (__m512i)b);
}

inline I16 low_bytes(I8 bytes) { return (I16)_mm512_maddubs_epi16(_mm512_set1_epi16(1), (__m512i)bytes); }

inline F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

inline I32 dot_i16(I16 a, I16 b) { return (I32)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
inline I32 dot_i16(I32 sum, I16 a, I16 b) { return (I32)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b); }

// Byte 7 - i of the matrix picks the bit that becomes bit i.
inline I8 two_bits(I8 bytes, int bit) {
  return (I8)_mm512_gf2p8affine_epi64_epi8((__m512i)bytes, _mm512_set1_epi64(uint64_t{0x0102} << (48 + bit)), 0);
}

STOKER_INLINE I32 dot_split(I32 sum, const I8* weights, const I8* high, const I8* low) {
  const auto dot = [&](I32 total, const I8* inputs) {
    STOKER_UNROLL
    for (int j = 0; j < 4; ++j)
      total = (I32)_mm512_dpbusd_epi32((__m512i)total, (__m512i)weights[j], (__m512i)inputs[j]);
    return total;
  };
  return dot(I32{}, high) * 256 + dot(sum, low);
}

}  // namespace
}  // namespace stoker
