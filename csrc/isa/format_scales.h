// Decodes scales and offsets to floats. Their planes are contiguous from row to row, so a run of rows decodes in whole
// vectors however short the rows are, and the loops over codes need not know a scale's encoding.
#pragma once

#include "planes.h"

namespace stoker {
namespace {

constexpr int kByteLanes = 4 * kLanes;

// Loads entries of 4 or 6 bits as a vector of bytes. It may read on into the coarse factor, which always follows.
template <int kBits>
STOKER_INLINE U32 load_small_entries(const uint8_t* const* planes, size_t first) {
  const U32 pairs = load_u8_pairs(planes[0] + first / 2), low = (pairs | pairs << 4) & 0x0f0f0f0f;
  if constexpr (kBits == 4) return low;
  const U32 fours = load_u8(planes[1] + first / 4), twice = fours << 4 | fours << 10;
  return low | ((twice | twice << 12) & 0x30303030);
}

// Loads entries of one bit. They may be a matrix's last plane, so this reads no byte that it does not need.
STOKER_INLINE U32 load_last_bits(const uint8_t* plane, size_t first) {
  const uint32_t bits = kLanes > 8 ? load<uint16_t>(plane + first / 8) : plane[first / 8] >> first % 8;
  return (U32{} + bits) >> lane_numbers() & 1;
}

// Decodes entries [begin, end) of a field, multiplying each vector by factor(its first entry). `begin` is a multiple of
// kLanes, so the last vector ends in the plane's padding. Up to kByteLanes extra numbers are written.
template <class Factor>
__attribute__((noinline, flatten)) void decode_field(const FlatField& field, const uint8_t* const* planes, size_t begin,
                                                     size_t end, const Factor factor, float* out) {
  const uint8_t* const from[2] = {planes[0], planes[1]};
  const auto fill = [&](auto decode) {
#pragma GCC unroll 2
    for (size_t i = begin; i < end; i += kLanes, out += kLanes) store(out, decode(i) * factor(i));
  };
  const auto integers = [step = field.step, bias = -field.zero * field.step](U32 entries) {
    return __builtin_convertvector((I32)entries, F32) * step + bias;
  };
  const auto fill_small = [&](auto bits) {
    for (size_t i = begin; i < end; i += kByteLanes, out += kByteLanes) {
      U32 bytes = load_small_entries<bits.kValue>(from, i);
      asm("" : "+m"(bytes));  // loading a part is cheaper than extracting it
      STOKER_UNROLL
      for (int at = 0; at < kByteLanes; at += kLanes)
        store(out + at, integers(load_u8((uint8_t*)&bytes + at)) * factor(i + at));
    }
  };
  switch (field.kind) {
    case Kind::kE4m3:
      return fill([&](size_t i) { return load_e4m3(from[0] + i) * 256; });
    case Kind::kE8m0:
      return fill([&](size_t i) { return (F32)(load_u8(from[0] + i) << 23); });
    case Kind::kBf16:
      return fill([&](size_t i) { return (F32)(load_u16(from[0] + i * sizeof(bf16)) << 16); });
    case Kind::kF16:
      return fill([&](size_t i) { return load_f16((const f16*)from[0] + i); });
    case Kind::kF32:
      return fill([&](size_t i) { return load<F32>(from[0] + i * sizeof(float)); });
    default:
      if (field.bits == 1) return fill([&](size_t i) { return integers(load_last_bits(from[0], i)); });
      if (field.bits == 3) return fill([&](size_t i) { return integers(load_entries<3>(from, i / kLanes)); });
      if (field.bits == 4) return fill_small(Count<4>{});
      if (field.bits == 6) return fill_small(Count<6>{});
      return fill([&](size_t i) { return integers(load_u8(from[0] + i)); });
  }
}

// The scales and offsets of rows [first, first + count), in every slice. Zeros follow the last row's, so that a
// step may run past any row's end and still meet only finite numbers.
class Scales {
 public:
  Scales(const Matrix& matrix, int first, int count, float* work)
      : matrix_(matrix), group_(matrix.format->scales.fine), per_row_(matrix.cols >> group_.col_shift), work_(work) {
    if (!group_.bits) return;
    const size_t start = entry(first);
    begin_ = start / kLanes * kLanes;
    end_ = entry(first + count - 1) + per_row_;
    slice_floats_ = round_up(end_ - begin_, kLanes) + kByteLanes;
    const FlatFormat& format = *matrix.format;
    for (int slice = 0; slice < matrix.slices; ++slice) {
      float *scales = work + slice * slice_floats_, *offsets = scales + matrix.slices * slice_floats_;
      decode(format.scales, slice, scales);
      if (!format.offsets.fine.bits) continue;
      decode(format.offsets, slice, offsets);
      if (format.zero_point)
        for (size_t i = 0; i < end_ - begin_; i += kLanes)
          store(offsets + i, load<F32>(offsets + i) * load<F32>(scales + i));
    }
  }

  const float* scales(int slice, int row) const { return work_ + slice * slice_floats_ + (entry(row) - begin_); }
  const float* offsets(int slice, int row) const { return scales(matrix_.slices + slice, row); }
  // The distance from one row's scales to the next row's, within an aligned group of 16 rows.
  size_t stride() const { return group_.row_shift ? 0 : per_row_; }
  size_t slice_stride() const { return slice_floats_; }

 private:
  size_t entry(int row) const { return group_.bits ? (row >> group_.row_shift) * per_row_ : 0; }

  template <class Times>
  void decode(const FlatField& field, int slice, size_t begin, size_t end, const Times& times, float* out) const {
    const uint8_t* data = matrix_.data + slice * matrix_.slice_bytes;
    const int64_t* offsets = matrix_.plane_offsets + field.plane;
    const uint8_t* const planes[2] = {data + offsets[0], data + offsets[1]};
    decode_field(field, planes, begin, end, times, out);
  }

  void decode(const Factor& factor, int slice, float* out) const {
    const auto one = [](size_t) { return 1.f; };
    if (factor.coarse.bits) {
      const int shift = factor.coarse.col_shift - factor.fine.col_shift;
      const size_t first = (begin_ >> shift) / kLanes * kLanes;
      float* const coarse = work_ + 2 * matrix_.slices * slice_floats_;
      decode(factor.coarse, slice, first, end_ >> shift, one, coarse);
      const auto spread = [from = coarse - first, shift, lanes = lane_numbers() >> shift](size_t i) {
        return load_spread(from + (i >> shift), lanes);
      };
      decode(factor.fine, slice, begin_, end_, spread, out);
    } else {
      decode(factor.fine, slice, begin_, end_, one, out);
    }
    store(out + (end_ - begin_), F32{});
  }

  const Matrix& matrix_;
  const FlatField& group_;
  const size_t per_row_;
  float* const work_;
  size_t begin_ = 0, end_ = 0, slice_floats_ = 0;
};

// Returns the scale of a whole row, or 1 if the format has none.
inline float row_scale(const Matrix& matrix, int row) {
  const FlatField& field = matrix.format->row_scale;
  return field.bits ? load<float>(matrix.data + matrix.plane_offsets[field.plane] + 4 * (row >> field.row_shift)) : 1;
}

}  // namespace
}  // namespace stoker
