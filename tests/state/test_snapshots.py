"""Prefix reuse on the device, with no store, for models with recurrent state or a sliding window."""

import queue

import pytest

from stoker.chat.tokenizer import Tokenizer
from stoker.engine.core import Engine
from tests.support.context import ANSWER, ask, start, wait_until_idle
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, random_prompts, scored

MARKER = 255


@pytest.fixture
def llm(hybrid, device, monkeypatch):
    monkeypatch.setattr(Tokenizer, "marker_ids", frozenset([MARKER]))
    with start(hybrid, device, kv_host_memory=0, max_running_requests=4) as llm:
        yield llm


def text(*lengths):
    return random_prompts(*lengths, vocab_size=MARKER)


@pytest.mark.parametrize("ahead", [False, True], ids=["no_pending_step", "pending_step"])
def test_the_next_turn_resumes_from_the_answers_snapshot_or_else_the_prompts(llm, hybrid, monkeypatch, ahead):
    monkeypatch.setattr(Engine, "_may_run_ahead", lambda self, pending: ahead)
    prompt, reply, title = text(240, 30, 140)
    answer = ask(llm, prompt, scored(20, prompt_logprobs=None)).token_ids
    ask(llm, title)
    prompts = [prompt + answer + reply, prompt + reply]  # the second has dropped the reasoning
    outputs = [ask(llm, each) for each in prompts]
    assert [output.cached_tokens for output in outputs] == [256, 128]
    assert_as_close_as_bf16(hybrid, prompts, outputs)


def test_an_edited_history_resumes_from_before_the_edited_turn(llm, hybrid):
    early, late, edit = text(300, 400, 50)
    ask(llm, [*early, MARKER, *late])
    output = ask(llm, prompt := [*early, MARKER, *edit])
    assert output.cached_tokens == 256
    assert_as_close_as_bf16(hybrid, [prompt], [output])


def test_a_prefix_that_two_prompts_share_is_reused_by_the_third(llm, hybrid):
    system, *questions = text(270, 200, 200, 200)
    prompts = [system + question for question in questions]
    outputs = [ask(llm, prompt) for prompt in prompts]
    assert [output.cached_tokens for output in outputs] == [0, 0, 256]
    assert_as_close_as_bf16(hybrid, prompts, outputs)


def test_identical_prompts_in_one_batch_are_computed_once(llm, hybrid):
    prompts = text(300) * 3
    outputs = llm.generate(prompts, ANSWER)
    assert [output.cached_tokens for output in outputs] == [0, 256, 256]
    assert_as_close_as_bf16(hybrid, prompts, outputs)


def test_by_default_a_conversation_outlasts_more_side_requests_than_there_are_snapshot_rows(hybrid, device):
    conversation, *titles = text(300, *[140] * 5)
    with start(hybrid, device, max_running_requests=1, kv_host_memory=None) as llm:
        outputs = [ask(llm, prompt) for prompt in (conversation, *titles, conversation)]
    assert outputs[-1].cached_tokens == 256


def test_a_retry_resumes_from_where_the_cancelled_request_stopped(hybrid, device, monkeypatch):
    [prompt], ends, launched = text(900), queue.SimpleQueue(), []
    with start(hybrid, device, kv_host_memory=0, max_step_tokens=200) as llm:
        runner = llm._loop._engine.runner
        forward = runner.forward

        def cancel_at_the_second_step(step):
            launched.append(step.sequences[0].end)
            llm._scheduler.running[0].cancelled = launched == [200, 400]
            return forward(step)

        monkeypatch.setattr(runner, "forward", cancel_at_the_second_step)
        llm.submit(prompt, ANSWER, ends.put)
        assert ends.get(timeout=60).finish_reason == "cancelled"
        wait_until_idle(llm)
        output = ask(llm, prompt)
    assert output.cached_tokens == 384
    assert_as_close_as_bf16(hybrid, [prompt], [output])
