"""The ops that multiply by weights, as launches of the kernels in `products.py` and `skinny.py`."""

from collections.abc import Callable
from typing import cast

import triton
from torch import Tensor

from stoker.formats import Activation, ExpertLayout, Matrix
from stoker.kernels.gpu import tiles
from stoker.kernels.gpu.epilogue import GemmSpec, Stack
from stoker.kernels.gpu.products import gemm, gemv
from stoker.kernels.gpu.skinny import skinny_gemm
from stoker.kernels.gpu.views import View, code_table, dense_view, expert_views
from stoker.kernels.ops import Routed, Slots
from stoker.kernels.tables import MAX_INVARIANT_TOKENS, Choice, Tile

PickTile = Callable[[GemmSpec, Tile], Tile]  # may override a matmul's tile, so that a wrong one can be replaced


def keep_tile(spec: GemmSpec, tile: Tile) -> Tile:
    return tile


def linear(
    pick: PickTile, x: Tensor, matrix: Matrix, out: Tensor, bias: Tensor | None, scale: float, accumulate: bool
) -> None:
    weights = matrix.data, None, code_table(matrix.format, x.device), None
    spec = GemmSpec(_view_of(matrix), out.stride(0), accumulate=accumulate)
    _launch_dense(pick, (x, *weights, None, None, None, bias, scale, out), spec, len(x))


def stacked_linear(pick: PickTile, x: Tensor, stack: Matrix, out: Tensor) -> None:
    weights = stack.data, None, code_table(stack.format, x.device), None
    spec = GemmSpec(_view_of(stack), out.stride(0), stack=Stack(stack.count, x.stride(1), stack.stride, out.stride(1)))
    _launch_dense(pick, (x, *weights, None, None, None, None, 1.0, out), spec, len(x))


def gated(pick: PickTile, x: Tensor, gate: Matrix, up: Matrix, logits: Tensor | None, activation: Activation) -> Tensor:
    out = x.new_empty(len(x), gate.rows)
    weights = gate.data, up.data, code_table(gate.format, x.device), code_table(up.format, x.device)
    stride = 0 if logits is None else logits.stride(0)
    spec = GemmSpec(_view_of(gate), gate.rows, _view_of(up), activation, logit_stride=stride)
    _launch_dense(pick, (x, *weights, None, None, logits, None, 1.0, out), spec, len(x))
    return out


def experts(
    routed: Routed,
    layout: ExpertLayout,
    slots: Slots,
    groups: Tensor | None,
    out: Tensor,
    chosen: Choice | None,
    pick: PickTile = keep_tile,
) -> None:
    """Runs the GEMM if there are `groups`, and else the GEMV. The `chosen` tiles must be of the same kind."""
    tokens, top_k = routed.routes.shape
    count, num_experts = tokens * top_k, None if groups is None else len(groups) // (tokens + 1)
    up_tile, down_tile = cast("tuple[Tile, Tile] | None", chosen) or tiles.expert_tiles(layout, count, num_experts)
    activations = out.new_empty(count, layout.width)
    gate, up, down = expert_views(layout)
    tables = [code_table(fmt, out.device) for fmt in (layout.gate, layout.up, layout.down)]
    for x, spec, tile, two_tables, to in (
        (routed.x, GemmSpec(gate, gate.rows, up, layout.activation, top_k), up_tile, tables[:2], activations),
        (activations, GemmSpec(down, down.rows), down_tile, (tables[2], None), out),
    ):
        is_gated, tile = spec.up is not None, pick(spec, tile)
        weights = routed.weights if routed.weight_on_input == is_gated else None
        arguments = x, slots.memory, None, *two_tables, slots.offsets, routed.routes, weights, None, 1.0, to
        if num_experts is None:
            _launch_gemv(arguments, spec, tile, count, None if is_gated else routed.share)
        else:
            _launch_gemm(
                arguments, spec, tile, count // tile.tokens + min(count, num_experts), groups, tokens, num_experts
            )


def _view_of(matrix: Matrix) -> View:
    return dense_view(matrix.format, matrix.rows, matrix.cols)


def _launch_dense(pick: PickTile, arguments: tuple[object, ...], spec: GemmSpec, tokens: int) -> None:
    if tokens > MAX_INVARIANT_TOKENS:
        tile = pick(spec, tiles.gemm_tile(spec.view, triton.next_power_of_2(tokens), spec.up is not None, False))
        _launch_gemm(arguments, spec, tile, triton.cdiv(tokens, tile.tokens), None, tokens, 0)
    elif (tile := pick(spec, tiles.few_tokens_tile(spec.view, spec.up, triton.next_power_of_2(tokens)))).is_skinny:
        sizes = tile.rows, tile.cols, tile.warps, tiles.starts_at_once(spec.view), tokens
        skinny_gemm[_grid(spec, tile, 1)](*arguments, spec, *sizes, num_warps=tile.warps, num_stages=1)
    else:
        _launch_gemv(arguments, spec, tile, tokens, None)


def _grid(spec: GemmSpec, tile: Tile, token_blocks: int) -> tuple[int, int, int]:
    return triton.cdiv(spec.view.rows, tile.rows), token_blocks, spec.stack.count if spec.stack else 1


def _launch_gemv(arguments: tuple[object, ...], spec: GemmSpec, tile: Tile, routes: int, share: Tensor | None) -> None:
    gemv[_grid(spec, tile, triton.cdiv(routes, tile.tokens))](
        *arguments, spec, tile.rows, tile.cols, tile.tokens, routes, share, num_warps=tile.warps, **dict(tile.vendor)
    )


def _launch_gemm(
    arguments: tuple[object, ...], spec: GemmSpec, tile: Tile, blocks: int, groups: Tensor | None, *sizes: int
) -> None:
    options = dict(tile.vendor, num_warps=tile.warps, num_stages=tile.stages)
    gemm[_grid(spec, tile, blocks)](
        *arguments, spec, tile.rows, tile.cols, tile.tokens, groups, *sizes, tile.group, **options
    )
