#include "ops.h"

namespace stoker {

void read_memory(Cpu& cpu, const uint8_t* memory, int64_t bytes) {
  constexpr int kLine = 64, kRuns = 4;  // one sequential read leaves a core's hardware prefetchers short of work
  constexpr int64_t kTaskBytes = 1 << 20, kAhead = 2048;
  cpu.pool.run((bytes + kTaskBytes - 1) / kTaskBytes, [&](int task, int) {
    const uint8_t* first = memory + task * kTaskBytes;
    const int64_t length = lesser(kTaskBytes, bytes - task * kTaskBytes) / kRuns;
    for (int64_t at = 0; at < length; at += kLine)
      for (int run = 0; run < kRuns; ++run) {
        const uint8_t* line = first + run * length + at;
        prefetch(line + kAhead);  // the expert kernels prefetch too, and would otherwise beat this ceiling
        (void)*static_cast<const volatile uint8_t*>(line);
      }
  });
}

}  // namespace stoker
