"""The sampler against transformers' logits processors, and against cases worked out by hand."""

import math

import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from stoker import Sampling, StokerError
from stoker.chat.tokenizer import Tokenizer
from stoker.engine.request import Request
from stoker.engine.sampler import Sampler
from stoker.hardware.device import Device

VOCAB, DRAWS = 24, 3000
TOKENIZER = Tokenizer(None, VOCAB, set(), False)
LOGITS = 1.5 * torch.randn(VOCAB, generator=torch.Generator().manual_seed(0))


def running(row, prompt, sampling):
    request = Request(list(prompt), sampling, 99, TOKENIZER)
    request.id, request.row, request.tokens = row, row, list(prompt)
    return request


def sample_and_commit(sampler, requests, logits):
    tokens = sampler.sample(requests, logits.expand(len(requests), -1)).next_tokens.tokens.tolist()
    for request, token in zip(requests, tokens, strict=True):
        request.tokens.append(token)
    return tokens


def sample(device, settings, logits=LOGITS, prompt=(0,), steps=1):
    """Returns each step's tokens, for one request per setting."""
    sampler = Sampler(Device(device), len(settings), VOCAB)
    requests = [running(row, prompt, sampling) for row, sampling in enumerate(settings)]
    return [sample_and_commit(sampler, requests, logits.to(device)) for _ in range(steps)]


@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        ({}, []),
        ({"temperature": 0.5}, [TemperatureLogitsWarper(0.5)]),
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"top_p": 0.8}, [TopPLogitsWarper(0.8)]),
        ({"min_p": 0.15}, [MinPLogitsWarper(0.15)]),
        (
            {"temperature": 1.7, "top_k": 12, "top_p": 0.85, "min_p": 0.1, "repetition_penalty": 2},
            [
                RepetitionPenaltyLogitsProcessor(2.0),
                TemperatureLogitsWarper(1.7),
                TopKLogitsWarper(12),
                TopPLogitsWarper(0.85),
                MinPLogitsWarper(0.1),
            ],
        ),
    ],
)
def test_draws_follow_transformers_distribution(device, settings, processors):
    prompt = LOGITS.argsort()[[3, -1, -3]]
    expected = LogitsProcessorList(processors)(prompt[None], LOGITS[None].clone())[0].softmax(-1)
    neighbours = [Sampling(top_k=2), Sampling(temperature=0), Sampling()]
    batch = [Sampling(**settings, seed=seed) for seed in range(DRAWS)] + neighbours
    [tokens] = sample(device, batch, prompt=prompt.tolist())
    shares = torch.tensor(tokens[:DRAWS]).bincount(minlength=VOCAB) / DRAWS
    assert (shares[expected == 0] == 0).all()
    assert ((shares - expected).abs() <= 4 * (expected / DRAWS).sqrt() + 1 / DRAWS).all()


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": 1e-30}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}]
)
def test_greedy_settings_pick_the_best_beside_a_sampling_neighbour(device, settings):
    steps = sample(device, [Sampling(**settings), Sampling(temperature=1e300)], steps=20)
    assert {step[0] for step in steps} == {int(LOGITS.argmax())}
    assert len({step[1] for step in steps}) > 5


def test_presence_and_frequency_penalties_count_the_answer_only(device):
    logits = torch.tensor([2.0, 1.3, 0.1] + [-9.0] * (VOCAB - 3))
    settings = [Sampling(temperature=0, presence_penalty=1), Sampling(temperature=0, frequency_penalty=0.5)]
    presence, frequency = zip(*sample(device, settings, logits, prompt=[0, 0, 0], steps=8), strict=True)
    assert presence == (0, 1, 0, 0, 0, 0, 0, 0)
    assert frequency == (0, 0, 1, 0, 1, 0, 1, 2)


@pytest.mark.parametrize("window", [-1, 0, 1, 3, 40])
def test_repeat_last_n_penalises_only_the_tokens_in_its_window(device, window):
    """Half way, the request moves to its neighbour's state row, as after a preemption."""
    sampling = Sampling(temperature=0, repetition_penalty=3, frequency_penalty=0.4, repeat_last_n=window)
    prompt, sampler = LOGITS.argsort()[[-1, -2, -1, 0, -3]].tolist(), Sampler(Device(device), 3, VOCAB)
    neighbour, request = running(0, prompt, Sampling(presence_penalty=1)), running(2, prompt, sampling)
    for step in range(24):
        if step == 12:
            neighbour.row, request.row = request.row, neighbour.row
        tokens = request.tokens
        recent = torch.tensor(tokens if window < 0 else tokens[len(tokens) - min(window, len(tokens)) :], dtype=int)
        expected = RepetitionPenaltyLogitsProcessor(3.0)(recent[None], LOGITS[None].clone())[0]
        expected -= 0.4 * recent.bincount(minlength=VOCAB)
        assert sample_and_commit(sampler, [neighbour, request], LOGITS.to(device))[1] == expected.argmax()


def test_sampling_again_after_running_out_of_memory_gives_the_same_penalties(device, monkeypatch):
    sampling = Sampling(temperature=0, repetition_penalty=9, repeat_last_n=2)
    expected = sample(device, [sampling], steps=12)
    sampler, requests, tokens = Sampler(Device(device), 1, VOCAB), [running(0, [0], sampling)], []
    for _ in range(12):
        with monkeypatch.context() as patch, pytest.raises(MemoryError):
            patch.setattr(Sampler, "_penalise", lambda *_: bytearray(1 << 60))
            sampler.sample(requests, LOGITS[None].to(device))
        tokens.append(sample_and_commit(sampler, requests, LOGITS.to(device)))
    assert tokens == expected


def test_stop_tokens_are_banned_until_min_tokens_and_a_bias_of_minus_infinity_always(device):
    best, second = LOGITS.argsort(descending=True)[:2].tolist()
    with_min_tokens = Sampling(temperature=0, min_tokens=2, stop_token_ids=[best, VOCAB])
    banning = Sampling(top_k=1, logit_bias={best: -math.inf})
    steps = sample(device, [with_min_tokens, banning], steps=3)
    assert steps == [[second, second], [second, second], [best, second]]


def test_a_seed_of_minus_one_is_random():
    assert Request([0], Sampling(seed=-1), 9, TOKENIZER).seed != Request([0], Sampling(seed=-1), 9, TOKENIZER).seed


def test_a_seed_fixes_the_draws_whatever_the_batch(device):
    alone = [step[0] for step in sample(device, [Sampling(seed=-7)], steps=30)]
    rows = list(
        zip(*sample(device, [Sampling(), Sampling(seed=8), Sampling(), Sampling(seed=-7)], steps=30), strict=True)
    )
    assert list(rows[3]) == alone
    assert len(set(rows)) == 4


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": 2.5},
        {"max_tokens": -1},
        {"stop": [""]},
        {"logprobs": 999},
        {"min_tokens": 3, "max_tokens": 2},
        {"repeat_last_n": -2},
        {"cache_salt": "a" * 1025},
    ],
)
def test_a_bad_setting_is_refused_by_name(settings):
    with pytest.raises(StokerError, match=next(iter(settings))):
        Sampling(**settings)
