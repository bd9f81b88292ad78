// The matmul loops, each of which decodes a weight once:
//   multiply_in_registers  keeps the sums of up to 2 or 3 tokens in registers, and multiplies a step as it is decoded.
//   multiply_held          holds a few decoded steps in registers while up to kFewTokens pass, whose sums are in L1.
//   multiply_by_blocks     takes the place of both for Grid, and decodes one row's block of steps at a time.
//   multiply_by_panels     decodes a panel into L1, so its loop over tokens is the same for all formats with one Math.
// The first three add a token's products in the same order, so they give the same bits.
#pragma once

#include "format_float.h"
#include "format_grid.h"
#include "reader.h"

namespace stoker {
namespace {

constexpr int kTileRows = 4;
constexpr int kPanelRows = 2 * kTileRows;
constexpr int kPanelBytes = 20 * 1024;  // a panel and a tile's inputs fit in L1 together
constexpr int kRunWeights = 32 * 1024;  // weights per run, whose scales are decoded together and stay in L1
// Slices are too short for the hardware prefetcher to get going, so the loop prefetches this far ahead itself. On 14
// Sapphire Rapids cores that takes NVFP4 from 63 to 96 GB/s; twice as far is slower.
constexpr int kPrefetchBytes = 4096;

// Prepared tokens, and where their products with a run of rows are added.
struct Tokens {
  Tokens from(int token) const { return {inputs + token * stride, stride, count - token, out + token * kBlockRows}; }

  const uint8_t* inputs;
  size_t stride;
  int count;
  float* out;
};

// Rows [first, first + count), whose scales are decoded.
struct Run {
  const Matrix& matrix;
  const Scales& scales;
  int first, count;
};

// The sums of R rows, a multiple of 4, with T tokens.
template <class Math, int R, int T>
class Tile {
 public:
  Tile() = default;

  // Continues from one token's sums.
  STOKER_INLINE explicit Tile(const F32 (&sums)[R]) {
    STOKER_UNROLL
    for (int r = 0; r < R; ++r) sums_[r][0] = sums[r];
  }

  template <class Rows>
  STOKER_INLINE void add(const Tokens& tokens, size_t step, const Rows& weights_of) {
    add_products<Math>(tokens.inputs + sizeof(F32) + step * sizeof(typename Math::Input), tokens.stride, weights_of);
  }

  // Adds the sums to the output at `row` of the run. Of the tiles that share those rows' columns, one is the `last`.
  STOKER_INLINE void finish(const Run& run, const Tokens& tokens, int row, bool last) {
    STOKER_UNROLL
    for (int t = 0; t < T; ++t) {
      const F32 scale = load<F32>(tokens.inputs + t * tokens.stride);
      STOKER_UNROLL
      for (int r = 0; r < R; ++r) sums_[r][t] *= scale;
    }
    if constexpr (Math::kMayHaveOffsets)
      if (last && run.matrix.format->offsets.fine.bits) subtract_offsets(run, tokens, row);
    STOKER_UNROLL
    for (int t = 0; t < T; ++t) {
      STOKER_UNROLL
      for (int r = 0; r < R; r += 4) {
        float* out = tokens.out + t * kBlockRows + row + r;
        store(out, load<F32x4>(out) + sum_each(sums_[r][t], sums_[r + 1][t], sums_[r + 2][t], sums_[r + 3][t]));
      }
    }
  }

 private:
  template <class With, class Rows>
  STOKER_INLINE void add_products(const uint8_t* input, size_t stride, const Rows& weights_of) {
    STOKER_UNROLL
    for (int r = 0; r < R; ++r) {
      auto&& weights = weights_of(r);  // GCC would copy a const value through the stack
      STOKER_UNROLL
      for (int t = 0; t < T; ++t)
        sums_[r][t] = With::add(sums_[r][t], weights, *(const typename With::Input*)(input + t * stride));
    }
  }

  // The offsets are multiplied as a matrix of floats, with a column for each group.
  STOKER_INLINE void subtract_offsets(const Run& run, const Tokens& tokens, int row) {
    const size_t groups = run.matrix.cols >> run.matrix.format->offsets.fine.col_shift, stride = run.scales.stride();
    const uint8_t* input = tokens.inputs + group_sums_offset(run.matrix);
    const float* offsets = run.scales.offsets(0, run.first + row);
    for (int slice = 0; slice < run.matrix.slices; ++slice, offsets += run.scales.slice_stride())
      for (size_t group = 0; group < groups; group += kLanes, input += sizeof(F32))
        add_products<FloatMath>(input, tokens.stride, [&](int r) { return load<F32>(offsets + r * stride + group); });
  }

  F32 sums_[R][T] = {};
};

template <class Decoder, int T>
__attribute__((noinline, flatten)) void multiply_in_registers(const Run& run, const Tokens tokens, size_t rows_ahead) {
  using Math = typename Decoder::Math;
  const size_t steps = ceil_div(run.matrix.cols, Math::kStep), all_steps = steps * run.matrix.slices;
  Reader<Decoder> reader(run.matrix, run.scales);
  for (int row = 0; row < run.count; row += kTileRows) {
    Tile<Math, kTileRows, T> tile;
    reader.seek(run.matrix, run.scales, 0, run.first + row);
    for (size_t done = 0; done < all_steps; done += steps, reader.next_slice()) {
      size_t step = 0;
      do {
        reader.template prefetch_rows<kTileRows>(rows_ahead, step);
        tile.add(tokens, done + step, [&](int r) { return reader.read(r, step); });
      } while (++step < steps);
    }
    tile.finish(run, tokens, row, true);
  }
}

using HeldSums = F32[kFewTokens][kTileRows];

// Decodes S steps of R rows of a tile, from row `first`, and adds their products with every token to `sums`.
template <class Math, int R, int S, class Decode>
STOKER_INLINE void add_held(const Tokens& tokens, size_t step, int first, HeldSums& sums, const Decode& weights_of) {
  using Input = typename Math::Input;
  typename Math::Weights held[R][S];
  constexpr bool kInputsFit = (sizeof held + S * sizeof(Input)) / sizeof(F32) + 4 <= STOKER_REGISTERS;
  STOKER_UNROLL
  for (int r = 0; r < R; ++r) {
    STOKER_UNROLL
    for (int s = 0; s < S; ++s) held[r][s] = weights_of(first + r, s);
  }
  const uint8_t* input = tokens.inputs + sizeof(F32) + step * sizeof(Input);
  auto* token_sums = sums;
  do {
    Input steps[S];
    STOKER_UNROLL
    for (int s = 0; s < S; ++s)
      steps[s] = kInputsFit ? load_once<Input>(input + s * sizeof(Input)) : ((const Input*)input)[s];
    STOKER_UNROLL
    for (int r = 0; r < R; ++r) {
      F32 sum = (*token_sums)[first + r];
      STOKER_UNROLL
      for (int s = 0; s < S; ++s) sum = Math::add(sum, held[r][s], steps[s]);
      (*token_sums)[first + r] = sum;
    }
    input += tokens.stride;
  } while (++token_sums < sums + tokens.count);
}

// Takes a matrix of any shape. A last tile with too few rows, and a row's unsafe last step, go one row at a time.
template <class Decoder>
__attribute__((noinline, flatten)) void multiply_held(const Run& run, const Tokens tokens, size_t rows_ahead) {
  using Math = typename Decoder::Math;
  const int steps = ceil_div(run.matrix.cols, Math::kStep), all_steps = steps * run.matrix.slices;
  const int safe_steps = steps_are_safe<Decoder>(run.matrix) ? steps : steps - 1;
  Reader<Decoder> reader(run.matrix, run.scales);
  for (int row = 0; row < run.count; row += kTileRows) {
    const int rows = lesser(kTileRows, run.count - row);
    const int whole_steps = rows == kTileRows ? safe_steps / Math::kHeldSteps * Math::kHeldSteps : 0;
    HeldSums sums;
    STOKER_UNROLL
    for (auto& token_sums : sums) {
      STOKER_UNROLL
      for (F32& sum : token_sums) sum = F32{};
    }
    reader.seek(run.matrix, run.scales, 0, run.first + row);
    for (int done = 0; done < all_steps; done += steps, reader.next_slice()) {
      for (size_t step = 0; step < size_t(whole_steps); step += Math::kHeldSteps) {
        reader.template prefetch_rows<kTileRows, Math::kHeldSteps>(rows_ahead, step);
        STOKER_UNROLL
        for (int first = 0; first < kTileRows; first += Math::kHeldRows)
          add_held<Math, Math::kHeldRows, Math::kHeldSteps>(tokens, done + step, first, sums,
                                                            [&](int r, int s) { return reader.read(r, step + s); });
      }
      for (int step = whole_steps; step < steps; ++step)
        for (int first = 0; first < rows; ++first)
          add_held<Math, 1, 1>(tokens, done + step, first, sums, [&](int r, int) {
            return step < safe_steps ? reader.read(r, step) : Reader<Decoder>(reader).read_tail(r, step);
          });
    }
    for (int t = 0; t < tokens.count; ++t) Tile<Math, kTileRows, 1>(sums[t]).finish(run, tokens.from(t), row, true);
  }
}

// Adds one token's products with a block of each row to `sums`. The blocks start at `at`, and are `stride` apart.
// AVX2 looks codes up one by one, and the processor's scheduler fills with the multiplications that wait for them. So
// each row is looked up while the one before it is multiplied, which makes IQ1 and IQ2 about 15% faster on Zen 3. IQ3
// gains nothing, as its entries take twice the registers.
template <class Decoder, class Input>
STOKER_INLINE void add_overlapped(const Reader<Decoder>& reader, size_t at, size_t stride, size_t rows,
                                  const typename Decoder::JoinedCodes* codes, const Input* input, F32* sums) {
  typename Decoder::Entries entries[Decoder::kBlockSteps];
  F32 sum;
  const auto add = [&](int step, const auto& weights) { sum = Decoder::Math::add(sum, weights, input[step]); };
  reader.template read_ahead<false, true>(at, at, codes[0], entries, add);
#pragma GCC unroll 1
  for (size_t r = 0; r + 1 < rows; ++r, at += stride) {
    asm("" : "+r"(input), "+r"(at));  // as in multiply_by_blocks
    sum = sums[r];
    reader.template read_ahead<true, true>(at, at + stride, codes[r + 1], entries, add);
    sums[r] = sum;
  }
  sum = sums[rows - 1];
  reader.template read_ahead<true, false>(at, at, codes[0], entries, add);
  sums[rows - 1] = sum;
}

// Takes T tokens, or any few if T is 0. A codebook has up to five planes, whose addresses stay in registers only with
// one row at a time. The codes of several rows are joined first, since a load is slow while the store that it reads is
// pending.
template <class Decoder, int T>
__attribute__((noinline, flatten)) void multiply_by_blocks(const Run& run, const Tokens tokens, size_t rows_ahead) {
  using Math = typename Decoder::Math;
  using Input = typename Math::Input;
  constexpr int kSteps = Decoder::kBlockSteps, kRows = 2 * kTileRows;
  const size_t blocks = run.matrix.cols / Decoder::kBlockCols;
  const int count = T ? T : tokens.count;
  Reader<Decoder> start(run.matrix, run.scales);
  start.seek(run.matrix, run.scales, 0, run.first);
  for (int row = 0; row < run.count; row += kRows) {
    const size_t rows = lesser(kRows, run.count - row), first = row * blocks;
    F32 sums[T ? T : kFewTokens][kRows];
    for (int t = 0; t < count; ++t) {
      STOKER_UNROLL
      for (F32& sum : sums[t]) sum = F32{};
    }
    const uint8_t* input = tokens.inputs + sizeof(F32);
    const auto add = [&](F32 sum, const typename Math::Weights& weights, int t, int step) {
      return Math::add(sum, weights, ((const Input*)(input + t * tokens.stride))[step]);
    };
    Reader<Decoder> reader = start;
    for (int slice = 0; slice < run.matrix.slices; ++slice, reader.next_slice())
      for (size_t block = 0; block < blocks; ++block, input += kSteps * sizeof(Input)) {
        reader.template prefetch_blocks<kRows>(first + rows_ahead * blocks + block * kRows);
        typename Decoder::JoinedCodes codes[kRows];
#pragma GCC unroll 1
        for (size_t r = 0, at = first + block; Decoder::kCodePlanes > 1 && r < rows; ++r, at += blocks) {
          asm("" : "+r"(at));  // otherwise GCC keeps a pointer for each plane, and advances them all
          reader.join_codes(at, codes[r]);
        }
        if constexpr (T == 1 && kLanes == 8 && Decoder::kCodes == 1) {
          add_overlapped(reader, first + block, blocks, rows, codes, (const Input*)input, sums[0]);
          continue;
        }
#pragma GCC unroll 1
        for (size_t r = 0, at = first + block; r < rows; ++r, at += blocks) {
          asm("" : "+r"(input), "+r"(at));  // otherwise GCC also copies the inputs to the stack
          if constexpr (T > 0) {
            F32 own[T];
            for (int t = 0; t < T; ++t) own[t] = sums[t][r];
            reader.read_block(at, codes[r], [&](int step, const auto& weights) {
              STOKER_UNROLL
              for (int t = 0; t < T; ++t) own[t] = add(own[t], weights, t, step);
            });
            for (int t = 0; t < T; ++t) sums[t][r] = own[t];
          } else {
            typename Math::Weights weights[kSteps];
            reader.read_block(at, codes[r], [&](int step, const auto& own) { weights[step] = own; });
            for (int t = 0; t < count; ++t) {
              F32 sum = sums[t][r];
              STOKER_UNROLL
              for (int step = 0; step < kSteps; ++step) sum = add(sum, weights[step], t, step);
              sums[t][r] = sum;
            }
          }
        }
      }
    for (int t = 0; t < count; ++t)
      for (size_t r = 0; r < rows; r += kTileRows)
        Tile<Math, kTileRows, 1>((const F32(&)[kTileRows])sums[t][r]).finish(run, tokens.from(t), row + r, true);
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
__attribute__((noinline, flatten)) void multiply_panel(const Run& run,
                                                       const typename Math::Weights (*panel)[kPanelRows], int row,
                                                       int rows, size_t begin, size_t end, bool last,
                                                       const Tokens& all) {
  constexpr int kRows = Math::kTallTiles ? kPanelRows : kTileRows;
  for_tiles<Math::kTallTiles ? 1 : Math::kTileTokens>(all, [&](auto count, const Tokens tokens) {
    for (int first = 0; first < rows; first += kRows) {
      Tile<Math, kRows, decltype(count)::kValue> tile;
      const auto* weights = panel[0] + first;
      for (size_t step = begin; step < end; ++step, weights += kPanelRows) {
        asm("" : "+r"(weights));  // otherwise GCC keeps a pointer for each row, and advances them all
        tile.add(tokens, step, [&](int r) -> auto& { return weights[r]; });
      }
      tile.finish(run, tokens, row + first, last);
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
  if (run.count < kPanelRows) std::memset(panel, 0, size * sizeof panel[0]);  // tiles read rows that are never decoded
  for (int begin = 0; begin < steps; begin += size)  // outermost, so that its part of the inputs stays in L2
    for (int row = 0; row < run.count; row += kPanelRows) {
      const int rows = lesser(kPanelRows, run.count - row), end = lesser(begin + size, steps);
      decode_panel<Decoder>(run, row, rows, begin, end, panel);
      multiply_panel<Math>(run, panel, row, rows, begin, end, end == steps, tokens);
    }
}

template <class Decoder>
STOKER_INLINE void multiply_few(const Run& run, const Tokens& tokens, size_t rows_ahead) {
  constexpr int kTileTokens = lesser(Decoder::Math::kTileTokens, 3);
  if constexpr (kHasBlocks<Decoder>) {
    if (tokens.count == 1) return multiply_by_blocks<Decoder, 1>(run, tokens, rows_ahead);
    if (tokens.count == 2) return multiply_by_blocks<Decoder, 2>(run, tokens, rows_ahead);
    multiply_by_blocks<Decoder, 0>(run, tokens, rows_ahead);
  } else if (tokens.count <= kTileTokens && run.count % kTileRows == 0 && steps_are_safe<Decoder>(run.matrix)) {
    for_tiles<kTileTokens>(tokens, [&](auto size, const Tokens& tile) {
      multiply_in_registers<Decoder, decltype(size)::kValue>(run, tile, rows_ahead);
    });
  } else {
    multiply_held<Decoder>(run, tokens, rows_ahead);
  }
}

template <class Decoder, bool kFew>
void multiply_rows(const Matrix& matrix, int first, int count, Tokens tokens, float* work) {
  const int cols = matrix.slices * matrix.cols;
  const int run_rows = kFew ? lesser(round_up(ceil_div(kRunWeights, cols), kTileRows), kBlockRows) : kBlockRows;
  const int rows_ahead = round_up(ceil_div(64 * kPrefetchBytes, int64_t{cols} * Decoder::kPlaneBits[0]), kTileRows);
  for (int row = first; row < first + count; row += run_rows, tokens.out += run_rows) {
    const int rows = lesser(run_rows, first + count - row);
    prefetch_planes(matrix, code_planes<Decoder>(), row + rows, row + rows + run_rows);
    const Scales scales(matrix, row, rows, work);
    const Run run{matrix, scales, row, rows};
    if constexpr (kFew)
      multiply_few<Decoder>(run, tokens, rows_ahead);
    else
      multiply_by_panels<Decoder>(run, tokens);
  }
}

}  // namespace
}  // namespace stoker
