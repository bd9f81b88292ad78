// One instruction set's table of kernels. CMakeLists.txt builds this folder's sources once for each.
#include "attend.h"
#include "delta_head.h"

#define STOKER_QUOTE(name) #name
#define STOKER_NAME(name) STOKER_QUOTE(name)

namespace stoker {

extern const MatmulKernels STOKER_MATMUL;
extern const Isa STOKER_ISA = {STOKER_NAME(STOKER_ISA), STOKER_MATMUL, attend, delta_head};

}  // namespace stoker
