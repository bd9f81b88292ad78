"""The n-gram ops on the CPU. A model has only one or two n-gram blocks, so they run the PyTorch references."""

from torch import Tensor

from stoker.kernels.interface import Kernels
from stoker.kernels.ngrams import reference
from stoker.kernels.ngrams.ops import Hashing, Injection
from stoker.kernels.ops import Batch


class CpuNgramOps:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def find_rows(self, batch: Batch, recent: Tensor, hashing: Hashing) -> tuple[Tensor, Tensor]:
        outs = recent.new_empty(len(batch.ids), 1), batch.ids.new_empty(len(batch.ids), len(hashing.sizes))
        self._kernels.in_torch(lambda: list(map(Tensor.copy_, outs, reference.find_rows(batch, recent, hashing))))
        return outs

    def inject(self, streams: Tensor, projected: Tensor, batch: Batch, recent: Tensor, injection: Injection) -> Tensor:
        inputs = streams.new_empty(len(streams), recent.shape[2])
        self._kernels.in_torch(lambda: inputs.copy_(reference.inject(streams, projected, batch, recent, injection)))
        return inputs
