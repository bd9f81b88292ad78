"""Which part of a model one of several tensor-parallel ranks holds. Every rank works that out alike."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from stoker.errors import StokerError
from stoker.formats import ExpertLayout
from stoker.formats.base import round_up
from stoker.formats.record import ROW_MULTIPLE
from stoker.kernels.tables import Shape


class SplitError(StokerError):
    """So many ranks cannot share this model. The message ends a sentence."""


@dataclass(frozen=True)
class ExpertShare:
    """These columns of the width, of every `expert_groups`-th expert from `expert_group` on."""

    width: range
    expert_group: int = 0
    expert_groups: int = 1

    def of(self, whole: Shape) -> Shape:
        """What the rank's kernels meet. Of a token's routes, that is its group's on average."""
        layout = replace(whole.layout, width=len(self.width))
        return Shape(layout, whole.experts // self.expert_groups, max(1, whole.top_k // self.expert_groups))


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    ranks: int = 1

    def span(self, size: int, unit: int, what: str) -> range:
        """Whole units, but for the last. Shares differ by one unit at most."""
        units = -(-size // unit)
        if units < self.ranks:
            raise SplitError(f"{what} of {size} has fewer than {self.ranks} parts of {unit}")
        return range(units * self.rank // self.ranks * unit, min(size, units * (self.rank + 1) // self.ranks * unit))

    def even_span(self, size: int, what: str) -> range:
        """As long as `longest`, but for the last rank's."""
        if size <= (self.ranks - 1) * (longest := self.longest(size)):
            raise SplitError(f"{what} of {size} leaves nothing for the last rank")
        return range(self.rank * longest, min(size, (self.rank + 1) * longest))

    def longest(self, size: int) -> int:
        return round_up(-(-size // self.ranks), ROW_MULTIPLE)

    def heads(self, count: int, what: str) -> range:
        if count % self.ranks:
            raise SplitError(f"its {count} {what} do not divide by {self.ranks}")
        return range(count * self.rank // self.ranks, count * (self.rank + 1) // self.ranks)

    def shared_heads(self, count: int, what: str) -> range:
        """Those that serve this rank's `heads`. Where there are too few, neighbouring ranks each have a copy."""
        if self.ranks % count:
            return self.heads(count, what)
        return range(first := count * self.rank // self.ranks, first + 1)

    def experts(self, layout: ExpertLayout, count: int, layer: int) -> ExpertShare:
        """Every expert is cut for as many ranks as its format allows, and groups of so many take experts in turn.

        Where the cut is uneven, the larger parts move on by one rank from each layer to the next.
        """
        unit = layout.width if layout.down.ordered else max(layout.down.col_multiple, ROW_MULTIPLE)
        parts = max(n for n in range(1, self.ranks + 1) if self.ranks % n == 0 and n <= -(-layout.width // unit))
        expert_group, part = divmod(self.rank, parts)
        if count % (expert_groups := self.ranks // parts):
            raise SplitError(f"its {count} experts cannot be dealt out to {expert_groups} groups of ranks")
        return ExpertShare(
            Shard((part + layer) % parts, parts).span(layout.width, unit, "a width"), expert_group, expert_groups
        )


WHOLE = Shard()


def entries_of(heads: Iterable[int], dim: int, first: int = 0) -> tuple[int, ...]:
    """The rows or columns of these heads, where head 0 starts at `first`."""
    return tuple(entry for head in heads for entry in range(first + head * dim, first + (head + 1) * dim))


def is_whole(entries: Sequence[int] | None, size: int) -> bool:
    return entries is None or (len(entries) == size and all(map(int.__eq__, entries, range(size))))
