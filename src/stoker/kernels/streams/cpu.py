"""The stream ops on the CPU, where they run their twins."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stoker.kernels.ops import Kernels
from stoker.kernels.streams import twins
from stoker.kernels.streams.ops import Blending


class CpuStreams:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def blend(self, streams: Tensor, logits: Tensor, how: Blending) -> tuple[Tensor, Tensor]:
        tokens, count, hidden = streams.shape
        outs = streams.new_empty(tokens, hidden), streams.new_empty(tokens, 1 + count, count)
        self._fill(outs, lambda: twins.blend(streams, logits, how))
        return outs

    def squeeze(self, projected: Tensor, rank: int, count: int) -> tuple[Tensor, Tensor]:
        tokens, width = projected.shape
        outs = torch.empty(tokens, rank, dtype=torch.bfloat16), projected.new_empty(tokens, 1, width - rank)
        self._fill(outs, lambda: twins.squeeze(projected, rank, count))
        return outs

    def gate(self, normed: Tensor, logits: Tensor) -> Tensor:
        out = normed.new_empty(len(normed), normed.shape[2])
        self._fill([out], lambda: [twins.gate(normed, logits)])
        return out

    def update(self, streams: Tensor, out: Tensor, weights: Tensor) -> None:
        self._fill([streams], lambda: [twins.update(streams, out, weights)])

    def _fill(self, outs: Sequence[Tensor], twin: Callable[[], Sequence[Tensor]]) -> None:
        self._kernels.in_torch(lambda: [out.copy_(result) for out, result in zip(outs, twin(), strict=True)])
