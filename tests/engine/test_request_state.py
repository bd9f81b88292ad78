"""Models that keep more than KV pages: Gated DeltaNet's recurrent state, and sliding windows."""

import pytest

from stoker import LLM
from stoker.engine.core import Engine
from stoker.engine.scheduling.scheduler import Scheduler
from tests.support.models.checkpoints import save_tiny
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, random_prompts, scored


@pytest.fixture(scope="module", params=["qwen3_next", "gpt_oss"])
def model(request, tmp_path_factory):
    """Tokens use every expert, so no near-tie in a router hides a small error."""
    experts = {"num_local_experts" if request.param == "gpt_oss" else "num_experts": 2}
    return save_tiny(tmp_path_factory.mktemp(request.param), request.param, **experts)


def test_preempted_requests_give_the_right_answer(model, device, monkeypatch):
    preempted, release = [], Scheduler._release
    monkeypatch.setattr(Scheduler, "_release", lambda self, r: (preempted.append(not r.finished), release(self, r)))
    monkeypatch.setattr(Engine, "_may_run_ahead", lambda self, pending: True)
    prompts = random_prompts(30, 60, 20, 45)
    with LLM(model, device=device, num_tokens=192, max_step_tokens=16) as llm:
        outputs = llm.generate(prompts, scored(70))
    assert any(preempted)
    assert_as_close_as_bf16(model, prompts, outputs)


def test_a_reused_state_row_keeps_nothing_of_the_previous_request(model, device):
    prompts, sampling = random_prompts(100), scored(10, prompt_logprobs=None)
    with LLM(model, device=device, max_running_requests=1) as llm:
        [first], [second] = llm.generate(prompts, sampling), llm.generate(prompts, sampling)
    assert second == first
    assert second.cached_tokens == 0


def test_graphs_match_eager_steps_bitwise(model, device):
    answers = []
    for largest in (2, 0):
        with LLM(model, device=device, cuda_graph_max_bs=largest) as llm:
            answers.append(llm.generate(random_prompts(70, 7), scored(20)))
    assert answers[0] == answers[1]
