"""Shows that the accuracy tests can fail: each test plants one small fault in a real engine for the oracle to find.

The models route each token to 2 of 8 experts, so rounding flips some of their routes, as it does in the other tests.
"""

import functools
from dataclasses import replace

import pytest
import torch

from stoker import LLM
from stoker.engine.model_runner import ModelRunner
from stoker.kernels.ops import PAGE_TOKENS
from stoker.layers.block_indexer import BlockIndexer
from stoker.layers.decoder import Decoder
from stoker.layers.moe import Moe
from stoker.state.pool import page_offset
from tests.support.models.checkpoints import save_tiny
from tests.support.oracles.recording import recording
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, random_prompts, scored

PROMPT_TOKENS, CHUNK_TOKENS = 150, 40


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda family: save_tiny(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def check(saved, device):
    """Answers one prompt, in four chunks and 23 decode steps, and compares the answer with the oracle."""

    @recording()
    def check(family):
        prompts = random_prompts(PROMPT_TOKENS)
        options = {"moe_backend": "resident", "max_step_tokens": CHUNK_TOKENS, "speculate": "off"}
        with LLM(saved(family), device=device, **options) as llm:
            outputs = llm.generate(prompts, scored(24))
        assert_as_close_as_bf16(saved(family), prompts, outputs)

    return check


def before_the_step_at(position, monkeypatch, corrupt):
    """Calls `corrupt` with the runner and the request's row, before the one step that starts at this position."""
    forward = ModelRunner.forward

    def corrupt_and_run(self, step):
        if step.sequences[0].start == position:
            corrupt(self, step.sequences[0].row)
        return forward(self, step)

    monkeypatch.setattr(ModelRunner, "forward", corrupt_and_run)


def page_of(runner, row, position):
    """Returns the bytes of the KV page that holds this position, for all layers."""
    page = int(runner.pool._table[row, position // PAGE_TOKENS])
    return runner.resizer.arena.memory[page_offset(page) :][: runner.pool.state_layout.page_bytes]


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next", "deepseek_v3", "qwen4_exp_text"])
def test_without_a_fault_the_check_passes(check, family):
    check(family)


@recording()
def test_huge_errors_at_a_fifth_of_the_positions_are_not_clipped(saved):
    prompts = random_prompts(PROMPT_TOKENS, 33, 1)
    with LLM(saved("qwen3_moe"), device="cpu") as llm:
        outputs = llm.generate(prompts, scored(24))
    for entry in outputs[0].prompt_logprobs[:50]:
        entry.top.update({token: logprob - 1000 for token, logprob in entry.top.items()})
    with pytest.raises(AssertionError, match=r"^50 of 253 positions"):
        assert_as_close_as_bf16(saved("qwen3_moe"), prompts, outputs)


@pytest.mark.parametrize("share", [0.3, torch.nan], ids=["slightly_wrong", "nan"])
def test_one_wrong_position_is_caught(check, monkeypatch, share):
    forward = Decoder.forward

    def leak_a_neighbour(self, ctx, *rest):
        residual = forward(self, ctx, *rest)
        if ctx.batch.max_query_len > 1:
            is_hit = (ctx.batch.positions == 70)[:, None]
            ctx.kernels.in_torch(lambda: residual.add_((share * residual.roll(1, 0)).where(is_hit, 0)))
        return residual

    monkeypatch.setattr(Decoder, "forward", leak_a_neighbour)
    with pytest.raises(AssertionError, match=r"^1 of 173 positions .*: position 70 of"):
        check("qwen3_moe")


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_one_wrong_kv_page_is_caught_if_only_the_last_token_reads_it(check, monkeypatch, family):
    def copy_another_page(runner, row):
        page_of(runner, row, 64).copy_(page_of(runner, row, 0))

    before_the_step_at(172, monkeypatch, copy_another_page)
    with pytest.raises(AssertionError, match=r"^1 of 173 positions .*: position 172 of"):
        check(family)


def test_kv_lost_at_a_chunk_boundary_is_caught(check, monkeypatch):
    def erase_the_last_token(runner, row):
        page = page_of(runner, row, CHUNK_TOKENS - 1).view(torch.float16)
        page.view(-1, PAGE_TOKENS, runner.pool.state_layout.specs[0].dim)[:, (CHUNK_TOKENS - 1) % PAGE_TOKENS] = 0

    before_the_step_at(CHUNK_TOKENS, monkeypatch, erase_the_last_token)
    with pytest.raises(AssertionError, match=r"positions are off by .*: position 4\d of"):
        check("qwen3_moe")


def test_recurrent_state_lost_at_a_chunk_boundary_is_caught(check, monkeypatch):
    before_the_step_at(3 * CHUNK_TOKENS, monkeypatch, lambda runner, row: runner.pool.layers[-1][row].zero_())
    with pytest.raises(AssertionError, match=r"positions are off by .*: position 120 of"):
        check("qwen3_next")


@pytest.mark.parametrize("change", [{"bias": None}, {"kept_groups": 4}], ids=["without_its_bias", "without_groups"])
def test_a_router_that_chooses_wrongly_is_caught_although_the_oracle_follows_it(check, monkeypatch, change):
    """The bias and the groups affect only the choice, so the log-probabilities still agree."""
    build = Moe.__init__
    monkeypatch.setattr(
        Moe, "__init__", lambda *given, scoring, **named: build(*given, scoring=replace(scoring, **change), **named)
    )
    with pytest.raises(AssertionError, match="The routes of layer 0 leave out"):
        check("deepseek_v3")


def test_an_indexer_that_chooses_wrongly_is_caught_although_the_oracle_follows_it(check, monkeypatch):
    build = BlockIndexer.__init__

    def build_without_rope_on_queries(self, *arguments):
        build(self, *arguments)
        self._query_transform = replace(self._query_transform, rotary=None)

    monkeypatch.setattr(BlockIndexer, "__init__", build_without_rope_on_queries)
    with pytest.raises(AssertionError, match="The selections of layer 0 leave out"):
        check("qwen4_exp_text")
