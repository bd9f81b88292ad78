#include "repack.h"

#include <cstring>
#include <stdexcept>

namespace stoker {

// A Word's bytes each hold as many entries as it has bytes. This swaps the two roles, by ever smaller blocks.
template <typename Word, int kBlock = sizeof(Word) / 2>
static Word transposed(Word word) {
  constexpr int kBits = 8 / sizeof(Word), kDistance = kBlock * (8 - kBits);
  constexpr Word kUpperRight = [] {
    Word mask = 0;
    for (size_t bit = 0; bit < 8 * sizeof(Word); ++bit)
      mask |= Word(!(bit / 8 & kBlock) && bit % 8 / kBits & kBlock) << bit;
    return mask;
  }();
  const Word change = (word ^ word >> kDistance) & kUpperRight;
  word ^= change | Word(change << kDistance);
  if constexpr (kBlock > 1) return transposed<Word, kBlock / 2>(word);
  return word;
}

template <typename Word, int kStride>
static void unstride_runs(uint8_t* data, size_t bytes) {
  constexpr int kWords = kStride / sizeof(Word);
  for (uint8_t* run = data; run < data + bytes; run += kStride) {
    Word words[kWords];
    std::memcpy(words, run, kStride);
#pragma omp simd
    for (int i = 0; i < kWords; ++i) words[i] = transposed(words[i]);
    for (size_t part = 0; part < sizeof(Word); ++part)
#pragma omp simd
      for (int i = 0; i < kWords; ++i) run[part * kWords + i] = words[i] >> 8 * part;
  }
}

void unstride(uint8_t* data, size_t bytes, int bits, int stride) {
  if (bits == 4 && stride == 8) return unstride_runs<uint16_t, 8>(data, bytes);
  if (bits == 4 && stride == 16) return unstride_runs<uint16_t, 16>(data, bytes);
  if (bits == 4 && stride == 32) return unstride_runs<uint16_t, 32>(data, bytes);
  if (bits == 4 && stride == 64) return unstride_runs<uint16_t, 64>(data, bytes);
  if (bits == 2 && stride == 4) return unstride_runs<uint32_t, 4>(data, bytes);
  if (bits == 2 && stride == 32) return unstride_runs<uint32_t, 32>(data, bytes);
  if (bits == 1 && stride == 32) return unstride_runs<uint64_t, 32>(data, bytes);
  throw std::invalid_argument("no GGUF type has this layout");
}

}  // namespace stoker
