// Applies a NormRope to heads, and writes them to a tensor or to a KV entry.
#include <algorithm>
#include <cmath>
#include <vector>

#include "ops.h"

namespace stoker {
namespace {

// Normalises and rotates `head` in place. The angles are those of one position, and are computed once.
class HeadRotator {
 public:
  HeadRotator(const NormRope& transform, int position, int dim)
      : head(dim), transform_(transform), cos_(transform.pairs), sin_(transform.pairs) {
    for (int i = 0; i < transform.pairs; ++i) {
      const float angle = position * reinterpret_cast<const float*>(transform.inverse_frequencies)[i];
      cos_[i] = std::cos(angle) * transform.magnitude;
      sin_[i] = std::sin(angle) * transform.magnitude;
    }
  }

  void apply() {
    const float* weight = reinterpret_cast<const float*>(transform_.weight);
    const float inverse = transform_.normed ? inverse_rms(head.data(), transform_.normed, transform_.eps) : 1;
    for (int i = 0; i < transform_.normed; ++i) head[i] *= weight ? inverse * weight[i] : inverse;
    for (int i = 0; i < transform_.pairs; ++i) {
      const int left = transform_.first + (transform_.interleaved ? 2 * i : i),
                right = left + (transform_.interleaved ? 1 : transform_.pairs);
      const float a = head[left], b = head[right];
      head[left] = a * cos_[i] - b * sin_[i];
      head[right] = b * cos_[i] + a * sin_[i];
    }
  }

  std::vector<float> head;

 private:
  const NormRope& transform_;
  std::vector<float> cos_, sin_;
};

}  // namespace

void norm_rope(Cpu& cpu, const void* x, int x_token, int x_head, bool x_is_bf16, const int32_t* rope_positions,
               NormRope transform, uint16_t* out, int out_token, int out_head, bool is_bf16, int tokens, int heads,
               int dim) {
  cpu.for_tokens(tokens, [&](int64_t token) {
    HeadRotator rotator(transform, rope_positions[token], dim);
    for (int head = 0; head < heads; ++head) {
      const int64_t at = token * x_token + head * x_head;
      for (int i = 0; i < dim; ++i)
        rotator.head[i] = x_is_bf16 ? to_float(((const bf16*)x)[at + i]) : ((const float*)x)[at + i];
      rotator.apply();
      narrow(rotator.head.data(), dim, is_bf16, out + token * out_token + head * out_head);
    }
  });
}

void store(Cpu& cpu, const float* x, int stride, const int32_t* positions, const int32_t* rope_positions,
           const int32_t* rows, NormRope transform, KvLayer kv, int tokens) {
  cpu.for_tokens(tokens, [&](int64_t token) {
    const int position = positions[token];
    if (position < 0 || (position + 1) % kv.tokens_per_entry) return;
    HeadRotator rotator(transform, rope_positions[token] + 1 - kv.tokens_per_entry, kv.dim);
    std::copy_n(x + token * stride, kv.dim, rotator.head.begin());
    rotator.apply();
    const int64_t page = int64_t{kv.pages(rows[token])[position / kPageTokens]} * kPageUnit;
    write_entry(kv.head(0), page, position / kv.tokens_per_entry % kv.head_entries(), rotator.head.data(), kv.dim);
  });
}

}  // namespace stoker
