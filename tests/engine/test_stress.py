"""Seeded mixes of all that can happen to a request while the engine runs a step ahead, on a real model.

Requests arrive, share prefixes, stop early, and are paused, cancelled and preempted. Masks come late, steps run out of
memory, and context is saved and loaded. Biases, penalties and grammars decide every token, so rounding cannot. The
log-probabilities show whether the model's state was right.
"""

import math
import random
from concurrent.futures import Executor, Future
from contextlib import closing

import pytest
import torch

from stoker import EngineError
from stoker.engine.constraint import Constraint, grammar_of
from stoker.engine.core import Engine
from stoker.engine.model_runner import ModelRunner
from stoker.engine.request import Request
from stoker.engine.sampler import Sampler
from stoker.options import Options
from stoker.output import join
from stoker.startup.build import build_engine
from tests.support.models.byte_model import save_byte_model
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, scored

# Tokens use every expert, so no near-tie in a router hides a small error.
FAMILIES = {
    "qwen3_next": {"num_experts": 2},
    "gpt_oss": {"num_local_experts": 2},
    "qwen3_moe": {"num_experts": 2},
    "qwen4_exp_text": {"num_experts": 2, "indexer_budget": 512},
}
OPTIONS = {
    "moe_cpu_threads": 1,
    "num_tokens": 416,
    "max_running_requests": 3,
    "max_step_tokens": 100,
    "kv_host_memory": "64MiB",
    "kv_min_load": 0,
}


class ManualThreads(Executor):
    """Computes most masks at once, and the others when the test calls `run_one`."""

    def __init__(self, rng):
        self._rng, self._late = rng, []

    def submit(self, function, *arguments):
        self._late.append((future := Future(), function, arguments))
        if self._rng.random() < 0.7:
            self.run_one()
        return future

    def run_one(self):
        if self._late:
            future, function, arguments = self._late.pop()
            future.set_result(function(*arguments))


def fail_sometimes(monkeypatch, rng, holder, name):
    method = getattr(holder, name)

    def failing(*arguments):
        if rng.random() < 0.004:
            raise torch.OutOfMemoryError
        return method(*arguments)

    monkeypatch.setattr(holder, name, failing)


def overwrite_old_logits(monkeypatch):
    """Spoils each step's logits when the next step starts, as CUDA graphs that share their memory do."""
    forward, old = ModelRunner.forward, []

    def overwriting(runner, step):
        while old:
            old.pop().fill_(math.nan)
        output = forward(runner, step)
        if output.logits is not None:
            old.append(output.logits)
        return output

    monkeypatch.setattr(ModelRunner, "forward", overwriting)


def random_request(engine, rng, stems, threads):
    """Returns a request and its expected tokens. Its answer cycles through a, b and c, with any forced dashes."""
    a, b, c, dash = engine.tokenizer.encode("abc-", 9)
    prompt = [*rng.choice(stems)[: rng.choice([20, 120, 127, 250, 260])], *[dash] * rng.randint(2, 4)]
    has_grammar, max_tokens, min_tokens = rng.random() < 0.6, rng.choice([1, 12, 40]), rng.randrange(12)
    stops = {"stop_token_ids": [c], "min_tokens": min_tokens} if max_tokens > 1 and rng.random() < 0.5 else {}
    sampling = scored(
        max_tokens,
        prompt_logprobs=rng.choice([None, None, None, 8]),
        logit_bias={a: 100, b: 70, c: 40},
        repetition_penalty=50,
        repeat_last_n=2,
        regex="([a-c]{4}-){99}" if has_grammar else None,
        ignore_eos=not has_grammar,
        **stops,
    )
    request = Request(prompt, sampling, engine.plan.max_model_len, engine.tokenizer)
    if has_grammar:
        request.constraint = Constraint(grammar_of(sampling, engine.tokenizer.grammars), threads)
    expected = []
    while len(expected) < max_tokens and not (stops and c in expected):
        allowed = [a, b] if stops and len(expected) < min_tokens else [a, b, c]
        unpenalised = [token for token in allowed if token not in expected[-2:]]
        if has_grammar and len(expected) % 5 == 4:
            expected.append(dash)
        elif unpenalised:
            expected.append(unpenalised[0])
        else:
            return random_request(engine, rng, stems, threads)  # the model's own logits would decide
    return request, expected


@pytest.mark.parametrize(
    ("family", "seed"),
    [
        pytest.param(family, seed, marks=[] if seed == 0 and index < 2 else [pytest.mark.slow, pytest.mark.exhaustive])
        for index, family in enumerate(FAMILIES)
        for seed in range(4)
    ],
)
def test_any_mix_of_requests_gets_the_right_answers_and_leaks_nothing(tmp_path, device, monkeypatch, family, seed):
    rng, model = random.Random(seed), save_byte_model(tmp_path, family, **FAMILIES[family])
    has_ngrams = family == "qwen4_exp_text"
    options = Options.from_keywords(OPTIONS | {"device": device} | ({"ple_backend": "disk"} if has_ngrams else {}))
    with closing(build_engine(str(model), options)) as engine, closing(engine.tokenizer.grammars):
        monkeypatch.setattr(Engine, "_may_run_ahead", lambda self, pending: not has_ngrams and rng.random() < 0.9)
        monkeypatch.setattr(Engine, "_mask_patience", lambda self: 0)
        overwrite_old_logits(monkeypatch)
        for holder, name in ((ModelRunner, "forward"), (Sampler, "_penalise"), (ModelRunner, "finish")):
            fail_sometimes(monkeypatch, rng, holder, name)
        scheduler, threads = engine.scheduler, ManualThreads(rng)
        stems = [rng.choices(range(256), k=260) for _ in range(3)]
        expected = dict(random_request(engine, rng, stems, threads) for _ in range(30 if seed else 16))
        arrivals, delivered = list(expected), {request: [] for request in expected}
        for _ in range(50_000):
            if arrivals and rng.random() < 0.3:
                request = arrivals.pop()
                request.deliver = delivered[request].append
                scheduler.add(request)
            if scheduler.requests:
                request = rng.choice(list(scheduler.requests.values()))
                request.group.is_paused = rng.random() < 0.1
                if rng.random() < 0.01:
                    request.cancel()
                if request in scheduler.running and rng.random() < 0.03:
                    scheduler._preempt(request)
            if rng.random() < 0.4:
                threads.run_one()
            if engine.busy:
                engine.step()
            elif not arrivals and not scheduler.requests:
                break
        assert not (engine.busy or scheduler.requests or engine._late_masks)
        assert all(allocator.available == allocator.total for allocator in (scheduler.pages, scheduler.rows))
    prompts, outputs = [], []
    for request, received in delivered.items():
        if isinstance(received[-1], EngineError):
            assert "out of memory" in str(received.pop())
        else:
            assert received[-1].finish_reason
        assert not any(output.finish_reason for output in received[:-1])
        if received and (output := join(received)).token_ids:
            is_whole = output.finish_reason in ("stop", "length")
            assert output.token_ids == expected[request][: None if is_whole else len(output.token_ids)]
            prompts.append(list(request.prompt))
            outputs.append(output)
    assert_as_close_as_bf16(model, prompts, outputs)
