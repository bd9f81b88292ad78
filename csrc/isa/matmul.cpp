// One instruction set's arithmetic on weights.
#include "format_bf16.h"
#include "format_nvfp4.h"

namespace stoker {

extern const MatmulKernels STOKER_MATMUL = {{kernels_of<Bf16>(), kernels_of<Nvfp4>()}};

}  // namespace stoker
