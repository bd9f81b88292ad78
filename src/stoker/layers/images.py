"""What a step does for the images in it, in PyTorch around the kernels that text uses. Such a step is never a graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.kernels.latent.ops import NormRope
from stoker.kernels.latent.reference import read_entries
from stoker.kernels.ops import KvPages, QkNorm, Rotary


class ImageRun(NamedTuple):
    """Neighbouring tokens of a step that stand for an image, or for a part of one."""

    first: int  # among the step's tokens
    embeddings: Tensor
    row: int  # its sequence's state row
    position: int  # of its first token

    @property
    def tokens(self) -> slice:
        return slice(self.first, self.first + len(self.embeddings))


@dataclass(frozen=True)
class AxisOffsets:
    """M-RoPE gives a token three positions, and each frequency follows one of them. The kernels take only one.

    Rotations add up, so a head is first rotated here by the difference. Its norm must come before either rotation,
    so that is applied here too, and the kernel is given none.
    """

    tokens: Tensor  # [T, 3]: each position minus the batch's RoPE position
    entries: Tensor  # [T, 3]: the same for the first token of the compressed KV entry that a token completes
    sections: Sequence[int]

    def apply_to_qkv(self, qkv: Tensor, kv: KvPages, norm: QkNorm, rotary: Rotary) -> None:
        assert norm.per_head and norm.v is None
        heads = qkv.unflatten(1, (-1, kv.dim))
        self._apply(heads[:, : -2 * kv.heads], norm.q, norm.eps, rotary, self.tokens)
        self._apply(heads[:, -2 * kv.heads : -kv.heads], norm.k, norm.eps, rotary, self.tokens)

    def apply(self, heads: Tensor, transform: NormRope, *, of_entries: bool = False) -> NormRope:
        """Changes `heads` in place, and returns what is left of the transform for the kernel."""
        assert transform.weight is not None and transform.rotary and not (transform.first or transform.interleaved)
        self._apply(
            heads, transform.weight, transform.eps, transform.rotary, self.entries if of_entries else self.tokens
        )
        return replace(transform, normed=0, weight=None)

    def _apply(self, heads: Tensor, weight: Tensor, eps: float, rotary: Rotary, offsets: Tensor) -> None:
        pairs = len(rotary.inverse_frequencies)
        positions = offsets[:, :1].repeat(1, pairs)
        for axis in (1, 2):  # the axes take turns, until a section is used up
            positions[:, axis : 3 * self.sections[axis] : 3] = offsets[:, axis, None]
        angles = (positions * rotary.inverse_frequencies)[:, None]
        cos, sin = angles.cos(), angles.sin()
        heads.mul_(torch.rsqrt(torch.linalg.vector_norm(heads, dim=-1, keepdim=True) ** 2 / heads.shape[-1] + eps))
        a, b = heads.mul_(weight)[..., :pairs], heads[..., pairs : 2 * pairs]
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin


@dataclass(frozen=True)
class StepImages:
    runs: Sequence[ImageRun]
    offsets: AxisOffsets | None
    is_bidirectional: bool

    def place(self, embeddings: Tensor) -> None:
        for run in self.runs:
            embeddings[run.tokens] = run.embeddings

    def attend_both_ways(self, queries: Tensor, kv: KvPages, scale: float, out: Tensor) -> None:
        """Replaces the images' rows of `out`. A token sees its window, and all the rest of its image."""
        group, heads = queries.shape[1] // kv.heads, out.view(queries.shape)
        for run in self.runs:
            end = run.position + len(run.embeddings)
            window = kv.window or end
            seen = torch.arange(max(0, run.position - window + 1), end, device=out.device)
            is_too_old = seen[-len(run.embeddings) :, None] - seen >= window
            for head in range(kv.heads):
                own = slice(head * group, (head + 1) * group)
                keys, values = (read_entries(kv, run.row, seen, index) for index in (head, kv.heads + head))
                scores = (queries[run.tokens, own].float() @ keys.T).mul_(scale)
                heads[run.tokens, own] = scores.masked_fill_(is_too_old[:, None], -torch.inf).softmax(-1) @ values
