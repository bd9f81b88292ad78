from functools import partial

import pytest
import torch

from stoker.formats import BF16, FORMATS
from stoker.kernels import reference
from stoker.kernels.cpu import CpuKernels
from stoker.kernels.ops import Score, Scoring
from tests.support.backends import assert_close, make_batch, random_matrix, random_stack


@pytest.mark.parametrize("captured", [False, True])
def test_resolve_batch_fills_in_pending_tokens_and_advances_lengths(target, captured):
    kernels, device = target
    if captured and device.type == "cpu" and not isinstance(kernels, CpuKernels):
        pytest.skip("Triton's interpreter has no graphs")
    spans = [(9, 1), (4, 1), (-1, 1), (0, 0), (20, 35), (7, 50)]
    batch, reference_batch = make_batch(spans, device, padding=2), make_batch(spans, device, padding=2)
    last_tokens = torch.arange(100, 107, dtype=torch.int32, device=device)
    lengths, reference_lengths = torch.tensor([[9, 77, 5, 6, 17, 99, 3]] * 2, dtype=torch.int32, device=device)
    batch.ids[[0, 2, 3]] = reference_batch.ids[[0, 2, 3]] = -1
    resolve = partial(kernels.resolve_batch, batch, last_tokens, lengths)
    kernels.resolve_batch(make_batch([(-1, 1)], device), last_tokens, lengths)  # a capture cannot compile it
    (kernels.capture(resolve) if captured else resolve)()
    reference.resolve_batch(reference_batch, last_tokens, reference_lengths)

    expected = make_batch([(9, 1), (4, 1), (-1, 1), (0, 0), (17, 35), (7, 50)], device, padding=2)
    for resolved in (batch, reference_batch):
        assert resolved.ids.tolist() == [100, 0, -1, 104] + [0] * 86
        assert torch.equal(resolved.positions, expected.positions)
        assert torch.equal(resolved.rope_positions, expected.rope_positions)
    assert lengths.tolist() == reference_lengths.tolist() == [10, 5, 5, 6, 52, 57, 3]


def test_embed_matches_reference(target):
    kernels, device = target
    table, ids = random_matrix(BF16, 30, 72, device), torch.tensor([3, 11, 29, 7, 0]).int().to(device)
    assert torch.equal(kernels.embed(table, ids, 12.0), reference.embed(table, ids, 12.0))


def test_rms_norm_matches_reference(target):
    kernels, device = target
    x, weight = (torch.randn(9, 200) * torch.logspace(-4, 3, 9)[:, None]).to(device), torch.randn(200).to(device)
    assert_close(kernels.rms_norm(x, weight, 1e-6), reference.rms_norm(x, weight, 1e-6), 2e-3)


@pytest.mark.parametrize(("experts", "top_k", "renormalise"), [(128, 8, True), (40, 6, False), (2, 2, True)])
def test_route_matches_reference(target, experts, top_k, renormalise):
    kernels, device = target
    logits, batch = 3 * torch.randn(7, experts).to(device), make_batch([(0, 6), (-1, 1)], device)
    logits[0] -= 20  # so that this token has no positive logit
    log = torch.full((8, top_k), 999, dtype=torch.int32, device=device)
    routes, weights = kernels.route(logits, batch, top_k, renormalise, None, log)
    assert torch.equal(log[:7], routes) and (log[7] == 999).all()
    expected_routes, expected_weights = reference.route(logits, top_k, renormalise)
    assert torch.equal(routes[:6], expected_routes[:6])
    assert (routes[6] == -1).all()
    assert_close(weights, expected_weights, 1e-5)


def test_embed_treats_a_stack_as_one_table(target):
    kernels, device = target
    table, ids = random_stack(FORMATS["fp8"], 3, 11, 160, device), torch.tensor([32, 0, 11, 10, 23]).int().to(device)
    assert_close(kernels.embed(table, ids, 1.0), reference.embed(table, ids, 1.0), 1e-6)


def test_per_stream_and_in_place_norms_match_reference(target):
    kernels, device = target
    x, weight, plus = torch.randn(3, 4, 200).to(device), torch.randn(4, 200).to(device), torch.randn(4, 200).to(device)
    assert_close(kernels.rms_norm(x, weight, 1e-6), reference.rms_norm(x, weight, 1e-6), 2e-3)
    for rows, more in ((x[0], plus), (x[1], None)):
        expected = 0.7 * (reference.rms_norm(rows, weight[0], 1e-6) + (0 if more is None else more))
        kernels.add_normed(rows, weight[0], 1e-6, more, 0.7)
        assert_close(rows, expected, 1e-5)


@pytest.mark.parametrize(
    ("score", "renormalise", "groups", "by_token"),
    [
        (Score.SIGMOID, True, (6, 2), False),
        (Score.SIGMOID, False, (1, 1), False),
        (Score.SOFTMAX, False, (1, 1), False),
        (Score.SQRT_SOFTPLUS, True, (1, 1), True),
    ],
)
def test_scored_routes_match_reference(target, score, renormalise, groups, by_token):
    kernels, device = target
    logits, batch = 3 * torch.randn(5, 49).to(device)[:, :48], make_batch([(0, 4), (-1, 1)], device)
    batch.ids.copy_(torch.tensor([3, 5, 8, 0, 0]))
    table = torch.rand(9, 48).topk(6).indices.int().to(device) if by_token else None
    scoring = Scoring(score, renormalise, *torch.randn(2, 48).to(device) * 0.1, *groups, table)
    log = torch.zeros(5, 6).int().to(device)
    routes, weights = kernels.route_scored(logits, batch, 6, scoring, None, log)
    expected = reference.route_scored(logits, torch.tensor([3, 5, 8, 0, 0], device=device), 6, scoring)
    assert torch.equal(routes[:4], expected[0][:4]) and (routes[4] == -1).all() and torch.equal(log, routes)
    assert_close(weights, expected[1], 1e-4)
    forced = torch.randint(0, 48, (5, 6)).int().to(device)
    assert torch.equal(kernels.route_scored(logits, batch, 6, scoring, forced, None)[0][:4], forced[:4])
    routes, _ = kernels.route_scored(logits * torch.nan, batch, 6, scoring, None, None)
    assert ((routes[:4] >= 0) & (routes[:4] < 48)).all()


def test_forced_routes_replace_the_choice(target):
    kernels, device = target
    forced, batch = torch.randint(0, 16, (9, 3)).int().to(device), make_batch([(0, 7)], device)
    routes, _ = kernels.route(torch.randn(7, 16).to(device), batch, 3, True, forced, None)
    assert torch.equal(routes, forced[:7])


def test_nan_logits_still_route_to_experts_that_exist(target):
    kernels, device = target
    routes, _ = kernels.route(
        torch.full((1, 40), torch.nan, device=device), make_batch([(0, 1)], device), 6, True, None, None
    )
    assert ((routes >= 0) & (routes < 40)).all()


def test_combine_skips_routes_of_minus_one(target):
    kernels, device = target
    routes = torch.randint(-1, 2, (6, 3)).int().to(device)
    rows, residual = torch.randn(6, 3, 1100).bfloat16().to(device), torch.randn(6, 1100).to(device)
    rows[routes < 0] = torch.nan
    expected = reference.combine(rows, routes, residual, 0.22)
    kernels.combine(rows, routes, None, residual, 0.22)
    assert_close(residual, expected, 1e-6)
