"""Tile sizes for the expert kernels, and tuning tables that choose them by token count. See docs/tuning.md."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from stoker.formats import ExpertLayout

# In steps of up to this many tokens, a token's logits are bitwise the same whatever else the step holds.
MAX_INVARIANT_TOKENS = 8
MAX_GEMV_TOKENS = 16  # up to this many tokens, few routes share an expert, so each route gets its own GEMV
# With fewer columns, a group's inputs land in lanes that are not adjacent, and Triton 3.6 sums those wrongly.
LEAST_QUANTISED_GEMV_COLS = 256
MOST_BLOCK_TOKENS = 192  # kMostBlockTokens in csrc/blocks.h


@dataclass(frozen=True)
class Tile:
    """The block that one program of a Triton matmul computes. A gated matmul takes `rows` rows of both gate and up."""

    tokens: int  # for experts, 1 selects the GEMV
    rows: int
    cols: int
    warps: int = 4
    stages: int = 3
    group: int = 1  # this many consecutive tiles of tokens read the same rows, which then come from L2
    vendor: tuple[tuple[str, int | str], ...] = ()  # options that only one vendor's compiler has, sorted
    is_skinny: bool = False  # selects the skinny GEMM, which only dense matrices have


@dataclass(frozen=True)
class Blocking:
    """The CPU's counterpart of a `Tile`. It mirrors Blocking in csrc/matmul.h, with the same defaults."""

    tokens: int = 96
    task_weights: int = 256 * 1024
    threads: int = 0  # 0 uses every thread


Part = Tile | Blocking
Choice = tuple[Part, ...]  # on a GPU, the tile for gate and up and the tile for down; on the CPU, one blocking


def is_gemv(choice: Choice) -> bool:
    return isinstance(choice[0], Tile) and choice[0].tokens == 1


@dataclass(frozen=True)
class Shape:
    """The sizes and formats of one layer's experts."""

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
    """The device that a table is tuned for."""

    name: str
    has_tiles: bool  # true for a GPU; the CPU has blockings instead


class Table:
    """Maps token counts to tuned choices. `at(tokens)` returns the choice for a step of any size."""

    def __init__(self, entries: Mapping[int, Choice]) -> None:
        self.entries = dict(sorted(entries.items()))
        self.at = cache(self._nearest)

    def _nearest(self, tokens: int) -> Choice | None:
        """Returns the entry nearest to `tokens`, or None to use the default tiles. A tie goes to the smaller count."""
        counts = [count for count, choice in self.entries.items() if _serves(count, choice, tokens)]
        return self.entries[min(counts, key=lambda count: abs(count - tokens))] if counts else None

    def with_invariant_tokens(self) -> "Table":
        """Returns a table in which all steps of up to `MAX_INVARIANT_TOKENS` have the choice of a single token."""
        larger = {count: choice for count, choice in self.entries.items() if count > MAX_INVARIANT_TOKENS}
        return Table(larger | ({1: single, MAX_INVARIANT_TOKENS: single} if (single := self.at(1)) else {}))

    def edges(self) -> set[int]:
        """Returns the token counts on both sides of every change of choice. Warm-up runs a step of each such size."""
        lasts = {*range(1, MAX_GEMV_TOKENS + 1), *((low + high) // 2 for low, high in pairwise(self.entries))}
        return {tokens for last in lasts if self.at(last) != self.at(last + 1) for tokens in (last, last + 1)}


def _serves(count: int, choice: Choice, tokens: int) -> bool:
    """Says whether the entry for `count` may serve `tokens`. The GEMM replaces the GEMV only where it was tuned."""
    if isinstance(choice[0], Blocking):
        return True
    return tokens <= MAX_GEMV_TOKENS if is_gemv(choice) else tokens >= min(count, MAX_GEMV_TOKENS + 1)
