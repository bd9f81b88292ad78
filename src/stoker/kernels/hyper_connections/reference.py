"""The hyper-connection ops in plain PyTorch, as the reference for the tests and the start-up check."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from stoker.kernels.hyper_connections.ops import Blending


def blend(streams: Tensor, logits: Tensor, blending: Blending) -> tuple[Tensor, Tensor]:
    count, logits = streams.shape[1], logits * blending.scales + blending.biases
    read = ((logits[:, :count].sigmoid() + blending.eps)[..., None] * streams).sum(1)
    if logits.shape[1] == count:
        return read, logits.new_zeros(len(logits), 1 + count, count)
    mixing = logits[:, 2 * count :].unflatten(1, (count, count)).softmax(2) + blending.eps
    for axis in [1] + [2, 1] * (blending.rounds - 1):
        mixing /= mixing.sum(axis, keepdim=True) + blending.eps
    return read, torch.cat([2 * logits[:, None, count : 2 * count].sigmoid(), mixing], 1)


def squeeze(projected: Tensor, rank: int, count: int) -> tuple[Tensor, Tensor]:
    return silu(projected[:, :rank] / count), 2 * (projected[:, None, rank:] / count).sigmoid()


def gate(normed: Tensor, logits: Tensor) -> Tensor:
    return (normed * logits.sigmoid()).mean(1)


def update(streams: Tensor, out: Tensor, weights: Tensor) -> Tensor:
    kept = streams if weights.shape[1] == 1 else weights[:, 1:].mT @ streams
    return kept + weights[:, 0, :, None] * out[:, None]
