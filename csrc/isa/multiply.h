// The matrix loops. A few tokens meet each step of weights in registers, as it is decoded. More tokens share a panel
// of weights that is decoded into L1 once, so that their loop is the same for every format of one kind of arithmetic.
#pragma once

#include "format_float.h"
#include "integer_math.h"
#include "reader.h"

namespace stoker {
namespace {

constexpr int kTileRows = 4;
constexpr int kPanelRows = 2 * kTileRows;
constexpr int kPanelBytes = 20 * 1024;  // with a tile's inputs, it fits in L1
constexpr int kRunWeights = 32 * 1024;  // their scales are decoded together, and stay in L1
// Slices are too short for the hardware prefetcher to get going, so the loop asks this far ahead itself.
// On 14 Sapphire Rapids cores that takes NVFP4 from 63 to 96 GB/s; twice as far is slower.
constexpr int kPrefetchBytes = 4096;

// Prepared tokens, and where their products with a run of rows are added.
struct Tokens {
  Tokens from(int token) const { return {inputs + token * stride, stride, count - token, out + token * kBlockRows}; }

  const uint8_t* inputs;
  size_t stride;
  int count;
  float* out;
};

// The sums of kTileRows rows with T tokens.
template <class Math, int T>
struct Tile {
  template <class Rows>
  STOKER_INLINE void add(const Tokens& tokens, size_t step, const Rows& weights_of) {
    const uint8_t* input = tokens.inputs + sizeof(F32) + step * sizeof(typename Math::Input);
    STOKER_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      auto&& weights = weights_of(r);  // GCC would copy a const value through the stack
      STOKER_UNROLL
      for (int t = 0; t < T; ++t)
        sums[r][t] = Math::add(sums[r][t], weights, *(const typename Math::Input*)(input + t * tokens.stride));
    }
  }

  STOKER_INLINE void finish(const Tokens& tokens, int row) const {
    STOKER_UNROLL
    for (int t = 0; t < T; ++t) {
      const F32 scale = load<F32>(tokens.inputs + t * tokens.stride);
      float* out = tokens.out + t * kBlockRows + row;
      store(out, load<F32x4>(out) +
                     sum_each(sums[0][t] * scale, sums[1][t] * scale, sums[2][t] * scale, sums[3][t] * scale));
    }
  }

  F32 sums[kTileRows][T] = {};
};

// Rows [first, first + count), whose scales are decoded.
struct Run {
  const Matrix& matrix;
  const Scales& scales;
  int first, count;
};

template <class Decoder, int T>
__attribute__((noinline, flatten)) void multiply_in_registers(const Run& run, const Tokens tokens, size_t rows_ahead) {
  using Math = typename Decoder::Math;
  const size_t steps = ceil_div(run.matrix.cols, Math::kStep), all_steps = steps * run.matrix.slices;
  Reader<Decoder> reader(run.matrix, run.scales);
  for (int row = 0; row < run.count; row += kTileRows) {
    Tile<Math, T> tile;
    reader.seek(run.matrix, run.scales, 0, run.first + row);
    for (size_t done = 0; done < all_steps; done += steps, reader.next_slice()) {
      size_t step = 0;
      do {
        reader.template prefetch_rows<kTileRows>(rows_ahead, step);
        tile.add(tokens, done + step, [&](int r) { return reader.read(r, step); });
      } while (++step < steps);
    }
    tile.finish(tokens, row);
  }
}

// Decodes steps [begin, end), counted through the slices, of a few rows: panel[step - begin][row].
template <class Decoder>
__attribute__((noinline)) void decode_panel(const Run& run, int row, int rows, int begin, int end,
                                            typename Decoder::Math::Weights (*panel)[kPanelRows]) {
  constexpr int kStep = Decoder::Math::kStep;
  const int steps = ceil_div(run.matrix.cols, kStep);
  const int safe_steps = steps_are_safe<Decoder>(run.matrix) ? steps : steps - 1;
  Reader<Decoder> reader(run.matrix, run.scales);
  for (int slice = begin / steps, step = begin % steps; slice * steps < end; ++slice, step = 0) {
    reader.seek(run.matrix, run.scales, slice, run.first + row);
    const int last = lesser(steps, end - slice * steps);
    for (; step < lesser(last, safe_steps); ++step, ++panel) {
      reader.template prefetch_rows<kPanelRows>(kPanelRows, step);
      for (int r = 0; r < rows; ++r) (*panel)[r] = reader.read(r, step);
    }
    if (step == last) continue;
    for (int r = 0; r < rows; ++r) (*panel)[r] = Reader<Decoder>(reader).read_tail(r, step);
    ++panel;
  }
}

// Calls body(Count<T>, tokens) for tiles of at most kMost tokens that cover `tokens`.
template <int kMost, class Body>
STOKER_INLINE void for_tiles(Tokens tokens, const Body& body) {
  for (; tokens.count >= kMost; tokens = tokens.from(kMost)) body(Count<kMost>{}, tokens);
  if constexpr (kMost > 1) for_tiles<kMost - 1>(tokens, body);
}

// Rows of a last tile that lie beyond `rows` give sums that nobody reads.
template <class Math>
__attribute__((noinline, flatten)) void multiply_panel(const typename Math::Weights (*panel)[kPanelRows], int row,
                                                       int rows, size_t begin, size_t end, const Tokens& all) {
  for_tiles<Math::kTileTokens>(all, [&](auto count, const Tokens tokens) {
    for (int first = 0; first < rows; first += kTileRows) {
      Tile<Math, decltype(count)::kValue> tile;
      for (size_t step = begin; step < end; ++step)
        tile.add(tokens, step, [&](int r) -> auto& { return panel[step - begin][first + r]; });
      tile.finish(tokens, row + first);
    }
  });
}

template <class Decoder>
void multiply_by_panels(const Run& run, const Tokens& tokens) {
  using Math = typename Decoder::Math;
  constexpr int kSteps = kPanelBytes / (kPanelRows * sizeof(typename Math::Weights));
  typename Math::Weights panel[kSteps][kPanelRows];
  const int steps = run.matrix.slices * ceil_div(run.matrix.cols, Math::kStep);
  const int size = ceil_div(steps, ceil_div(steps, kSteps));
  for (int begin = 0; begin < steps; begin += size)  // outermost, so that its part of the inputs stays in L2
    for (int row = 0; row < run.count; row += kPanelRows) {
      const int rows = lesser(kPanelRows, run.count - row), end = lesser(begin + size, steps);
      decode_panel<Decoder>(run, row, rows, begin, end, panel);
      multiply_panel<Math>(panel, row, rows, begin, end, tokens);
    }
}

// Offsets are a matrix of floats, with a column for each group.
__attribute__((noinline, flatten)) void subtract_offsets(const Run& run, Tokens sums) {
  const size_t steps = ceil_div(run.matrix.cols >> run.matrix.format->offsets.fine.col_shift, kLanes);
  const size_t stride = run.scales.stride();
  sums.inputs += group_sums_offset(run.matrix);
  for_tiles<FloatMath::kTileTokens>(sums, [&](auto count, const Tokens tokens) {
    for (int row = 0; row < run.count; row += kTileRows) {
      Tile<FloatMath, decltype(count)::kValue> tile;
      for (int slice = 0; slice < run.matrix.slices; ++slice) {
        const float* offsets = run.scales.offsets(slice, run.first + row);
        for (size_t step = 0; step < steps; ++step)
          tile.add(tokens, slice * steps + step,
                   [&](int r) { return load<F32>(offsets + r * stride + step * kLanes); });
      }
      tile.finish(tokens, row);
    }
  });
}

template <class Decoder>
void multiply_rows(const Matrix& matrix, int first, int count, Tokens tokens, float* work) {
  constexpr int kTileTokens = lesser(Decoder::Math::kTileTokens, 3);
  const FlatFormat& format = *matrix.format;
  const int cols = matrix.slices * matrix.cols;
  const bool in_registers = tokens.count <= kTileTokens && count % kTileRows == 0 && steps_are_safe<Decoder>(matrix);
  const int run_rows = in_registers ? lesser(round_up(ceil_div(kRunWeights, cols), kTileRows), kBlockRows) : kBlockRows;
  const int rows_ahead = round_up(ceil_div(64 * kPrefetchBytes, int64_t{cols} * Decoder::kPlaneBits[0]), kTileRows);
  for (int row = first; row < first + count; row += run_rows, tokens.out += run_rows) {
    const int rows = lesser(run_rows, first + count - row);
    prefetch_planes(matrix, code_planes<Decoder>(), row + rows, row + rows + run_rows);
    const Scales scales(matrix, row, rows, work);
    const Run run{matrix, scales, row, rows};
    if (in_registers)
      for_tiles<kTileTokens>(tokens, [&](auto size, const Tokens& tile) {
        multiply_in_registers<Decoder, decltype(size)::kValue>(run, tile, rows_ahead);
      });
    else
      multiply_by_panels<Decoder>(run, tokens);
    if (format.offsets.fine.bits) subtract_offsets(run, tokens);
  }
}

}  // namespace
}  // namespace stoker
