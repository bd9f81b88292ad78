// One instruction set's table of kernels. CMakeLists.txt builds this folder's sources once for each.
#include "attend_few.h"
#include "attend_many.h"
#include "delta_head.h"

#define STOKER_QUOTE(name) #name
#define STOKER_NAME(name) STOKER_QUOTE(name)

namespace stoker {
namespace {

void attend(const AttentionTile& tile, const PartialSoftmax& result, float* scratch) {
  if ((tile.decode || tile.tokens == 1) && tile.dim % kLanes == 0) return FewTokens(tile, result, scratch).run();
  ManyTokens(tile, scratch).run(result);
}

}  // namespace

extern const MatmulKernels STOKER_MATMUL;
extern const Isa STOKER_ISA = {STOKER_NAME(STOKER_ISA), STOKER_MATMUL, STOKER_MATMUL, attend, delta_head};

}  // namespace stoker
