"""The tiles that the search may try on each vendor's device, without those that are not worth compiling."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product

from stoker.formats import Format
from stoker.formats.base import CHUNK_COLS
from stoker.formats.field import FLOAT_KINDS
from stoker.kernels.tables import LEAST_QUANTISED_GEMV_COLS, Blocking, Shape, Tile

GATE_UP, DOWN = range(2)

_BUSY = 4  # routing is skewed, so a busy expert gets this many times the mean number of tokens
_LANES = 32  # threads in a warp
_MOST_SUMS = 256  # accumulators that fit in one thread's registers
_GEMV_WEIGHTS = range(8, 257)  # how many weights one thread of the GEMV may hold


@dataclass(frozen=True)
class TileSpace:
    """The values to try for each of `Tile`'s fields."""

    tokens: tuple[int, ...]
    rows: tuple[int, ...]
    cols: tuple[int, ...]
    warps: tuple[int, ...]
    stages: tuple[int, ...]
    groups: tuple[int, ...]
    vendor: Mapping[str, tuple[int | str, ...]] = field(default_factory=dict)
    most_sums: int = _MOST_SUMS

    def tiles(self) -> list[Tile]:
        keys = sorted(self.vendor)
        options = [tuple(zip(keys, values, strict=True)) for values in product(*(self.vendor[key] for key in keys))]
        axes = self.tokens, self.rows, self.cols, self.warps, self.stages, self.groups, options
        return [Tile(*values) for values in product(*axes)]


def _powers(least: int, most: int) -> tuple[int, ...]:
    return tuple(1 << power for power in range(least.bit_length() - 1, most.bit_length()))


_SIDES = _powers(16, 256)
_WAVES, _GRF = {"waves_per_eu": (0, 1, 2, 4)}, {"grf_mode": ("256",)}
_MATRIX_CORES = {"matrix_instr_nonkdim": (16, 32), "kpack": (1, 2)}

GEMM_SPACES = {
    "nvidia": TileSpace(_powers(16, 256), _powers(32, 256), _powers(64, 256), (4, 8), (2, 3, 4, 5), (1, 8)),
    "amd": TileSpace(_SIDES, _SIDES, _SIDES, _powers(1, 8), (2,), (1, 4, 8, 16, 32), _WAVES | _MATRIX_CORES),
    "intel": TileSpace(_powers(16, 256), (64, 128), (32, 64), (4, 8, 16), (3, 4), (1, 8, 16), _GRF, most_sums=512),
}
GEMV_SPACES = {
    "nvidia": TileSpace((1,), _powers(1, 64), _powers(64, 4096), _powers(2, 8), (3,), (1,)),
    "amd": TileSpace((1,), _powers(1, 64), _powers(64, 4096), _powers(1, 8), (3,), (1,), _WAVES),
    "intel": TileSpace((1,), _powers(1, 64), _powers(64, 4096), _powers(4, 16), (3,), (1,), _GRF),
}


def least_shared_bytes(tile: Tile, fmt: Format, gated: bool) -> int:
    """Returns a lower bound on a tile's shared memory: the inputs and codes in its pipeline."""
    codes = (1 + gated) * tile.rows * tile.cols * fmt.codes.bits // fmt.codes.cols // 8
    return max(1, tile.stages - 1) * (2 * tile.tokens * tile.cols + codes)


def gemm_tiles(vendor: str, shape: Shape, tokens: int, which: int, shared_bytes: int) -> list[Tile]:
    space, (fmt, rows, cols) = GEMM_SPACES[vendor], _matrix(shape, which)
    mean = tokens * shape.top_k / shape.experts
    matrices = 2 if which == GATE_UP else 1
    return [
        tile
        for tile in space.tiles()
        if _within(tile.tokens, min(tokens, _BUSY * mean), space.tokens)
        and _within(tile.rows, rows, space.rows)
        and _within(tile.cols, cols, space.cols)
        and _within(tile.group, mean / tile.tokens, space.groups)
        and tile.cols >= min(fmt.col_multiple, CHUNK_COLS)
        and matrices * tile.rows * tile.tokens <= space.most_sums * _LANES * tile.warps
        and least_shared_bytes(tile, fmt, which == GATE_UP) <= shared_bytes
        and int(dict(tile.vendor).get("matrix_instr_nonkdim", 0)) <= min(tile.tokens, tile.rows)
    ]


def gemv_tiles(vendor: str, shape: Shape, which: int) -> list[Tile]:
    space, (fmt, rows, cols) = GEMV_SPACES[vendor], _matrix(shape, which)
    matrices = 2 if which == GATE_UP else 1
    widths = [n for n in space.cols if fmt.codes.kind in FLOAT_KINDS or n >= LEAST_QUANTISED_GEMV_COLS]
    return [
        tile
        for tile in space.tiles()
        if tile.cols in widths
        and _within(tile.rows, rows, space.rows)
        and _within(tile.cols, cols, tuple(widths))
        and tile.cols >= min(cols // 8, 512)
        and matrices * tile.rows * tile.cols // (_LANES * tile.warps) in _GEMV_WEIGHTS
    ]


def blockings(tokens: int, threads: int) -> list[Blocking]:
    """Returns the CPU's candidates. Blocks that hold all the tokens behave alike, so only one is kept, by preference
    the default.
    """
    default = Blocking()
    sizes = (16, 32, 48, default.tokens, 192)
    blocks = [size for size in sizes if size < tokens or size == default.tokens or default.tokens < min(size, tokens)]
    fewer = sorted({threads * quarters // 4 for quarters in (1, 2, 3)} | {0})
    task_weights = [default.task_weights * 4**n // 16 for n in range(5)]
    return [Blocking(*values) for values in product(blocks, task_weights, fewer)]


def _matrix(shape: Shape, which: int) -> tuple[Format, int, int]:
    layout = shape.layout
    return (
        (layout.gate, layout.width, layout.hidden) if which == GATE_UP else (layout.down, layout.hidden, layout.width)
    )


def _within(value: int, needed: float, values: tuple[int, ...]) -> bool:
    """Whether `value` is at most the smallest of `values` that covers `needed`. The smallest value always passes."""
    return value <= next((size for size in values if size >= needed), values[-1])
