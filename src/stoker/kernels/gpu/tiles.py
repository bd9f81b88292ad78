"""Default tiles for the matrix kernels. They depend on shapes alone, never on where an expert happens to be."""

from dataclasses import replace
from functools import cache

import triton
from triton import cdiv, knobs, next_power_of_2
from triton.language.target_info import cuda_capability_geq, is_cuda, is_hip

from stoker.formats import ExpertLayout
from stoker.formats.base import CHUNK_COLS
from stoker.formats.field import Kind
from stoker.kernels.gpu.pairs import decodes_in_pairs
from stoker.kernels.gpu.views import View, expert_views
from stoker.kernels.tables import LEAST_QUANTISED_GEMV_COLS, MAX_INVARIANT_TOKENS, Tile


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(next_power_of_2(value), high))


def expert_tiles(layout: ExpertLayout, routes: int, experts: int | None) -> tuple[Tile, Tile]:
    """Returns the tiles for gate and up and for down: the GEMM's if `experts` is given, and else the GEMV's."""
    gate, _, down = expert_views(layout)
    if experts is None:
        return gemv_tile(gate, True), gemv_tile(down, False)
    typical = next_power_of_2(cdiv(2 * routes, experts))  # routing is skewed
    return gemm_tile(gate, typical, True, True), gemm_tile(down, typical, False, True)


@cache
def gemv_tile(view: View, gated: bool) -> Tile:
    """Returns a tile of few rows and many columns: there are many programs, and each issues its loads at once."""
    if view.plain:
        block = _clamp(view.cols, 64, 4096)
        if view.cols > block and not gated:  # each iteration waits for memory, so more threads share it
            return Tile(1, 1, block, warps=8)
        return Tile(1, (4096 if gated else 8192) // block, block)
    if gated and view.codes.kind == Kind.INT and view.chunk == CHUNK_COLS and view.cols % 2048 == 0:
        return Tile(1, 8, 2048)
    block = _clamp(view.cols, LEAST_QUANTISED_GEMV_COLS, 1024 if view.chunk == CHUNK_COLS else 2048)
    return Tile(1, (8192 if gated else 16384) // block, block)


def few_tokens_tile(view: View, up: View | None, tokens: int) -> Tile:
    """Returns the tile for a dense matrix and up to 8 tokens. Its columns, and so its sums, are the same for all."""
    if has_skinny_gemm():
        return skinny_tile(view, up)
    return _for_tokens(gemv_tile(view, up is not None), tokens)


def _for_tokens(gemv: Tile, tokens: int) -> Tile:
    """Adapts a GEMV's tile to several tokens. Each has its own sums, so fewer rows fit in the registers."""
    return replace(gemv, tokens=tokens, rows=max(min(gemv.rows, 4), gemv.rows // tokens))


@cache
def skinny_tile(view: View, up: View | None) -> Tile:
    """Returns a tile that each warp can hold in its registers, and that spreads a small matrix over many warps.

    The limits were measured on an H200, with all of its multiprocessors and with 24.
    """
    is_cheap = decodes_in_pairs(view) and up is None  # then a taller tile pays, since its rows share the inputs' loads
    rows = 16 if view.rows >= 2048 and (view.rows <= 4096 or view.rows >= 32768 or is_cheap) else 8
    warps = 8 if view.rows < 4096 and view.cols >= 2048 else 4
    warp_cols = 256 if up or view.plain or view.rows >= 32768 else 512
    if up and not view.plain and view.rows < 2048:  # a shared expert, which runs beside other kernels
        warps, warp_cols = 4, 512
    least_cols = warps * 4 * max(view.chunk, up.chunk if up else 0)
    cols, is_tall = _clamp(view.cols, least_cols, warps * warp_cols), not starts_at_once(view)
    if view.cols > cols and view.cols % cols:  # the loop's last block is decoded whole, however little of it is used
        if is_tall and view.cols % 512 == 0:
            cols = 512
        elif not view.plain:
            cols = 1024
        rows = 16 if is_tall and not view.plain and not up else rows
    return Tile(MAX_INVARIANT_TOKENS, rows, max(cols, least_cols), warps, is_skinny=True)


def starts_at_once(view: View) -> bool:
    """Whether all of a skinny GEMM's programs fit on a large GPU together.

    Only then does it pay to hold decoded weights in registers while earlier kernels run. Programs that start later
    would load their weights and their inputs one after the other.
    """
    return view.rows <= 4096


@cache
def has_skinny_gemm() -> bool:
    """Its loads are laid out for the tensor cores of NVIDIA's cards from RTX 30 on."""
    return knobs.runtime.interpret or (is_cuda() and not is_turing())


@cache
def gemm_tile(view: View, tokens: int, gated: bool, grouped: bool) -> Tile:
    """Returns a tile that fits a consumer GPU's shared memory. About `tokens` tokens are expected to share a matrix."""
    tile = _roomy_gemm_tile(view, tokens, gated, grouped)
    return replace(tile, stages=2) if has_little_shared_memory() else tile


def fallback_tiles(view: View, gated: bool, wrong: Tile) -> list[Tile]:
    """Returns the tiles to try instead of one that gave a wrong result: a default, and then ever plainer ones.

    The plain GEMM tiles have too few rows for Hopper's asynchronous matmuls, and the last one has no pipeline.
    """
    if wrong.tokens <= MAX_INVARIANT_TOKENS:
        gemvs = gemv_tile(view, gated), Tile(1, 8, 1024), Tile(1, 8, 512), Tile(1, 4, 256, warps=2)
        tiles = [_for_tokens(tile, wrong.tokens) for tile in gemvs]
    else:
        plain = Tile(min(wrong.tokens, 64), 32, 64, stages=2), Tile(16, 32, 128, stages=2), Tile(16, 32, 64, stages=1)
        tiles = [gemm_tile(view, wrong.tokens, gated, True), *plain]
    return [tile for tile in dict.fromkeys(tiles) if tile != wrong]


def has_little_shared_memory() -> bool:
    """Says whether a program has only 64 KiB of shared memory."""
    return is_hip() or is_turing()


@triton.constexpr_function
def is_hopper() -> bool:
    """Hopper's matmuls are asynchronous, and a program there has 227 KiB of shared memory."""
    return not knobs.runtime.interpret and cuda_capability_geq(9) and not cuda_capability_geq(10)


@cache
def is_turing() -> bool:
    """On Turing, Triton uses no tensor cores, and keeps a matmul's operands in shared memory as float32."""
    return is_cuda() and not cuda_capability_geq(8)


def _roomy_gemm_tile(view: View, tokens: int, gated: bool, grouped: bool) -> Tile:
    if view.codes.bits == 32:  # routers, in practice
        return Tile(_clamp(tokens, 16, 64), 32, 64)
    if grouped and tokens <= 256:
        block = _clamp(tokens, 16, 64)
        return Tile(block, 64, 64) if gated else Tile(block, 128, 64, warps=8 if block == 64 else 4)
    if tokens <= 32:  # a single matrix of few rows needs short tiles to fill the GPU
        rows, cols = 32 if gated or view.rows < 8192 else 64, 128 if view.plain or gated else 256
        if rows == 64 and tokens > 16 and view.codes.bits == 8 and view.scales:  # or shared memory would pass 99 KiB
            cols = 128
        return Tile(_clamp(tokens, 16, 32), rows, _clamp(view.cols, 64, cols), stages=4 if cols == 128 else 3)
    if tokens <= 256:
        return Tile(64, 64, 64 if gated or view.plain or has_little_shared_memory() else 128)
    warps = 4 if (gated or grouped) and not view.plain else 8
    return Tile(128, 64 if gated else _clamp(view.rows, 64, 128), 64, warps)
