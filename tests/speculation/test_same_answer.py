"""Whichever drafts are accepted, the answer and everything that the engine keeps are bitwise those of a plain run."""

import numpy as np
import pytest

from stoker import LLM, Sampling
from stoker.experts.trace import read_trace
from tests.support import engine_audit
from tests.support.drafting import draft_from, run_ahead
from tests.support.models.byte_model import save_byte_model
from tests.support.models.checkpoints import save_tiny
from tests.support.models.heads import save_tiny_with_head
from tests.support.oracles.transformers_oracle import random_prompts

# Between them: plain KV, sliding windows, latent and compressed KV, DeltaNet state, and the n-gram table's rings.
FAMILIES = ["qwen3_moe", "gpt_oss", "deepseek_v4", "qwen3_next", "qwen4_exp_text"]
SAMPLED = {"temperature": 1.0, "seed": 3, "logprobs": 3, "ignore_eos": True}
SMALL = {"num_tokens": 1024, "max_running_requests": 4, "moe_backend": "resident"}


def plain(model, prompts, sampling, **options):
    with LLM(model, speculate="off", **SMALL | options) as llm:
        return llm.generate(prompts, sampling)


def assert_drafts_change_nothing(monkeypatch, model, prompts, sampling, **options):
    expected = plain(model, prompts, sampling, **options)
    draft_from(monkeypatch, prompts, expected)
    with LLM(model, speculate="lookup", **SMALL | options) as llm:
        outputs = llm.generate(prompts, sampling)
    assert outputs == expected
    assert 0 < sum(each.accepted_tokens for each in outputs) < sum(each.drafted_tokens for each in outputs)
    return outputs


@pytest.fixture(params=[False, True], ids=["in_turn", "ahead"])
def either_order(request, monkeypatch):
    if request.param:
        run_ahead(monkeypatch)


@pytest.mark.parametrize("family", FAMILIES)
def test_rejected_drafts_leave_no_trace_in_any_state(tmp_path, device, monkeypatch, either_order, family):
    """The answers cross pages, windows and a snapshot. The next turn then resumes from what they have left behind."""
    model, prompts = save_tiny(tmp_path, family), random_prompts(101, 90, 70)
    samplings = [Sampling(max_tokens=tokens, **SAMPLED) for tokens in (75, 45, 12)]

    def two_turns(llm):
        new = engine_audit.inventory(llm)
        answers = llm.generate(prompts, samplings)
        monkeypatch.setattr("stoker.engine.speculation.controller.Controller._proposals", lambda *_: [])
        answers += llm.generate([prompts[0] + answers[0].token_ids], Sampling(max_tokens=3, **SAMPLED))
        llm._loop.call(lambda engine: engine._commit_pending())
        return answers, engine_audit.discrepancies(llm, new)

    options = SMALL | {"device": device, "kv_host_memory": 0}
    with LLM(model, speculate="off", **options) as llm:
        expected, _ = two_turns(llm)
    draft_from(monkeypatch, prompts, expected[:-1])
    with LLM(model, speculate="lookup", **options) as llm:
        outputs, leaks = two_turns(llm)
    assert outputs == expected and not leaks
    assert outputs[-1].cached_tokens >= 128
    assert all(0 < each.accepted_tokens < each.drafted_tokens for each in outputs[:2])


@pytest.mark.parametrize(
    "options",
    [
        {"moe_backend": "offload", "moe_cache_size": 5},
        {"cuda_graph_max_bs": 0},
        {"ple_backend": "disk"},
        pytest.param({"tp_size": 2}, marks=pytest.mark.slow),
    ],
    ids=lambda options: next(iter(options)),
)
def test_drafts_work_with_other_options(tmp_path, device, monkeypatch, options):
    run_ahead(monkeypatch)
    model, sampling = save_tiny(tmp_path, "qwen4_exp_text"), Sampling(max_tokens=30, **SAMPLED)
    assert_drafts_change_nothing(monkeypatch, model, random_prompts(20, 9), sampling, device=device, **options)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0, "repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.3},
        {"top_k": 3, "frequency_penalty": 2, "repeat_last_n": 2},
        {"top_p": 0.5, "repetition_penalty": 4, "repeat_last_n": 19},
        {"min_tokens": 21, "stop_token_ids": list(range(0, 256, 2))},
    ],
    ids=["penalties", "short_window", "long_window", "min_tokens"],
)
def test_each_draft_is_judged_by_the_settings_at_its_own_position(tiny_model, device, monkeypatch, settings):
    run_ahead(monkeypatch)
    sampling = Sampling(max_tokens=50, **SAMPLED | settings)
    assert_drafts_change_nothing(monkeypatch, tiny_model, random_prompts(9, 30), sampling, device=device)


@pytest.fixture(scope="module")
def byte_model(tmp_path_factory):
    return save_byte_model(tmp_path_factory.mktemp("bytes"), "qwen3_next")


@pytest.mark.parametrize(
    "settings",
    [
        {"regex": r"([a-c]{3}[0-9]{2};){8}"},
        {"json_schema": {"type": "array", "items": {"type": "boolean"}, "minItems": 9, "maxItems": 9}},
        {"regex": "[ab]+", "stop": ["abbab"], "min_tokens": 20},
    ],
    ids=["regex", "schema", "stop"],
)
def test_grammars_and_stops_hold_inside_accepted_drafts(byte_model, device, monkeypatch, either_order, settings):
    monkeypatch.setattr("stoker.engine.core._LONE_MASK_SECONDS", 60)
    sampling = Sampling(max_tokens=200, temperature=1, seed=1, logprobs=1, **settings)
    [output] = assert_drafts_change_nothing(monkeypatch, byte_model, random_prompts(9), sampling, device=device)
    assert output.finish_reason == "stop"


def test_a_grammar_that_cannot_be_rolled_back_gets_the_same_answer(byte_model, monkeypatch):
    sampling = Sampling(max_tokens=30, seed=1, grammar='start: text "!"\ntext[max_tokens=25]: /[a-z]+/')
    prompts = random_prompts(9)
    expected = plain(byte_model, prompts, sampling, device="cpu")
    draft_from(monkeypatch, prompts, expected)
    with LLM(byte_model, device="cpu") as llm:
        [output] = llm.generate(prompts, sampling)
    assert [output] == expected and output.accepted_tokens == 0 < output.drafted_tokens


@pytest.mark.parametrize("error_rate", [0, 0.2])
def test_drafts_stop_at_the_end_of_the_context(tiny_model, device, monkeypatch, either_order, error_rate):
    prompts, options = random_prompts(40), {"device": device, "num_tokens": 64}
    expected = plain(tiny_model, prompts, Sampling(**SAMPLED), **options)
    draft_from(monkeypatch, prompts, expected, error_rate=error_rate)
    with LLM(tiny_model, speculate="lookup", **SMALL | options) as llm:
        assert llm.generate(prompts, Sampling(**SAMPLED)) == expected
    assert len(expected[0].token_ids) == 24


def test_a_queue_or_a_short_pool_changes_no_bit_either(tiny_model, monkeypatch):
    """A token's rounding depends on whether its step has a prompt in it, and on whether it is computed again."""
    prompts, sampling = random_prompts(30, 31, 32, 33, 34, 35), Sampling(max_tokens=70, **SAMPLED)
    assert_drafts_change_nothing(monkeypatch, tiny_model, prompts, sampling, device="cpu", num_tokens=256)


def test_a_trace_and_the_routing_statistics_have_only_accepted_tokens(
    tiny_model, tmp_path, device, monkeypatch, either_order
):
    """The last token runs too, if its step is launched before the engine knows that drafts have reached the limit."""
    prompts, sampling, traces = random_prompts(20), Sampling(max_tokens=40, **SAMPLED), {}
    for mode in ("off", "lookup"):
        options = SMALL | {"device": device, "moe_record_trace": tmp_path / f"{mode}.npz", "moe_collect_stats": True}
        with LLM(tiny_model, speculate=mode, **options) as llm:
            outputs = llm.generate(prompts, sampling)
            routes = llm.decode_routing_stats()["routes"]
        traces[mode] = read_trace(tmp_path / f"{mode}.npz").experts
        by_layer = traces[mode].swapaxes(0, 1)
        assert routes == [np.bincount(layer.ravel(), minlength=len(routes[0])).tolist() for layer in by_layer]
        draft_from(monkeypatch, prompts, outputs)
    assert outputs[0].drafted_tokens > outputs[0].accepted_tokens > 0
    assert np.array_equal(traces["lookup"][:39], traces["off"]) and len(traces["lookup"]) <= 40


@pytest.mark.parametrize("options", [{}, {"cuda_graph_max_bs": 0}], ids=["graphs", "eager"])
def test_a_random_mtp_head_changes_nothing(tmp_path, device, monkeypatch, either_order, options):
    """Its drafts are all verified, however unsure it is."""
    monkeypatch.setattr("stoker.engine.speculation.controller._MOST_MIN_CONFIDENCE", 0.0)
    model, prompts = save_tiny_with_head(tmp_path, "qwen3_next"), random_prompts(20, 41, 7)
    samplings = [Sampling(max_tokens=tokens, **SAMPLED) for tokens in (30, 20, 4)]
    with LLM(model, speculate="mtp", device=device, **SMALL | options) as llm:
        outputs = llm.generate(prompts, samplings)
    assert outputs == plain(model, prompts, samplings, device=device, **options)
    assert outputs[0].drafted_tokens > 0
