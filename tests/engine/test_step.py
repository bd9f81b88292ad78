"""Steps that are written by hand and given to the runner: several tokens of a sequence, and lengths on the device."""

from contextlib import closing

import pytest
import torch

from stoker.engine.model_runner import GraphKey
from stoker.engine.runner import NextTokens
from stoker.engine.step import Mode, ScheduledSequence, Step
from stoker.options import Options
from stoker.startup.build import build_engine
from stoker.state.pages import NewPages
from tests.support.models.checkpoints import save_tiny

PROMPTS = [list(range(10, 40)), list(range(50, 57))]  # the first crosses a page in the tokens below
FOLLOWING = [[3, 4, 5, 6], [9, 8, 7, 6]]


@pytest.fixture(scope="module", params=["qwen3_moe", "qwen3_next"])
def model(request, tmp_path_factory):
    """Tokens use every expert, so no near-tie in a router turns rounding into a different answer."""
    return save_tiny(tmp_path_factory.mktemp(request.param), request.param, num_experts=2)


@pytest.fixture
def runner(model, device):
    """A runner that has computed `PROMPTS` in state rows 0 and 1."""
    with closing(build_engine(str(model), Options(device=device, num_tokens=256))) as engine:
        runner = engine.model_runner
        pages = [NewPages(0, runner.pool.page_ids[2 * row :][:2]) for row in range(2)]
        sequences = [ScheduledSequence(row, row, 0, len(ids), ids, 1, pages[row]) for row, ids in enumerate(PROMPTS)]
        runner.forward(Step(Mode.PREFILL, sequences))
        yield runner


def expected_logits(model, tokens):
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(torch.tensor([tokens])).logits[0]


def assert_close(logits, expected):
    assert (logits.cpu() - expected).norm(dim=-1).max() < 0.03 * expected.norm(dim=-1).min()


@pytest.mark.parametrize("in_graph", [False, True])
def test_a_decode_step_of_several_tokens_per_sequence_gives_logits_for_each(model, runner, in_graph):
    sequences = [ScheduledSequence(row, row, len(PROMPTS[row]), 4, ids, 4) for row, ids in enumerate(FOLLOWING)]
    if in_graph:
        key = GraphKey(Mode.DECODE, num_sequences=3, query_len=4)
        runner.dummy_forward(key.mode, key.query_lens)
        runner.dummy_logits(12)
        runner.capture(key)
        runner._run_eagerly = None
    logits = runner.forward(Step(Mode.DECODE, sequences)).logits
    expected = [expected_logits(model, prompt + ids)[-4:] for prompt, ids in zip(PROMPTS, FOLLOWING, strict=True)]
    assert_close(logits, torch.cat(expected))
    assert runner.pool.lengths[:2].tolist() == [34, 11]


@pytest.mark.parametrize("model", ["qwen3_moe"], indirect=True)
def test_lowering_a_length_on_the_device_drops_kv_without_the_host_knowing(model, runner, device):
    runner.forward(Step(Mode.DECODE, [ScheduledSequence(0, 0, 30, 4, FOLLOWING[0], 4)]))
    runner.pool.lengths[0] -= 3
    runner.finish(NextTokens(torch.tensor([0], device=device), torch.tensor([77], device=device)))
    logits = runner.forward(Step(Mode.DECODE, [ScheduledSequence(0, 0, 34, 1, [], 1)])).logits
    assert_close(logits, expected_logits(model, [*PROMPTS[0], FOLLOWING[0][0], 77])[-1:])
    assert runner.pool.lengths[0] == 32
