// Matmuls on AMX tiles. Weights are the left operand, so they keep their row order; tokens are transposed on the way in
// and out. Small batches, and shapes that tiles do not fit, are left to the AVX-512 build.
#include "rows.h"

namespace stoker {

extern const MatmulKernels avx512_matmul;

namespace {

constexpr int kLeastTokens = 4;
constexpr int kMostTokenTiles = 4;  // registers 0 to 3 hold sums, 4 and 5 weights, 6 and 7 inputs
constexpr int kPrefetchWeights = 16 * 1024;

template <int N, class Body>
STOKER_INLINE void unrolled(const Body& body) {
  if constexpr (N > 1) unrolled<N - 1>(body);
  body(Count<N - 1>{});
}

// Each round interleaves the first half of the rows with the second, which rotates the bits of an element's index.
STOKER_INLINE void transpose(Tile& tile) {
  const U32 low = lane_numbers() / 2 + lane_numbers() % 2 * kLanes, high = low + kLanes / 2;
  unrolled<4>([&](auto) {
    const Tile old = tile;
    STOKER_UNROLL
    for (int i = 0; i < kTileSide / 2; ++i) {
      const __m512i a = (__m512i)old.rows[i], b = (__m512i)old.rows[i + kTileSide / 2];
      tile.rows[2 * i] = (U32)_mm512_permutex2var_epi32(a, (__m512i)low, b);
      tile.rows[2 * i + 1] = (U32)_mm512_permutex2var_epi32(a, (__m512i)high, b);
    }
  });
}

bool uses_tiles(const Matrix& matrix, int tokens) {
  return tokens >= kLeastTokens && matrix.cols % kTileCols == 0 && matrix.format->codes != Codes::kF32 &&
         with_decoder(matrix, [&](auto type) { return steps_are_safe<typename decltype(type)::Is>(matrix); });
}

// Prepares inputs as tiles, [tokens / 16][columns / 32]. The last token is repeated to fill the last tiles.
__attribute__((flatten)) void prepare_tiles(const Matrix& matrix, const bf16* const* x, int tokens, Tile* inputs) {
  const bool fp4 = matrix.format->has_scaled_levels;
  for (int first = 0; first < tokens; first += kTileSide)
    for (int col = 0; col < matrix.slices * matrix.cols; col += kTileCols) {
      Tile tile;
      unrolled<kTileSide>([&](auto t) {
        const U32 values = load<U32>(x[lesser(first + t.kValue, tokens - 1)] + col);
        tile.rows[t.kValue] = fp4 ? look_up_words(values, fp4_columns()) : values;
      });
      transpose(tile);
      *inputs++ = tile;
    }
}

// The sums of 16 rows with up to 64 tokens, which stay in registers from the first column to the last.
class Sums {
 public:
  STOKER_INLINE Sums(const Tile* inputs, size_t stride, int tokens)
      : inputs_(inputs), stride_(stride), tokens_(tokens) {
    for_token_tiles([](auto t) { zero_tile<t.kValue>(); });
  }

  // Adds the next 32 columns. The processor does not rename tile registers, so consecutive calls alternate between
  // them.
  template <int kParity>
  STOKER_INLINE void add(const Tile& weights) {
    load_tile<4 + kParity>(weights);
    for_token_tiles([&](auto t) {
      constexpr int kInputs = 6 + (kParity + t.kValue) % 2;
      stream_tile<kInputs>(inputs_[t.kValue * stride_]);
      add_tile_product<t.kValue, 4 + kParity, kInputs>();
    });
    ++inputs_;
  }

  __attribute__((noinline, flatten)) static void write(int tokens, F32 row_scales, float* out) {
    Tile tiles[kMostTokenTiles];
    unrolled<kMostTokenTiles>([&](auto t) {
      if (t.kValue * kTileSide < tokens) store_tile<t.kValue>(tiles[t.kValue]);
    });
    for (int first = 0; first < tokens; first += kTileSide) {
      Tile tile = tiles[first / kTileSide];
      transpose(tile);
      unrolled<kTileSide>([&](auto t) {
        if (first + t.kValue < tokens)
          store(out + (first + t.kValue) * kBlockRows, (F32)tile.rows[t.kValue] * row_scales);
      });
    }
  }

 private:
  template <class Body>
  STOKER_INLINE void for_token_tiles(const Body& body) const {
    unrolled<kMostTokenTiles>([&](auto t) {
      if (t.kValue == 0 || t.kValue * kTileSide < tokens_) body(t);
    });
  }

  const Tile* inputs_;
  const size_t stride_;
  const int tokens_;
};

// The vector units decode one span of columns while the matrix unit multiplies the previous one. They alternate a
// quarter at a time, so that both are in the processor's reorder window together.
template <class Source>
STOKER_INLINE void add_rows(const Matrix& matrix, Source& rows, int first, int count, int ahead, Sums& sums) {
  constexpr int kQuarter = kTileSide / kSpanTiles;
  Tile buffers[2][kSpanTiles];
  Tile *filling = buffers[0], *ready = buffers[1];
  int ready_tiles = 0;
  for (int slice = 0; slice < matrix.slices; ++slice) {
    rows.seek(slice, first);
    for (int span = 0, left = matrix.cols / kTileCols; left > 0; ++span, left -= kSpanTiles) {
      const int tiles = lesser(left, kSpanTiles);
      const auto decode = [&](int begin, int end, int tiles) { rows.decode(begin, end, span, ahead, filling, tiles); };
      const auto multiply = [&](auto i) {
        if (i.kValue < ready_tiles) sums.add<i.kValue % 2>(ready[i.kValue]);
      };
      if (tiles == kSpanTiles && count == kTileSide) {
        unrolled<kSpanTiles>([&](auto i) {
          decode(i.kValue * kQuarter, (i.kValue + 1) * kQuarter, kSpanTiles);
          multiply(i);
        });
      } else {  // the rows beyond `count` give sums that nobody reads
        decode(0, count, tiles);
        unrolled<kSpanTiles>(multiply);
      }
      Tile* const done = ready;
      ready = filling, filling = done, ready_tiles = tiles;
    }
  }
  unrolled<kSpanTiles>([&](auto i) {
    if (i.kValue < ready_tiles) sums.add<i.kValue % 2>(ready[i.kValue]);
  });
}

// `Source` is Rows, or a final subclass for which the loop is compiled separately.
template <class Source>
__attribute__((noinline, flatten)) void multiply_tiles(const Matrix& matrix, Source&& rows, int first, int count,
                                                       const Tile* inputs, int tokens, float* out) {
  const FlatFormat& format = *matrix.format;
  const int cols = matrix.slices * matrix.cols, stride = cols / kTileCols;
  const int ahead = round_up(ceil_div(kPrefetchWeights, cols), kTileSide);
  const int pass_tokens = round_up(ceil_div(tokens, ceil_div(tokens, kMostTokenTiles * kTileSide)), kTileSide);
  for (int row = first; row < first + count; row += kTileSide) {
    const int height = lesser(kTileSide, first + count - row);
    if (format.scales.fine.bits)
      prefetch_planes(matrix, format.scales.fine.plane, row + ahead, row + ahead + kTileSide);
    F32 row_scales = splat(row_scale(matrix, row));
    if (format.row_scale.bits && format.row_scale.row_shift < 4)
      for (int r = 1; r < height; ++r) row_scales[r] = row_scale(matrix, row + r);
    for (int token = 0; token < tokens; token += pass_tokens) {
      const int size = lesser(pass_tokens, tokens - token);
      Sums sums(inputs + token / kTileSide * stride, stride, size);
      add_rows(matrix, rows, row, height, ahead, sums);
      Sums::write(size, row_scales, out + token * kBlockRows + (row - first));
    }
  }
}

void prepare(const Matrix& matrix, const bf16* const* x, int tokens, uint8_t* inputs) {
  if (!uses_tiles(matrix, tokens)) return avx512_matmul.prepare(matrix, x, tokens, inputs);
  prepare_tiles(matrix, x, tokens, (Tile*)inputs);
}

void multiply(const Matrix& matrix, int first, int count, const uint8_t* inputs, int tokens, float* out, float* work) {
  if (!uses_tiles(matrix, tokens)) return avx512_matmul.multiply(matrix, first, count, inputs, tokens, out, work);
  const TileRegisters registers;
  const auto run = [&](auto&& rows) { multiply_tiles(matrix, rows, first, count, (const Tile*)inputs, tokens, out); };
  if (matrix.format->has_scaled_levels)
    return matrix.format->scales.fine.col_shift == 4 ? run(Fp4Rows<16>(matrix)) : run(Fp4Rows<32>(matrix));
  const Scales scales(matrix, first, count, work);
  with_decoder(matrix, [&](auto type) {
    DecodedRows<typename decltype(type)::Is> rows(matrix, scales);
    run(static_cast<Rows&>(rows));
  });
}

// Calls a kernel of the AVX-512 build, whose table cannot be read while this one is compiled.
template <auto kKernel, class... Args>
void borrowed(Args... args) {
  (avx512_matmul.*kKernel)(args...);
}

}  // namespace

extern const MatmulKernels amx_matmul = {prepare, multiply, borrowed<&MatmulKernels::decode_row>,
                                         borrowed<&MatmulKernels::activate>, borrowed<&MatmulKernels::narrow>};

}  // namespace stoker
