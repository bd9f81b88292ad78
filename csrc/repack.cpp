#include "repack.h"

#include <cstring>
#include <stdexcept>

namespace stoker {

// A Word has a byte for each entry of an output byte. Constant sizes let the compiler vectorise.
template <typename Word, int kStride>
static void unstride_runs(uint8_t* data, size_t bytes) {
  constexpr int kCount = sizeof(Word), kBits = 8 / kCount, kWords = kStride / kCount;
  constexpr Word kMask = Word(~Word{0}) / 0xFF * ((1 << kBits) - 1);
  for (uint8_t* run = data; run < data + bytes; run += kStride) {
    Word words[kWords];
    std::memcpy(words, run, kStride);
    for (int part = 0; part < kCount; ++part)
#pragma omp simd
      for (int i = 0; i < kWords; ++i) {
        Word entries = (words[i] >> kBits * part) & kMask;
        for (int joined = 1; joined < kCount; joined *= 2) entries |= entries >> joined * (8 - kBits);
        run[part * kWords + i] = uint8_t(entries);
      }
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
