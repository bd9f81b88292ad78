"""How the expert kernels cut up their work, and tables of that by token count. docs/tuning.md describes them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from stoker.formats import ExpertLayout

MAX_GEMV_TOKENS = 16  # up to here, few routes share an expert, and each gets its own GEMV
# Below this, a group's inputs land in lanes that are not neighbours, and Triton 3.6 sums those wrongly.
LEAST_QUANTISED_GEMV_COLS = 256
MOST_BLOCK_TOKENS = 192  # kMostBlockTokens in csrc/blocks.h


@dataclass(frozen=True)
class Tile:
    """What one program of a Triton kernel computes. A gated one has `rows` of the gate and as many of the up matrix."""

    tokens: int  # 1 is the GEMV
    rows: int
    cols: int
    warps: int = 4
    stages: int = 3
    group: int = 1  # this many tiles of tokens take the same rows in turn, which then come from L2
    vendor: tuple[tuple[str, int | str], ...] = ()  # options that only one vendor's compiler has, sorted


@dataclass(frozen=True)
class Blocking:
    """Blocking in csrc/matmul.h, with its defaults."""

    tokens: int = 96
    task_weights: int = 256 * 1024
    threads: int = 0  # all


Part = Tile | Blocking
Choice = tuple[Part, ...]  # a GPU's tiles for gate and up and for down, or the CPU's one blocking


def is_gemv(choice: Choice) -> bool:
    return isinstance(choice[0], Tile) and choice[0].tokens == 1


@dataclass(frozen=True)
class Shape:
    """A layer's experts."""

    layout: ExpertLayout
    experts: int
    top_k: int

    @property
    def format_name(self) -> str:
        names = [fmt.name for fmt in (self.layout.gate, self.layout.up, self.layout.down)]
        return names[0] if len(set(names)) == 1 else "+".join(names)

    def __str__(self) -> str:
        sizes = f"hidden size {self.layout.hidden}, width {self.layout.width}"
        return f"{self.experts} experts, top-{self.top_k}, {sizes}, {self.format_name}"


@dataclass(frozen=True)
class Target:
    """What a table is made for."""

    name: str
    has_tiles: bool  # and not the CPU's blocking


class Table:
    def __init__(self, entries: Mapping[int, Choice]) -> None:
        self.entries = dict(sorted(entries.items()))
        self.at = cache(self._nearest)

    def _nearest(self, tokens: int) -> Choice | None:
        """None leaves it to the heuristic. Of two that are as near, the smaller count wins."""
        counts = [count for count, choice in self.entries.items() if _serves(count, choice, tokens)]
        return self.entries[min(counts, key=lambda count: abs(count - tokens))] if counts else None

    def edges(self) -> set[int]:
        """The token counts on both sides of every change of choice."""
        lasts = {*range(1, MAX_GEMV_TOKENS + 1), *((low + high) // 2 for low, high in pairwise(self.entries))}
        return {tokens for last in lasts if self.at(last) != self.at(last + 1) for tokens in (last, last + 1)}


def _serves(count: int, choice: Choice, tokens: int) -> bool:
    """The GEMM takes over from the GEMV early only where it was measured to win."""
    if isinstance(choice[0], Blocking):
        return True
    return tokens <= MAX_GEMV_TOKENS if is_gemv(choice) else tokens >= min(count, MAX_GEMV_TOKENS + 1)
