#include "ops.h"

namespace stoker {

void read_memory(Cpu& cpu, const uint8_t* memory, int64_t bytes) {
  constexpr int kLine = 64, kStreams = 4;  // one stream leaves a core's prefetchers short of work
  constexpr int64_t kTaskBytes = 2 << 20;
  cpu.pool.run((bytes + kTaskBytes - 1) / kTaskBytes, [&](int task, int) {
    const volatile uint8_t* first = memory + task * kTaskBytes;
    const int64_t length = lesser(kTaskBytes, bytes - task * kTaskBytes) / kStreams;
    for (int64_t at = 0; at < length; at += kLine)
      for (int stream = 0; stream < kStreams; ++stream) (void)first[stream * length + at];
  });
}

}  // namespace stoker
