// One instruction set's arithmetic on weights.
#include "decoders.h"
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

void prepare(const Matrix& matrix, const bf16* const* x, int tokens, uint8_t* inputs) {
  const auto prepare_all = [&](auto type) {
    for (int t = 0; t < tokens; ++t)
      decltype(type)::Is::prepare(matrix, x[t], inputs + t * input_bytes(matrix.slices, matrix.cols));
  };
  if (tokens <= kFewTokens)
    with_decoder_for_few(matrix, prepare_all);
  else
    with_decoder(matrix, prepare_all);
}

void multiply(const Matrix& matrix, int first, int count, const uint8_t* inputs, int tokens, float* out, float* work) {
  std::memset(out, 0, tokens * kBlockRows * sizeof(float));
  const Tokens all{inputs, input_bytes(matrix.slices, matrix.cols), tokens, out};
  if (tokens <= kFewTokens)
    with_decoder_for_few(
        matrix, [&](auto type) { multiply_rows<typename decltype(type)::Is, true>(matrix, first, count, all, work); });
  else
    with_decoder(
        matrix, [&](auto type) { multiply_rows<typename decltype(type)::Is, false>(matrix, first, count, all, work); });
  if (!matrix.format->row_scale.bits) return;
  float scales[kBlockRows] = {};
  for (int r = 0; r < count; ++r) scales[r] = row_scale(matrix, first + r);
  for (int t = 0; t < tokens; ++t)
    for (int r = 0; r < kBlockRows; ++r) out[t * kBlockRows + r] *= scales[r];
}

void decode_row(const Matrix& matrix, int row, float scale, float* out, float* work) {
  with_decoder(matrix, [&](auto type) { decode_row_with<typename decltype(type)::Is>(matrix, row, scale, out, work); });
}

void narrow(const float* values, float scale, int count, bf16* out) {
  for (int i = 0; i < count; ++i) out[i] = to_bf16(values[i] * scale);
}

void activate(const Activation& activation, const float* gates, const float* ups, float scale, int count, bf16* out) {
  float activated[kBlockRows];
  const F32 limit = splat(activation.limit);
  for (int i = 0; i < count; i += kLanes) {
    F32 gate = load<F32>(gates + i), up = load<F32>(ups + i);
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    store(activated + i, gate / (1 + exp(-(activation.steepness + activation.cubic * gate * gate) * gate)) *
                             (up + activation.up_shift));
  }
  narrow(activated, scale, count, out);
}

}  // namespace

extern const MatmulKernels STOKER_MATMUL = {prepare, multiply, decode_row, activate, narrow};

}  // namespace stoker
