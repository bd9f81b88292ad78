"""Routes by a `Scoring`: with scores other than a softmax, a bias, groups of experts, or a table by token id."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.chain import ChainedKernel, wait_for_previous
from stoker.kernels.ops import Batch, Score, Scoring

_SIGMOID, _SQRT_SOFTPLUS = tl.constexpr(int(Score.SIGMOID)), tl.constexpr(int(Score.SQRT_SOFTPLUS))


@triton.jit
def _best(values: tl.tensor, lanes: tl.tensor, LAST: tl.constexpr) -> tl.tensor:
    """Returns the index of the first maximum, or LAST if all values are NaN."""
    return tl.min(tl.where(values == tl.max(values), lanes, LAST))


@triton.jit
def _in_best_groups(
    choice_scores: tl.tensor, experts: tl.tensor, E: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr
) -> tl.tensor:
    groups, group_of = tl.arange(0, triton.next_power_of_2(GROUPS)), experts // (E // GROUPS)
    sums = tl.full(groups.shape, -float("inf"), tl.float32)
    for group in tl.static_range(GROUPS):
        own = tl.where(group_of == group, choice_scores, -float("inf"))
        second = tl.max(tl.where(experts == _best(own, experts, E - 1), -float("inf"), own))
        sums = tl.where(groups == group, tl.max(own) + second, sums)
    kept = experts < 0
    for _ in tl.static_range(KEPT):
        best = _best(sums, groups, GROUPS - 1)
        kept, sums = kept | (group_of == best), tl.where(groups == best, -float("inf"), sums)
    return kept


@ChainedKernel
@triton.jit
def _route_scored(
    logits: tl.tensor, positions: tl.tensor, ids: tl.tensor, forced: tl.tensor, routes: tl.tensor, log: tl.tensor,
    weights: tl.tensor, scales: tl.tensor, bias: tl.tensor, by_token: tl.tensor,
    STRIDE: tl.constexpr, E: tl.constexpr, K: tl.constexpr, RENORMALISE: tl.constexpr,
    SCORE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous(True)
    token = tl.program_id(0)
    experts, ranks = tl.arange(0, triton.next_power_of_2(E)), tl.arange(0, triton.next_power_of_2(K))
    row = tl.load(logits + token * STRIDE + experts, experts < E, -float("inf"))
    if SCORE == _SIGMOID:
        scores = tl.sigmoid(row)
    elif SCORE == _SQRT_SOFTPLUS:
        small = tl.exp(-tl.abs(row))
        scores = tl.sqrt(
            tl.maximum(row, 0.0) + tl.where(small < 0.01, small - 0.5 * small * small, tl.log(1.0 + small))
        )
    else:
        scores = tl.exp(row - tl.max(row))
        scores /= tl.sum(scores)
    choice_scores = tl.where(experts < E, scores, -float("inf"))
    if bias is not None:
        choice_scores += tl.load(bias + experts, experts < E, 0.0)
    if KEPT < GROUPS:
        choice_scores = tl.where(_in_best_groups(choice_scores, experts, E, GROUPS, KEPT), choice_scores, -float("inf"))
    token_id = tl.load(ids + token)
    chosen, top = tl.zeros(ranks.shape, tl.int32), tl.zeros(ranks.shape, tl.float32)
    for rank in tl.static_range(K):
        expert = _best(choice_scores, experts, E - 1) if by_token is None else tl.load(by_token + token_id * K + rank)
        score = tl.sum(tl.where(experts == expert, scores, 0.0))
        chosen, top = tl.where(ranks == rank, expert, chosen), tl.where(ranks == rank, score, top)
        choice_scores = tl.where(experts == expert, -float("inf"), choice_scores)
    if RENORMALISE:
        top /= tl.sum(top) + 1e-20
    tl.store(weights + token * K + ranks, top * tl.load(scales + chosen), ranks < K)
    if forced is not None:
        chosen = tl.load(forced + token * K + ranks, ranks < K)
    chosen = tl.where(tl.load(positions + token) < 0, -1, chosen)
    tl.store(routes + token * K + ranks, chosen, ranks < K)
    if log is not None:
        tl.store(log + token * K + ranks, chosen, ranks < K)


def route_scored(
    logits: Tensor, batch: Batch, top_k: int, scoring: Scoring, forced: Tensor | None, log: Tensor | None
) -> tuple[Tensor, Tensor]:
    routes, weights = logits.new_empty(len(logits), top_k, dtype=torch.int32), logits.new_empty(len(logits), top_k)
    tokens, rule = (batch.positions, batch.ids, forced), (scoring.scales, scoring.bias, scoring.by_token)
    sizes = (
        logits.stride(0),
        logits.shape[1],
        top_k,
        scoring.renormalise,
        int(scoring.score),
        scoring.groups,
        scoring.kept_groups,
    )
    _route_scored[(len(logits),)](logits, *tokens, routes, log, weights, *rule, *sizes, num_warps=1)
    return routes, weights
