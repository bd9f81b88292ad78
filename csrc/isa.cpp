#include "isa.h"

#include <vector>

#ifdef STOKER_AMX
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace stoker {

extern const Isa portable, avx2, avx512;

#ifdef STOKER_AMX
extern const MatmulKernels amx_matmul;

// Linux allows the AMX tile registers only to a process that asks for them, and may refuse.
static bool may_use_tiles() {
  constexpr unsigned kBf16AndTiles = 1 << 22 | 1 << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kBf16AndTiles) == kBf16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

static std::vector<const Isa*> detect() {
  std::vector<const Isa*> found;
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni") &&
        __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi") &&
        __builtin_cpu_supports("gfni")) {
#ifdef STOKER_AMX
      static const Isa amx = {"amx", amx_matmul, avx512.matmul, avx512.attend, avx512.delta_head};
      if (may_use_tiles()) found.push_back(&amx);
#endif
      found.push_back(&avx512);
    }
    found.push_back(&avx2);
  }
#endif
  found.push_back(&portable);
  found.push_back(nullptr);
  return found;
}

const Isa* const* supported_isas() {
  static const std::vector<const Isa*> isas = detect();
  return isas.data();
}

}  // namespace stoker
