// One instruction set's table of kernels. CMakeLists.txt builds this file once for each.
#include "attend.h"
#include "format_bf16.h"
#include "format_nvfp4.h"

#define STOKER_QUOTE(name) #name
#define STOKER_NAME(name) STOKER_QUOTE(name)

namespace stoker {

static void swiglu(const float* gate, const float* up, float scale, int count, bf16* out) {
  float product[kBlockRows];
  for (int i = 0; i < count; i += kLanes) {
    const F32 g = load<F32>(gate + i) * scale;
    store(product + i, g / (1.f + exp(-g)) * load<F32>(up + i) * scale);
  }
  for (int i = 0; i < count; ++i) out[i] = to_bf16(product[i]);
}

extern const Isa STOKER_ISA = {STOKER_NAME(STOKER_ISA), {kernels_of<Bf16>(), kernels_of<Nvfp4>()}, swiglu, attend};

}  // namespace stoker
