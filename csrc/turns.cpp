// A head's norm and rotation, into a tensor or into a line of a page.
#include <algorithm>
#include <cmath>
#include <vector>

#include "ops.h"

namespace stoker {
namespace {

// Turns heads at one position.
class Turner {
 public:
  Turner(const Turn& how, int position, int dim) : head(dim), how_(how), cos_(how.pairs), sin_(how.pairs) {
    for (int i = 0; i < how.pairs; ++i) {
      const float angle = position * reinterpret_cast<const float*>(how.inverse_frequencies)[i];
      cos_[i] = std::cos(angle) * how.magnitude;
      sin_[i] = std::sin(angle) * how.magnitude;
    }
  }

  void turn() {
    const float* weight = reinterpret_cast<const float*>(how_.weight);
    const float inverse = how_.normed ? inverse_rms(head.data(), how_.normed, how_.eps) : 1;
    for (int i = 0; i < how_.normed; ++i) head[i] *= weight ? inverse * weight[i] : inverse;
    for (int i = 0; i < how_.pairs; ++i) {
      const int left = how_.first + (how_.interleaved ? 2 * i : i), right = left + (how_.interleaved ? 1 : how_.pairs);
      const float a = head[left], b = head[right];
      head[left] = a * cos_[i] - b * sin_[i];
      head[right] = b * cos_[i] + a * sin_[i];
    }
  }

  std::vector<float> head;

 private:
  const Turn& how_;
  std::vector<float> cos_, sin_;
};

}  // namespace

void turn(Cpu& cpu, const void* x, int x_token, int x_head, bool from_brain, const int32_t* rope_positions, Turn how,
          uint16_t* out, int out_token, int out_head, bool to_brain, int tokens, int heads, int dim) {
  cpu.for_tokens(tokens, [&](int64_t token) {
    Turner turner(how, rope_positions[token], dim);
    for (int head = 0; head < heads; ++head) {
      const int64_t at = token * x_token + head * x_head;
      for (int i = 0; i < dim; ++i)
        turner.head[i] = from_brain ? to_float(((const bf16*)x)[at + i]) : ((const float*)x)[at + i];
      turner.turn();
      narrow(turner.head.data(), dim, to_brain, out + token * out_token + head * out_head);
    }
  });
}

void store(Cpu& cpu, const float* x, int stride, const int32_t* positions, const int32_t* rope_positions,
           const int32_t* rows, Turn how, KvLayer kv, int tokens) {
  cpu.for_tokens(tokens, [&](int64_t token) {
    const int position = positions[token];
    if (position < 0 || (position + 1) % kv.every) return;
    Turner turner(how, rope_positions[token] + 1 - kv.every, kv.dim);
    std::copy_n(x + token * stride, kv.dim, turner.head.begin());
    turner.turn();
    const int64_t page = int64_t{kv.pages(rows[token])[position / kPageTokens]} * kPageUnit;
    write_line(kv.head(0), page, position / kv.every % kv.head_lines(), turner.head.data(), kv.dim);
  });
}

}  // namespace stoker
