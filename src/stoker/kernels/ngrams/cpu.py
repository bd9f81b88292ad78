"""The n-gram ops on the CPU. A model has one or two such blocks, so they are left to their twins."""

from torch import Tensor

from stoker.kernels.ngrams import twins
from stoker.kernels.ngrams.ops import Hashing, Intake
from stoker.kernels.ops import Batch, Kernels


class CpuNgrams:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def find_rows(self, batch: Batch, recent: Tensor, how: Hashing) -> tuple[Tensor, Tensor]:
        outs = recent.new_empty(len(batch.ids), 1), batch.ids.new_empty(len(batch.ids), len(how.sizes))
        self._kernels.in_torch(lambda: list(map(Tensor.copy_, outs, twins.find_rows(batch, recent, how))))
        return outs

    def take_in(self, streams: Tensor, projected: Tensor, batch: Batch, recent: Tensor, how: Intake) -> Tensor:
        inputs = streams.new_empty(len(streams), recent.shape[2])
        self._kernels.in_torch(lambda: inputs.copy_(twins.take_in(streams, projected, batch, recent, how)))
        return inputs
