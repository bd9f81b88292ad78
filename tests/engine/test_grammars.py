"""Grammars and logit biases, on random weights, which would never give these answers by themselves."""

import json
import math
import queue
import random
import re
import shutil
import threading
import time
from dataclasses import replace

import pytest

from stoker import LLM, EngineError, Sampling, StokerError
from stoker.engine.constraint import Constraint
from stoker.engine.core import Engine
from stoker.engine.late_masks import LateMasks
from stoker.engine.model_runner import ModelRunner
from stoker.engine.sampler import Sampler
from tests.support.models.byte_model import save_byte_model

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}, "b": {"enum": ["é", "ü"]}},
    "required": ["a", "b"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_byte_model(tmp_path_factory.mktemp("bytes"), "qwen3_moe")


@pytest.mark.parametrize("runs_ahead", [False, True], ids=["synchronous", "run_ahead"])
def test_each_answer_in_a_batch_follows_its_own_grammar_or_bias(model, device, monkeypatch, runs_ahead):
    monkeypatch.setattr(Engine, "_may_run_ahead", lambda self, pending: runs_ahead)
    samplings = [
        Sampling(json_schema=SCHEMA, seed=1, top_k=3),
        Sampling(regex=r"[a-c]{40}/\d", temperature=0),
        Sampling(grammar='start: "yes" | "no"', presence_penalty=1),
        Sampling(logit_bias={40: 100}, max_tokens=30),
    ]
    with LLM(model, device=device, num_tokens=128) as llm:  # so some are preempted
        schema, regex, choice, biased = llm.generate(["Go on, and on, and on."] * 4, samplings)
    assert json.loads(schema.text) in [{"a": a, "b": b} for a in (True, False) for b in "éü"]
    assert re.fullmatch(r"[a-c]{40}/\d", regex.text) and choice.text in ("yes", "no")
    assert [each.finish_reason for each in (schema, regex, choice)] == ["stop"] * 3
    assert biased.token_ids == [40] * 30


def test_min_tokens_and_repeat_last_n_hold_with_run_ahead_and_preemption(model, device, monkeypatch):
    monkeypatch.setattr(Engine, "_may_run_ahead", lambda self, pending: True)
    with LLM(model, device=device, num_tokens=128) as llm:
        [a], [b], [c], [end] = map(llm.tokenize, ("a", "b", "c", "<end>"))
        samplings = [
            Sampling(logit_bias={a: 100, b: 70, c: 40}, repetition_penalty=100, repeat_last_n=2, max_tokens=60),
            Sampling(logit_bias={end: 100, a: 50}, min_tokens=40),
            Sampling(logit_bias={a: 100}, min_tokens=40, stop="aa"),
            Sampling(logit_bias={a: 100}, stop="aa", include_stop_str_in_output=True),
            Sampling(grammar='root ::= "a" "b"?', logit_bias={a: -math.inf, end: 100}, min_tokens=9),
        ]
        outputs = llm.generate(["Go on, and on, and on."] * 5, samplings)
        assert llm.status()["preemptions"]
    assert [each.text for each in outputs] == ["abc" * 20, "a" * 40, "a" * 39, "aa", "ab"]


def test_a_slow_or_failing_grammar_holds_up_no_other_request(model, monkeypatch):
    released, delivered, mask_after = threading.Event(), queue.SimpleQueue(), Constraint._next_mask

    def slowly(self):
        released.wait()
        self._unseen.append(0)  # which is not a letter, so the grammar fails
        return mask_after(self)

    monkeypatch.setattr(Constraint, "_next_mask", slowly)
    with LLM(model, device="cpu") as llm:
        llm.submit("Hi", Sampling(regex="[a-z]{9}"), delivered.put)
        assert delivered.get(timeout=60).text.isalpha()
        assert len(llm.generate(["Hi"], Sampling(max_tokens=20, ignore_eos=True))[0].token_ids) == 20
        assert delivered.empty()
        released.set()
        assert isinstance(delivered.get(timeout=60), EngineError)
        assert llm.error is None
        with pytest.raises(StokerError, match="cannot be enforced"):
            llm.generate(["Hi"], Sampling(grammar="start: missing"))


def test_running_out_of_memory_while_sampling_after_a_late_mask_fails_only_that_request(model, monkeypatch):
    is_idle, mask_after, wait = threading.Event(), Constraint._next_mask, LateMasks.wait

    def wait_and_run_out(self, seconds):
        monkeypatch.setattr(Sampler, "_forbidden", lambda *_: bytearray(1 << 60))
        is_idle.set()
        wait(self, seconds)

    monkeypatch.setattr(Constraint, "_next_mask", lambda self: is_idle.wait(60) and mask_after(self))
    monkeypatch.setattr(LateMasks, "wait", wait_and_run_out)
    with LLM(model, device="cpu") as llm:
        with pytest.raises(EngineError, match="ran out of memory"):
            llm.generate(["Hi"], Sampling(regex="[a-z]{9}"))
        assert len(llm.generate(["Hi"], Sampling(max_tokens=3, ignore_eos=True))[0].token_ids) == 3


def test_a_request_with_a_grammar_runs_in_every_step_without_waiting_for_its_token(model, device, monkeypatch):
    steps, forward = [], ModelRunner.forward
    monkeypatch.setattr(ModelRunner, "forward", lambda runner, step: steps.append(step) or forward(runner, step))
    monkeypatch.setattr(Engine, "_may_run_ahead", lambda self, pending: True)
    monkeypatch.setattr(Engine, "_mask_patience", lambda self: 60)
    with LLM(model, device=device, speculate="off") as llm:
        samplings = [Sampling(regex="[a-c]{99}", max_tokens=20), Sampling(max_tokens=20, ignore_eos=True)]
        constrained, _ = llm.generate(["Hi", "Ho"], samplings)
    assert re.fullmatch("[a-c]{20}", constrained.text)
    assert [[sequence.token_ids for sequence in step.sequences] for step in steps[1:]] == [[[], []]] * 19


@pytest.mark.parametrize("num_tokens", [1024, 128], ids=["with_room", "preempted"])
def test_late_masks_change_no_answer(model, device, monkeypatch, num_tokens):
    rng, mask_after = random.Random(0), Constraint._next_mask

    def sometimes_late(self):
        time.sleep(rng.choice([0, 0, 0.005]))
        return mask_after(self)

    # The biases and the penalty decide every token, so that rounding in another batch cannot.
    samplings = [Sampling(regex=f"([a-c]{{{n}}}-){{9}}", temperature=0, repetition_penalty=50) for n in (2, 3, 4)]
    monkeypatch.setattr(Engine, "_may_run_ahead", lambda self, pending: True)
    monkeypatch.setattr(Engine, "_mask_patience", lambda self: 0)
    monkeypatch.setattr(Constraint, "_next_mask", sometimes_late)
    with LLM(model, device=device, num_tokens=num_tokens) as llm:
        [a], [b], [c] = map(llm.tokenize, "abc")
        samplings = [replace(each, logit_bias={a: 100, b: 70, c: 40}, repeat_last_n=2) for each in samplings]
        outputs = llm.generate(["Go on, and on, and on."] * 4, [*samplings, Sampling(max_tokens=60, ignore_eos=True)])
        assert bool(llm.status()["preemptions"]) == (num_tokens == 128)
    for letters, output in zip((2, 3, 4), outputs, strict=False):
        expected = ""
        for index in range(9 * (letters + 1)):
            expected += "-" if index % (letters + 1) == letters else min(set("abc") - set(expected[-2:]))
        assert (output.text, output.finish_reason) == (expected, "stop")


def test_sampling_defaults_come_from_the_generation_config_unless_they_are_invalid(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    found = []
    for settings in ({"temperature": 0.6, "top_k": 20, "top_p": None, "num_beams": 4}, {"temperature": "hot"}):
        (copy / "generation_config.json").write_text(json.dumps(settings))
        with LLM(copy, device="cpu") as llm:
            found.append(llm.sampling_defaults)
    assert found == [{"temperature": 0.6, "top_k": 20}, {}]
