"""Decides which part of a model each tensor-parallel rank holds. Every rank computes the same split by itself."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from stoker.errors import StokerError
from stoker.formats import ExpertLayout
from stoker.formats.base import round_up
from stoker.formats.record import ROW_MULTIPLE
from stoker.kernels.tables import Shape


class SplitError(StokerError):
    """The model cannot be split over this many ranks. The message is a clause, which `describe` puts in a sentence."""


@dataclass(frozen=True)
class ExpertShare:
    """The part of a layer's experts that one rank holds.

    The ranks form `expert_groups` groups, and group g holds experts g, g + expert_groups, and so on. Each rank in a
    group holds the range `width` of those experts' intermediate size.
    """

    width: range
    expert_group: int = 0
    expert_groups: int = 1

    def of(self, whole: Shape) -> Shape:
        """Returns the shape that this rank's kernels see. Its top_k is the group's mean share of a token's routes."""
        layout = replace(whole.layout, width=len(self.width))
        return Shape(layout, whole.experts // self.expert_groups, max(1, whole.top_k // self.expert_groups))


@dataclass(frozen=True)
class Shard:
    """One tensor-parallel rank. In its methods, `what` names the dimension for a `SplitError`."""

    rank: int = 0
    ranks: int = 1

    def span(self, size: int, unit: int, what: str) -> range:
        """Returns this rank's part of range(size), cut at multiples of `unit`. Parts differ by at most one unit."""
        units = -(-size // unit)
        if units < self.ranks:
            raise SplitError(f"{what} of {size} has fewer than {self.ranks} parts of {unit}")
        return range(units * self.rank // self.ranks * unit, min(size, units * (self.rank + 1) // self.ranks * unit))

    def even_span(self, size: int, what: str) -> range:
        """Returns this rank's part of range(size), where every part but the last has the length `longest(size)`."""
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
        """Returns the KV heads for this rank. With fewer heads than ranks, neighbouring ranks each hold a copy."""
        if self.ranks % count:
            return self.heads(count, what)
        return range(first := count * self.rank // self.ranks, first + 1)

    def experts(self, layout: ExpertLayout, count: int, layer: int, groups: int | None = None) -> ExpertShare:
        """Splits each expert over as many ranks as its format allows, and deals experts out to such groups.

        Where the split is uneven, the larger parts move on by one rank from each layer to the next. `groups` fixes
        the number of groups.
        """
        unit = layout.width if layout.down.ordered else max(layout.down.col_multiple, ROW_MULTIPLE)
        parts = max(n for n in range(1, self.ranks + 1) if self.ranks % n == 0 and n <= -(-layout.width // unit))
        parts = self.ranks // groups if groups else parts
        expert_group, part = divmod(self.rank, parts)
        if count % (expert_groups := self.ranks // parts):
            raise SplitError(f"its {count} experts cannot be dealt out to {expert_groups} groups of ranks")
        return ExpertShare(
            Shard((part + layer) % parts, parts).span(layout.width, unit, "a width"), expert_group, expert_groups
        )


WHOLE = Shard()


def entries_of(heads: Iterable[int], dim: int, first: int = 0) -> tuple[int, ...]:
    """Returns the row or column indices of these heads, where head 0 starts at `first`."""
    return tuple(entry for head in heads for entry in range(first + head * dim, first + (head + 1) * dim))


def is_whole(entries: Sequence[int] | None, size: int) -> bool:
    return entries is None or (len(entries) == size and all(map(int.__eq__, entries, range(size))))
