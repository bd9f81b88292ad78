"""The cases of the ops that choose experts, list their routes and add up their outputs."""

from dataclasses import replace

import torch
from torch import Tensor

from stoker.kernels import reference
from stoker.kernels.check.compare import assert_close, assert_equal
from stoker.kernels.check.inputs import ROW_TOKENS, Inputs, Op
from stoker.kernels.check.transfers import await_answer
from stoker.kernels.mailbox import Mailbox
from stoker.kernels.ops import Batch, Scoring

_LEAST_MARGIN = 1e-5  # between two experts' scores; below it, rounding may decide their order
_CANDIDATES = 2048  # rows of logits, among which enough have that margin


def route(
    op: Op,
    inputs: Inputs,
    logits: Tensor,
    batch: Batch,
    top_k: int,
    renormalise: bool,
    forced: Tensor | None,
    log: Tensor | None,
) -> None:
    logits, log = logits[:ROW_TOKENS], None if log is None else inputs.like(log)
    forced = None if forced is None else inputs.fill_integers(inputs.like(forced[: len(logits)]), 0, logits.shape[1])
    logits.copy_(inputs.floats(*logits.shape).argsort() * (6 / logits.shape[1]) - 3)  # no two are close
    batch = inputs.batch(batch, len(logits))
    _assert_routes(
        op(logits, batch, top_k, renormalise, forced, log), reference.route(logits, top_k, renormalise), forced, log
    )


def route_scored(
    op: Op,
    inputs: Inputs,
    logits: Tensor,
    batch: Batch,
    top_k: int,
    scoring: Scoring,
    forced: Tensor | None,
    log: Tensor | None,
) -> None:
    logits, log = logits[:ROW_TOKENS], None if log is None else inputs.like(log)
    forced = None if forced is None else inputs.fill_integers(inputs.like(forced[: len(logits)]), 0, logits.shape[1])
    scoring = replace(
        scoring, scales=inputs.random_like(scoring.scales, 0.25).add_(1), bias=inputs.optional_like(scoring.bias, 0.3)
    )
    logits.copy_(_unambiguous_logits(inputs, logits.shape[1], top_k, scoring)[: len(logits)])
    ids = inputs.token_ids(len(logits), 2 if scoring.by_token is None else len(scoring.by_token))
    batch = replace(inputs.batch(batch, len(logits)), ids=ids)
    expected = reference.route_scored(logits, ids, top_k, scoring)
    _assert_routes(op(logits, batch, top_k, scoring, forced, log), expected, forced, log)


def _unambiguous_logits(inputs: Inputs, experts: int, top_k: int, scoring: Scoring) -> Tensor:
    """Returns random rows of logits. Rows whose choice survives a small tilt of the scores either way come first."""
    logits, ids = inputs.floats(_CANDIDATES, experts), inputs.integers(0, 1, _CANDIDATES)
    tilt = _LEAST_MARGIN * torch.arange(experts, device=inputs.device)
    bias = 0 if scoring.bias is None else scoring.bias
    one, other = (
        reference.route_scored(logits, ids, top_k, replace(scoring, bias=bias + shift))[0] for shift in (tilt, -tilt)
    )
    return logits[(one != other).sum(1).argsort(stable=True)]


def _assert_routes(
    actual: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor], forced: Tensor | None, log: Tensor | None
) -> None:
    routes = expected[0] if forced is None else forced
    assert_equal("routes", actual[0], routes)
    assert_close("weights", actual[1], expected[1])
    if log is not None:
        assert_equal("the log of routes", log[: len(routes)], routes)


def grouped(routes: Tensor, experts: int) -> Tensor:
    """Returns what `group_routes` returns on a GPU, with zeros after the end of each list."""
    ids, order = routes.flatten().sort(stable=True)
    starts = torch.searchsorted(ids, torch.arange(experts + 1, dtype=ids.dtype, device=ids.device))
    ids, order = ids[int(starts[0]) :], order[int(starts[0]) :]
    lists = routes.new_zeros(experts, len(routes))
    lists[ids, torch.arange(len(ids), device=ids.device) + starts[0] - starts[ids]] = order.int()
    return torch.cat([starts.diff().int(), lists.flatten()])


def group_routes(op: Op, inputs: Inputs, routes: Tensor, layout: object, experts: int) -> None:
    tokens, top_k = routes.shape
    routes = inputs.like(routes).copy_(inputs.routes(tokens, top_k, experts))
    actual, expected = op(routes, layout, experts), grouped(routes, experts)
    assert_equal("counts", actual[:experts], expected[:experts])
    is_listed = torch.arange(tokens, device=inputs.device) < expected[:experts, None]
    assert_equal("lists", actual[experts:].view(experts, -1) * is_listed, expected[experts:].view(experts, -1))


def combine(
    op: Op,
    inputs: Inputs,
    rows: Tensor,
    routes: Tensor,
    host: tuple[Mailbox, Tensor] | None,
    residual: Tensor,
    scale: float,
) -> None:
    rows, residual = inputs.fill(rows[:ROW_TOKENS]), inputs.fill(residual[:ROW_TOKENS])
    routes = inputs.fill_integers(inputs.like(routes[:ROW_TOKENS]), -1, 3)
    expected = reference.combine(rows, routes, residual, scale)
    if host:
        host_rows, host_routes = inputs.random_like(rows), inputs.fill_integers(inputs.like(routes), -1, 1)
        host[0].out[: len(rows)].copy_(host_rows)
        expected = reference.combine(host_rows, host_routes, expected, scale)
        await_answer(lambda mailbox: op(rows, routes, (mailbox, host_routes), residual, scale), inputs, host[0])
    else:
        op(rows, routes, None, residual, scale)
    assert_close("residual", residual, expected)
