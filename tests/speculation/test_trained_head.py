"""A trained head's drafts are accepted only if the engine wires it and feeds it as it was trained."""

from dataclasses import replace

import pytest
import torch

from stoker import LLM, Sampling
from stoker.experts.trace import read_trace
from stoker.hardware.device import Device
from stoker.kernels.ops import KV_DTYPE, PAGE_TOKENS
from stoker.layers.mtp import MtpHead
from stoker.options import Options
from stoker.planning.describe import describe
from stoker.planning.ram_cache import ram_classes
from stoker.startup import final_plan
from stoker.startup.build import build_engine
from stoker.state.pages import extend_keys
from stoker.state.pool import page_offset
from tests.support.context import memory, wait_until_idle
from tests.support.drafting import run_ahead
from tests.support.models.heads import convert_with_head, split_off_head
from tests.support.models.toy_language import save_trained, sentences
from tests.support.oracles.mtp_oracle import OneSequence

pytestmark = pytest.mark.slow

SENTENCES = sentences(8, seed=1000).tolist()
PROMPTS = [sentence[:length] for sentence, length in zip(SENTENCES, (11, 12) * 4, strict=True)]
ANSWER = Sampling(temperature=0, max_tokens=20)
SMALL = {"num_tokens": 256, "max_running_requests": 2, "moe_backend": "resident"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return save_trained(tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="module")
def plain(trained):
    with LLM(trained, speculate="off", device="cpu", **SMALL) as llm:
        answers = [output.token_ids for output in llm.generate(PROMPTS, ANSWER)]
    assert all(
        prompt + answer == whole[: len(prompt) + 20]
        for prompt, answer, whole in zip(PROMPTS, answers, SENTENCES, strict=True)
    )
    return answers


@pytest.fixture
def acceptance(trained, plain, monkeypatch):
    """Returns the share of drafts that were accepted, and the share of the answers' tokens that came from drafts."""

    def measure(model=trained, **options):
        with LLM(model, **SMALL | {"speculate": "mtp", "device": "cpu"} | options) as llm:
            outputs = [output for first in range(0, 8, 2) for output in llm.generate(PROMPTS[first:][:2], ANSWER)]
        assert [output.token_ids for output in outputs] == plain
        accepted = sum(output.accepted_tokens for output in outputs)
        return accepted / sum(output.drafted_tokens for output in outputs), accepted / sum(map(len, plain))

    return measure


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"speculate": "auto", "draft_model": "model.safetensors"},
        {"moe_backend": "offload", "moe_cache_size": 2, "max_step_tokens": 8},
        {"moe_backend": "hybrid", "moe_cache_size": 2, "kv_cache_dtype": "fp8"},
        {"cuda_graph_max_bs": 0, "dense_format": "q8_0"},
        {"tp_size": 2},
    ],
    ids=["resident", "with_lookup", "offload", "hybrid", "eager", "ranks"],
)
def test_most_drafts_are_accepted(acceptance, trained, monkeypatch, device, options):
    monkeypatch.chdir(trained)
    run_ahead(monkeypatch)
    of_drafts, of_answers = acceptance(device=device, **options)
    assert of_drafts > 0.8 and of_answers > 0.5


def test_a_head_beside_a_gguf_drafts_from_disk(acceptance, trained, tmp_path, monkeypatch):
    for part, name in zip(split_off_head(convert_with_head(trained)), ("m.gguf", "mtp-m.gguf"), strict=True):
        part.write(tmp_path / name)
    plan = final_plan.agreed_plan
    monkeypatch.setattr(
        final_plan, "agreed_plan", lambda *given: replace(plan(*given), ram_classes=ram_classes(given[2], 2))
    )
    of_drafts, of_answers = acceptance(tmp_path / "m.gguf", moe_backend="cpu")
    assert of_drafts > 0.8 and of_answers > 0.5


def test_acceptance_falls_if_the_hidden_states_are_not_shifted(acceptance, monkeypatch):
    def unshifted(method):
        return lambda head, ctx, _: method(head, ctx, head.hidden(ctx.kernels, head.model.forward(ctx)))

    for name in ("fill", "draft"):
        monkeypatch.setattr(MtpHead, name, unshifted(getattr(MtpHead, name)))
    _, of_answers = acceptance()
    assert of_answers < 0.3


def test_acceptance_falls_if_the_head_cannot_read_earlier_tokens(acceptance, monkeypatch):
    fill = MtpHead.fill

    def fill_with_nothing(head, ctx, hidden):
        fill(
            head, replace(ctx, batch=replace(ctx.batch, ids=torch.zeros_like(ctx.batch.ids))), torch.zeros_like(hidden)
        )

    monkeypatch.setattr(MtpHead, "fill", fill_with_nothing)
    _, of_answers = acceptance()
    assert of_answers < 0.3


def test_chunks_and_drafts_leave_the_kv_that_one_pass_would(trained, monkeypatch):
    keys, prompt = [], PROMPTS[-1]
    with LLM(trained, speculate="mtp", device="cpu", max_step_tokens=8, **SMALL) as llm:
        [output] = llm.generate([prompt], replace(ANSWER, max_tokens=PAGE_TOKENS))
        wait_until_idle(llm)
        extend_keys(keys, tokens := (prompt + output.token_ids)[:PAGE_TOKENS])
        found = memory(llm)[page_offset(*llm._scheduler.pages.match(keys)) :].clone()
    alone = OneSequence(describe(str(trained), Options(), Device("cpu")))
    hidden, layout = alone.hidden(tokens), alone.model.state_layout
    alone.model.mtp.fill(alone.context(tokens, 0), torch.cat([torch.zeros_like(hidden[:1]), hidden[:-1]]))
    found = found[layout.without_mtp().page_bytes : layout.page_bytes].view(KV_DTYPE)
    expected = alone.pool.layers[-1].memory[: len(found)]
    assert output.accepted_tokens > 10 and (found - expected).abs().max() < 0.02 * expected.abs().max()


def test_a_trace_and_the_statistics_cover_only_the_models_layers(trained, tmp_path):
    options = SMALL | {"moe_backend": "offload", "moe_cache_size": 2, "moe_record_trace": tmp_path / "trace.npz"}
    with LLM(trained, speculate="mtp", device="cpu", moe_collect_stats=True, **options) as llm:
        [output] = llm.generate(PROMPTS[:1], ANSWER)
        by_layer = llm.decode_miss_stats_per_layer()["per_layer"]
    trace = read_trace(tmp_path / "trace.npz").experts
    assert output.accepted_tokens and trace.shape[1:] == (1, 2) and len(by_layer) == 1
    replaying = build_engine(str(trained), Options(speculate="mtp", device="cpu", **SMALL), trace=torch.tensor(trace))
    assert replaying.plan.has_mtp and len(replaying.model_runner.forced_routes) == 1
    replaying.close()
