"""Combines the partial results of tensor-parallel ranks. With one rank, nothing here launches a kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from stoker.formats import Matrix
from stoker.hardware.collectives import NO_COLLECTIVES, Collectives
from stoker.kernels.interface import Kernels

_MOST_EXACT_TOKENS = 64  # with more, bandwidth costs more than latency, so sums are exchanged in BF16


@dataclass(frozen=True)
class Ranks:
    kernels: Kernels
    count: int = 1
    collectives: Collectives = NO_COLLECTIVES

    @property
    def is_alone(self) -> bool:
        return self.count == 1 and self.collectives is NO_COLLECTIVES

    def add_up(self, part: Tensor, *, exact: bool = False) -> Tensor:
        """All-reduces `part`, [..., T, N] in float32, in place."""
        if self.is_alone:
            return part
        if exact or part.shape[-2] <= _MOST_EXACT_TOKENS:
            self.kernels.in_torch(lambda: self.collectives.all_reduce(part))
            return part
        narrow = torch.empty_like(part, dtype=torch.bfloat16)

        def add_narrow() -> None:
            self.collectives.all_reduce(narrow.copy_(part))
            part.copy_(narrow)

        self.kernels.in_torch(add_narrow)
        return part

    @contextmanager
    def adding_to(self, residual: Tensor) -> Iterator[Tensor]:
        """Yields a tensor to add this rank's output to. After the block, every rank's `residual` has gained the sum."""
        if self.is_alone:
            yield residual
            return
        part = torch.empty_like(residual)
        self.kernels.in_torch(part.zero_)
        yield part
        self.add_up(part)
        self.kernels.in_torch(lambda: residual.add_(part))

    def side_by_side(self, own: Tensor) -> Tensor:
        """All-gathers each rank's [T, N] into [T, ranks * N]."""
        parts, whole = own.new_zeros(self.count, *own.shape), own.new_empty(len(own), self.count, own.shape[1])

        def gather() -> None:
            self.collectives.all_gather(own, parts)
            whole.copy_(parts.transpose(0, 1))

        self.kernels.in_torch(gather)
        return whole.flatten(1)

    def embed(self, table: Matrix, own: range, period: int, ids: Tensor, scale: float) -> Tensor:
        """Works as `Kernels.embed` does, on a sharded table: of every `period` rows, this rank holds `own`."""
        if self.is_alone:
            return self.kernels.embed(table, ids, scale)
        local_ids, is_own = torch.empty_like(ids), torch.empty_like(ids, dtype=torch.bool)

        def find_local_ids() -> None:
            within = ids % period - own.start
            is_own.copy_((within >= 0) & (within < len(own)))
            local_ids.copy_((ids // period * len(own) + within) * is_own)

        self.kernels.in_torch(find_local_ids)
        rows = self.kernels.embed(table, local_ids, scale)
        self.kernels.in_torch(lambda: rows.mul_(is_own[:, None]))
        return self.add_up(rows)
