// Decodes rows of weights into BF16 tiles.
#pragma once

#include <type_traits>

#include "../decoders.h"
#include "../reader.h"
#include "tiles.h"

namespace stoker {
namespace {

constexpr int kSpanTiles = 4;
constexpr int kSpanCols = kSpanTiles * kTileCols;  // a cache line of nibbles

STOKER_INLINE I16 word_numbers() { return (I16)(lane_numbers() * 0x20002 + 0x10000); }

// The order in which Fp4Rows leaves a tile's columns.
STOKER_INLINE I16 fp4_columns() { return word_numbers() % 8 * 4 + word_numbers() / 8; }

class Rows {
 public:
  // Works as Reader::seek does.
  virtual void seek(int slice, int row) = 0;
  // Fills rows [begin, end) of the first `count` tiles of a span, and prefetches as many bytes of the 16 rows from
  // `ahead` on.
  virtual void decode(size_t begin, size_t end, size_t span, size_t ahead, Tile* tiles, int count) const = 0;
};

// Decodes NVFP4 and MXFP4 exactly: a scale picks a table, and one permutation looks up 32 weights in it.
template <int kGroupCols>
class Fp4Rows final : public Rows {
 public:
  explicit Fp4Rows(const Matrix& matrix) : matrix_(matrix), cols_(matrix.cols), format_(*matrix.format) {}

  STOKER_INLINE void seek(int slice, int row) override {
    const uint8_t* data = matrix_.data + slice * matrix_.slice_bytes;
    codes_ = data + row * (cols_ / 2);
    scales_ = data + matrix_.plane_offsets[1] + row * (cols_ / kGroupCols);
  }

  STOKER_INLINE void decode(size_t begin, size_t end, size_t span, size_t ahead, Tile* tiles,
                            int count) const override {
    for (size_t row = begin; row < end; ++row) {
      const uint8_t* codes = codes_ + row * (cols_ / 2) + span * (kSpanCols / 2);
      const uint8_t* scales = scales_ + row * (cols_ / kGroupCols) + span * (kSpanCols / kGroupCols);
      prefetch(codes_ + ahead * (cols_ / 2) + (span * kTileSide + row) * kLineBytes);
      STOKER_UNROLL
      for (int i = 0; i < count; ++i)
        tiles[i].rows[row] = look_up(codes + i * (kTileCols / 2), scales + i * (kTileCols / kGroupCols));
    }
  }

 private:
  STOKER_INLINE U32 look_up(const uint8_t* codes, const uint8_t* scales) const {
    const auto levels = [&](int group) { return load<__m256i>(format_.scaled_levels[scales[group]]); };
    const __m512i repeated = _mm512_broadcast_i32x4(load<__m128i>(codes));
    const U32 nibbles = (U32)_mm512_srlv_epi16(repeated, (__m512i)(word_numbers() / 8 * 4));
    if constexpr (kGroupCols == kTileCols)  // with the table in both halves, a fifth bit does no harm
      return look_up_words((U32)_mm512_broadcast_i64x4(levels(0)), (I16)nibbles);
    const __m512i both = _mm512_inserti64x4(_mm512_castsi256_si512(levels(0)), levels(1), 1);
    return look_up_words((U32)both, (I16)((nibbles & 0x000f000f) | (U32)(fp4_columns() & 16)));
  }

  const Matrix& matrix_;
  const size_t cols_;
  const FlatFormat& format_;
  const uint8_t *codes_, *scales_;
};

// Decodes any format through its decoder. Each weight is rounded to BF16, as on a GPU.
template <class Decoder>
class DecodedRows final : public Rows {
  static constexpr int kSpanSteps = kSpanCols / Decoder::Math::kStep;

 public:
  DecodedRows(const Matrix& matrix, const Scales& scales) : matrix_(matrix), scales_(scales), reader_(matrix, scales) {}

  void seek(int slice, int row) override {
    reader_.seek(matrix_, scales_, slice, row);
    slice_ = slice, first_ = row;
  }

  void decode(size_t begin, size_t end, size_t span, size_t ahead, Tile* tiles, int count) const override {
    const Reader<Decoder> reader = reader_;  // a copy, which the stores cannot alias
    const float unit = matrix_.format->unit;
    for (size_t row = begin; row < end; ++row) {
      reader.template prefetch_rows<kSpanSteps>(ahead, span * kTileSide + row);
      if constexpr (std::is_same_v<Decoder, Bf16Codes>) {
        const uint8_t* from = matrix_.data + slice_ * matrix_.slice_bytes + (first_ + row) * matrix_.cols * 2;
        for (int i = 0; i < count; ++i) tiles[i].rows[row] = load<U32>(from + (span * kSpanTiles + i) * sizeof(U32));
      } else if constexpr (std::is_same_v<typename Decoder::Math, ByteFloatMath>) {
        for (int i = 0; i < count; i += 2) {
          const auto weights = reader.read(row, span * kSpanSteps + i / 2);
          STOKER_UNROLL
          for (int half = 0; half < 2; ++half) {
            const U32 even_then_odd = narrow(weights.values[2 * half] * unit, weights.values[2 * half + 1] * unit);
            tiles[i + half].rows[row] = look_up_words(even_then_odd, word_numbers() / 2 + word_numbers() % 2 * kLanes);
          }
        }
      } else if constexpr (kSpanSteps > 1) {
        const auto floats = [&](int step) { return reader.read(row, span * kSpanSteps + step) * unit; };
        for (int i = 0; i < count; ++i) tiles[i].rows[row] = narrow(floats(2 * i), floats(2 * i + 1));
      } else {
        scale(reader.unpack(row, span), row, span, tiles);
      }
    }
  }

 private:
  STOKER_INLINE static U32 narrow(F32 first, F32 second) { return (U32)_mm512_cvtne2ps_pbh(second, first); }

  STOKER_INLINE void scale(const Bytes& bytes, size_t row, size_t span, Tile* tiles) const {
    constexpr bool kAlternate = Decoder::kOrder == Order::kAlternate;
    const __m512i first = (__m512i)bytes.first, second = (__m512i)bytes.second;
    alignas(64) __m128i codes[2][kSpanTiles];  // by half of a tile, in the order of the columns
    store(codes[0], kAlternate ? _mm512_unpacklo_epi8(first, second) : _mm512_unpacklo_epi32(first, second));
    store(codes[1], kAlternate ? _mm512_unpackhi_epi8(first, second) : _mm512_unpackhi_epi32(first, second));
    const FlatFormat& format = *matrix_.format;
    const int shift = format.scales.fine.col_shift;
    const size_t at = row * scales_.stride() + (span * kSpanCols >> shift);
    const U32 groups = lane_numbers() % 8 * kLanes >> shift;
    alignas(64) float scales[kLanes], offsets[kLanes];  // for each 16 columns
    store(scales, load_spread(scales_.scales(slice_, first_) + at, groups) * format.unit);
    store(offsets, format.offsets.fine.bits ? load_spread(scales_.offsets(slice_, first_) + at, groups) : F32{});
    asm("" : "+m"(codes), "+m"(scales), "+m"(offsets));  // loading a part is cheaper than extracting it
    const auto floats = [&](int i) {
      return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(codes[i % 2][i / 2])) * scales[i] - offsets[i];
    };
    STOKER_UNROLL
    for (int i = 0; i < kSpanTiles; ++i) tiles[i].rows[row] = narrow(floats(2 * i), floats(2 * i + 1));
  }

  const Matrix& matrix_;
  const Scales& scales_;
  Reader<Decoder> reader_;
  size_t slice_ = 0, first_ = 0;
};

}  // namespace
}  // namespace stoker
