// Reads a matrix's codes with a decoder, a few rows at a time. A step is one vector's worth of columns. A decoder has:
//   Math        how its weights are multiplied by inputs, and kStep, the columns in a step. The weights of kHeldRows
//               rows and kHeldSteps steps fit in registers together
//   kPlaneBits  the bits that 8 columns have in each plane of codes and signs, perhaps followed by zeros
//   decode      a step's weights, from a row's planes and the step's first scale
//   weight      one column of those as a float
//   prepare     MatmulKernels::prepare. An input is a vector that multiplies each lane's sum, and then its steps.
// Those of format_grid.h can also be read in blocks of several steps.
#pragma once

#include "format_scales.h"
#include "integer_math.h"

namespace stoker {
namespace {

template <class Decoder>
constexpr int code_planes() {
  int count = 0;
  for (int bits : Decoder::kPlaneBits) count += bits > 0;
  return count;
}

// Says whether a row's last step may read past the row's end. What it finds there must be in the matrix, and finite.
template <class Decoder>
bool steps_are_safe(const Matrix& matrix) {
  using Math = typename Decoder::Math;
  const int64_t after = matrix.plane_offsets[matrix.format->plane_count] - matrix.plane_offsets[code_planes<Decoder>()];
  return matrix.cols % Math::kStep == 0 || (Math::kAlwaysFinite && after >= Math::kStep);
}

template <class Decoder>
class Reader {
  using Weights = typename Decoder::Math::Weights;
  static constexpr int kPlanes = code_planes<Decoder>(), kStep = Decoder::Math::kStep;
  static constexpr int kListed = sizeof Decoder::kPlaneBits / sizeof(int);

 public:
  STOKER_INLINE Reader(const Matrix& matrix, const Scales& scales)
      : decoder_(*matrix.format),
        cols_(matrix.cols),
        group_shift_(matrix.format->scales.fine.col_shift),
        scale_stride_(scales.stride()),
        slice_bytes_(matrix.slice_bytes),
        slice_scales_(scales.slice_stride()) {}

  // Later calls count rows from this one, and must stay within its aligned group of 16 rows.
  STOKER_INLINE void seek(const Matrix& matrix, const Scales& scales, int slice, int row) {
    STOKER_UNROLL
    for (int p = 0; p < kPlanes; ++p)
      planes_[p] = matrix.data + slice * matrix.slice_bytes + matrix.plane_offsets[p] + row * row_bytes(p);
    scales_ = scales.scales(slice, row);
  }

  STOKER_INLINE void next_slice() {
    STOKER_UNROLL
    for (int p = 0; p < kPlanes; ++p) planes_[p] += slice_bytes_;
    scales_ += slice_scales_;
  }

  STOKER_INLINE Weights read(size_t row, size_t step) const {
    const uint8_t* planes[kListed] = {};
    STOKER_UNROLL
    for (int p = 0; p < kPlanes; ++p) planes[p] = planes_[p] + row * row_bytes(p);
    return decoder_.decode(planes, step, scales_at(row, step));
  }

  // For integer codes, returns the step as bytes, before it is widened and scaled.
  STOKER_INLINE auto unpack(size_t row, size_t step) const {
    const uint8_t* planes[kListed] = {};
    STOKER_UNROLL
    for (int p = 0; p < kPlanes; ++p) planes[p] = planes_[p] + row * row_bytes(p);
    return decoder_.unpack(planes, step);
  }

  // For a decoder of blocks, the next three read a block in stages. Blocks are counted on through any number of
  // rows, which are contiguous in each plane.
  template <class Codes>
  STOKER_INLINE void join_codes(size_t block, Codes& codes) const {
    const uint8_t* planes[kListed] = {};
    find_block(block, planes);
    Decoder::join(planes, codes);
  }

  // Calls body(step, weights) for each of the block's steps.
  template <class Codes, class Body>
  STOKER_INLINE void read_block(size_t block, const Codes& codes, const Body& body) const {
    const uint8_t* planes[kListed] = {};
    find_block(block, planes);
    const float* scales = scales_ + block * (Decoder::kBlockCols / Decoder::kGroup);
    asm("" : "+r"(planes[0]), "+r"(scales));  // otherwise GCC works out each step's addresses anew
    typename Decoder::JoinedSigns signs;
    Decoder::join(planes, signs);
    STOKER_UNROLL
    for (int step = 0; step < Decoder::kBlockSteps; ++step) {
      const Words words = decoder_.template values<Words>(decoder_.find(planes, codes, signs, step));
      body(step, decoder_.with_scales(words, scales + step * kStep / Decoder::kGroup));
    }
  }

  // Does the same in two halves, so that one block's steps are looked up while another's are multiplied. If kReads,
  // `entries` holds `block`, which goes to `body`. If kFinds, each step of `next` then takes its place.
  template <bool kReads, bool kFinds, class Codes, class Entries, class Body>
  STOKER_INLINE void read_ahead(size_t block, size_t next, const Codes& next_codes, Entries* entries,
                                const Body& body) const {
    const uint8_t* planes[kListed] = {};
    find_block(next, planes);
    const float* scales = scales_ + block * (Decoder::kBlockCols / Decoder::kGroup);
    asm("" : "+r"(planes[0]), "+r"(scales));
    typename Decoder::JoinedSigns signs;
    if constexpr (kFinds) Decoder::join(planes, signs);
    STOKER_UNROLL
    for (int step = 0; step < Decoder::kBlockSteps; ++step) {
      if constexpr (kReads) {
        const Words words = decoder_.template values<Words>(entries[step]);
        body(step, decoder_.with_scales(words, scales + step * kStep / Decoder::kGroup));
      }
      if constexpr (kFinds) entries[step] = decoder_.find(planes, next_codes, signs, step);
    }
  }

  // Reads a row's last, partial step through a copy that is padded with zeros.
  __attribute__((noinline)) Weights read_tail(size_t row, size_t step) const {
    uint8_t copies[kListed][2 * sizeof(F32)] = {};
    const uint8_t* planes[kListed] = {};
    for (int p = 0; p < kPlanes; ++p) {
      const size_t done = step * step_bits(p) / 8;
      planes[p] = (const uint8_t*)std::memcpy(copies[p], planes_[p] + row * row_bytes(p) + done, row_bytes(p) - done);
    }
    return decoder_.decode(planes, 0, scales_at(row, step));
  }

  // Prefetches the share that kSteps steps have of kRows rows, which are contiguous in each plane.
  template <int kRows, int kSteps = 1>
  STOKER_INLINE void prefetch_rows(size_t first, size_t step) const {
    STOKER_UNROLL
    for (int p = 0; p < kPlanes; ++p) {
      const size_t share = kRows * step_bits(p) / 8;
      STOKER_UNROLL
      for (size_t at = 0; at < kSteps * share; at += kLineBytes)
        prefetch(planes_[p] + first * row_bytes(p) + step * share + at);
    }
  }

  template <int kBlocks>
  STOKER_INLINE void prefetch_blocks(size_t first) const {
    const uint8_t* planes[kListed] = {};
    find_block(first, planes);
    STOKER_UNROLL
    for (int p = 0; p < kPlanes; ++p) {
      const size_t bytes = kBlocks * Decoder::kBlockSteps * step_bits(p) / 8;
      STOKER_UNROLL
      for (size_t at = 0; at < bytes; at += kLineBytes) prefetch(planes[p] + at);
    }
  }

 private:
  static constexpr size_t step_bits(int plane) { return kStep * Decoder::kPlaneBits[plane] / 8; }

  STOKER_INLINE size_t row_bytes(int plane) const { return cols_ * Decoder::kPlaneBits[plane] / 64; }

  STOKER_INLINE void find_block(size_t block, const uint8_t** planes) const {
    STOKER_UNROLL
    for (int p = 0; p < kPlanes; ++p) planes[p] = planes_[p] + block * (Decoder::kBlockSteps * step_bits(p) / 8);
  }

  STOKER_INLINE const float* scales_at(size_t row, size_t step) const {
    return scales_ + row * scale_stride_ + (step * kStep >> group_shift_);
  }

  const Decoder decoder_;
  const size_t cols_, group_shift_, scale_stride_, slice_bytes_, slice_scales_;
  const uint8_t* planes_[kPlanes];
  const float* scales_;
};

}  // namespace
}  // namespace stoker
