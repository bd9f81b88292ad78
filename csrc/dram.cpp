#include "ops.h"

namespace stoker {

void read_memory(Cpu& cpu, const uint8_t* memory, int64_t bytes) {
  constexpr int kLine = 64, kStreams = 4;  // one stream leaves a core's prefetchers short of work
  constexpr int64_t kTaskBytes = 1 << 20, kAhead = 2048;
  cpu.pool.run((bytes + kTaskBytes - 1) / kTaskBytes, [&](int task, int) {
    const uint8_t* first = memory + task * kTaskBytes;
    const int64_t length = lesser(kTaskBytes, bytes - task * kTaskBytes) / kStreams;
    for (int64_t at = 0; at < length; at += kLine)
      for (int stream = 0; stream < kStreams; ++stream) {
        const uint8_t* line = first + stream * length + at;
        prefetch(line + kAhead);  // as the expert kernels do, or they would outrun their ceiling
        (void)*static_cast<const volatile uint8_t*>(line);
      }
  });
}

}  // namespace stoker
