// One instruction set's arithmetic on weights.
#include "format_integer.h"
#include "multiply.h"

namespace stoker {
namespace {

template <class Decoder>
void decode_row_with(const Matrix& matrix, int row, float scale, float* out, float* work) {
  constexpr int kStep = Decoder::Math::kStep;
  const FlatFormat& format = *matrix.format;
  const Scales scales(matrix, row, 1, work);
  const float *offsets = scales.offsets(0, row), multiplier = scale * row_scale(matrix, row);
  Reader<Decoder> reader(matrix, scales);
  reader.seek(matrix, scales, 0, row);
  for (int first = 0; first < matrix.cols; first += kStep) {
    const int count = lesser(kStep, matrix.cols - first);
    const auto weights = count == kStep ? reader.read(0, first / kStep) : reader.read_tail(0, first / kStep);
    for (int col = first; col < first + count; ++col) {
      const float offset = format.offsets.fine.bits ? offsets[col >> format.offsets.fine.col_shift] : 0;
      out[col] = (Decoder::weight(weights, col - first) * format.unit - offset) * multiplier;
    }
  }
}

struct DecoderKernels {
  decltype(MatmulKernels::prepare) prepare;
  void (*multiply)(const Matrix&, int, int, Tokens, float*);
  decltype(MatmulKernels::decode_row) decode_row;
};

template <class Decoder>
constexpr DecoderKernels kKernels = {Decoder::prepare, multiply_rows<Decoder>, decode_row_with<Decoder>};

const DecoderKernels& kernels_for(const Matrix& matrix) {
  // clang-format off
  switch (matrix.format->codes) {
    case Codes::kBf16:       return kKernels<Bf16Codes>;
    case Codes::kF16:        return kKernels<F16Codes>;
    case Codes::kF32:        return kKernels<F32Codes>;
    case Codes::kE4m3:       return kKernels<E4m3Codes<false>>;
    case Codes::kScaledE4m3: return kKernels<E4m3Codes<true>>;
    case Codes::kNibbles:    return kKernels<IntegerCodes<Nibbles>>;
    case Codes::kInt2:       return kKernels<IntegerCodes<Integers<2, 0>>>;
    case Codes::kInt3:       return kKernels<IntegerCodes<Integers<2, 1>>>;
    case Codes::kInt5:       return kKernels<IntegerCodes<Integers<4, 1>>>;
    case Codes::kInt6:       return kKernels<IntegerCodes<Integers<4, 2>>>;
    case Codes::kInt8:       return kKernels<IntegerCodes<CentredBytes>>;
    case Codes::kIq3S:       return kKernels<IntegerCodes<Grid<9, 4, 8>>>;
    case Codes::kIq3Xxs:     return kKernels<IntegerCodes<Grid<8, 4, 7>>>;
    case Codes::kIq2S:       return kKernels<IntegerCodes<Grid<10, 8, 8>>>;
    case Codes::kIq2Xs:      return kKernels<IntegerCodes<Grid<9, 8, 7>>>;
    case Codes::kIq2Xxs:     return kKernels<IntegerCodes<Grid<8, 8, 7>>>;
  }
  // clang-format on
  __builtin_unreachable();
}

void prepare(const Matrix& matrix, const bf16* x, uint8_t* input) { kernels_for(matrix).prepare(matrix, x, input); }

void multiply(const Matrix& matrix, int first, int count, const uint8_t* inputs, int tokens, float* out, float* work) {
  std::memset(out, 0, tokens * kBlockRows * sizeof(float));
  const size_t stride = input_bytes(matrix.slices, matrix.cols);
  kernels_for(matrix).multiply(matrix, first, count, {inputs, stride, tokens, out}, work);
  if (!matrix.format->row_scale.bits) return;
  float scales[kBlockRows] = {};
  for (int r = 0; r < count; ++r) scales[r] = row_scale(matrix, first + r);
  for (int t = 0; t < tokens; ++t)
    for (int r = 0; r < kBlockRows; ++r) out[t * kBlockRows + r] *= scales[r];
}

void decode_row(const Matrix& matrix, int row, float scale, float* out, float* work) {
  kernels_for(matrix).decode_row(matrix, row, scale, out, work);
}

void narrow(const float* values, float scale, int count, bf16* out) {
  for (int i = 0; i < count; ++i) out[i] = to_bf16(values[i] * scale);
}

void activate(const Activation& how, const float* gates, const float* ups, float scale, int count, bf16* out) {
  float activated[kBlockRows];
  const F32 limit = splat(how.limit);
  for (int i = 0; i < count; i += kLanes) {
    F32 gate = load<F32>(gates + i), up = load<F32>(ups + i);
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    store(activated + i, gate / (1 + exp(-how.steepness * gate)) * (up + how.up_shift));
  }
  narrow(activated, scale, count, out);
}

}  // namespace

extern const MatmulKernels STOKER_MATMUL = {prepare, multiply, decode_row, activate, narrow};

}  // namespace stoker
