"""The hyper-connection ops on the CPU. This module only passes arguments to `csrc/hyper_connections.cpp`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stoker.formats import Matrix
from stoker.kernels.hyper_connections.ops import Blending


class CpuHyperConnectionOps:
    def __init__(self, call: Callable[..., None]) -> None:
        self._call = call

    def blend(self, streams: Tensor, logits: Tensor, blending: Blending) -> tuple[Tensor, Tensor]:
        tokens, count, hidden = streams.shape
        outs = streams.new_empty(tokens, hidden), streams.new_empty(tokens, 1 + count, count)
        rule = blending.scales, blending.biases, blending.rounds, blending.eps
        self._call("blend_streams", streams, logits, logits.shape[1], *rule, *outs, *streams.shape)
        return outs

    def squeeze(self, projected: Tensor, rank: int, count: int) -> tuple[Tensor, Tensor]:
        tokens, width = projected.shape
        outs = torch.empty(tokens, rank, dtype=torch.bfloat16), projected.new_empty(tokens, 1, width - rank)
        self._call("squeeze_streams", projected, *outs, tokens, width, rank, count)
        return outs

    def gate(self, normed: Tensor, logits: Tensor) -> Tensor:
        out = normed.new_empty(len(normed), normed.shape[2])
        self._call("gate_streams", normed, logits, out, *normed.shape)
        return out

    def mix_token(self, streams: Tensor, norm: Tensor, eps: float, matrices: Sequence[Matrix]) -> None:
        """Returns None, because fusing saves only launches, which cost nothing in a captured CPU step."""

    def update(self, streams: Tensor, out: Tensor, weights: Tensor) -> None:
        self._call("update_streams", streams, out, weights, weights.shape[1], *streams.shape)
