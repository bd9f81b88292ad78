#include "isa.h"

#include <vector>

namespace stoker {

extern const Isa portable, avx2, avx512;

static std::vector<const Isa*> detect() {
  std::vector<const Isa*> found;
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni") &&
        __builtin_cpu_supports("avx512bf16"))
      found.push_back(&avx512);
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
