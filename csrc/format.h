// A weight format as the kernels read it. It is plain data, so code that is built per instruction set may use it.
#pragma once

#include "scalars.h"

namespace stoker {

constexpr int kMaxPlanes = 12;
constexpr int kAllShift = 30;  // log2 of ALL in stoker/formats/field.py

// Kind in stoker/formats/field.py.
enum class Kind { kInt, kTable, kSigns, kE2m1, kE4m3, kE8m0, kBf16, kF16, kF32 };

// How a format's codes and signs unpack. Nothing else about a format is known at compile time.
enum class Codes {
  kBf16,
  kF16,
  kF32,
  kE4m3,
  kScaledE4m3,
  kNibbles,
  kPlainNibbles,
  kInt2,
  kInt3,
  kInt5,
  kInt6,
  kInt8,
  kIq3S,
  kIq3Xxs,
  kIq2S,
  kIq2Xs,
  kIq2Xxs,
  kIq1S,
  kIq1M,
};

// An entry of `bits` bits covers 2^row_shift by 2^col_shift weights.
struct Plane {
  int bits, row_shift, col_shift;
};

// A scale or an offset. Its `bits` is 0 if the format has no such field.
struct FlatField : Plane {
  Kind kind;
  float zero, step;
  int plane;  // the index of the field's first plane
};

// A scale or offset for each group of weights (`fine`), optionally times one that several groups share (`coarse`).
struct Factor {
  FlatField fine, coarse;
};

struct FlatFormat {
  Codes codes;
  float unit;         // the value of an unpacked code of 1
  int8_t zero;        // the zero point of integer codes, or of pair_levels
  int8_t levels[16];  // the values of nibbles
  // The codebook. An entry of 4 columns holds their values. An entry of 8 holds nibbles that index `levels`: byte i has
  // column i in its low nibble, and column i + 4 in its high one. If the format has signs, flipping bit i of either
  // nibble of byte i negates its level. That is where a byte of signs has the two columns' bits, so none has to move.
  uint32_t grid[4096];
  // A codebook of 4 columns again, as a byte for each pair of columns. Bits 0 to 2 and 5 to 7 number the pair's two
  // sizes, which leaves bits 3 and 4 for their signs. The low 6 bits of such a byte then pick the first column's value
  // from pair_levels[0], and the high 6 bits pick the second's from pair_levels[1].
  alignas(64) uint8_t pair_grid[2][512], pair_levels[2][64];
  // In FP4, a scale is one byte and a level times a scale is exact in BF16. These are the products, by scale and
  // nibble.
  bool has_scaled_levels;
  alignas(32) bf16 scaled_levels[256][16];
  Factor scales, offsets;
  FlatField row_scale;  // float32
  bool zero_point, ordered;
  int plane_count;
  Plane planes[kMaxPlanes];
};

// A packed matrix whose columns lie in `slices` pieces of [rows, cols] each.
struct Matrix {
  const FlatFormat* format;
  const uint8_t* data;
  int64_t slice_bytes;
  int slices, rows, cols;
  int64_t plane_offsets[kMaxPlanes + 1];  // within one slice; the last offset is the slice's end
};

static constexpr int64_t ceil_shift(int64_t value, int shift) { return (value + (int64_t{1} << shift) - 1) >> shift; }

static constexpr int64_t row_bytes(const Plane& plane, int cols) {
  return ceil_shift(ceil_shift(cols, plane.col_shift) * plane.bits, 3);
}

// Format.plane_offsets in stoker/formats/base.py.
static inline Matrix matrix_of(const FlatFormat& format, const uint8_t* data, int rows, int cols) {
  Matrix matrix{&format, data, 0, 1, rows, cols, {}};
  for (int i = 0; i < format.plane_count; ++i) {
    const Plane& plane = format.planes[i];
    const int64_t bytes = ceil_shift(rows, plane.row_shift) * row_bytes(plane, cols);
    matrix.plane_offsets[i + 1] = matrix.plane_offsets[i] + round_up(bytes, 64);
  }
  return matrix;
}

constexpr int kLineBytes = 64;

// Prefetches into L2. Without always_inline, GCC may drop a call that does nothing else.
static inline __attribute__((always_inline)) void prefetch(const uint8_t* address) {
  __builtin_prefetch(address, 0, 2);
}

// Prefetches rows [first, end) of the planes from `first_plane` on, except the plane of the column order.
static inline __attribute__((always_inline)) void prefetch_planes(const Matrix& matrix, int first_plane, int first,
                                                                  int end) {
  for (int p = first_plane; p < matrix.format->plane_count - matrix.format->ordered; ++p) {
    const Plane& plane = matrix.format->planes[p];
    const int64_t bytes = row_bytes(plane, matrix.cols);
    const int64_t from = matrix.plane_offsets[p] + (first >> plane.row_shift) * bytes / kLineBytes * kLineBytes;
    const int64_t to = matrix.plane_offsets[p] + ceil_shift(end, plane.row_shift) * bytes;
    for (int slice = 0; slice < matrix.slices; ++slice)
      for (int64_t at = from; at < to; at += kLineBytes) prefetch(matrix.data + slice * matrix.slice_bytes + at);
  }
}

// Returns, for an act-order format, the input column that each stored column belongs to.
static inline const uint16_t* column_order(const Matrix& matrix) {
  return (const uint16_t*)(matrix.data + matrix.plane_offsets[matrix.format->plane_count - 1]);
}

}  // namespace stoker
