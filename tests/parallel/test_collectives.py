"""Collectives, mostly in a process group of one rank, which runs the same code as several and needs only one GPU."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stoker import LLM
from stoker.hardware import collectives
from stoker.hardware.collectives import Collectives
from stoker.hardware.device import Device
from stoker.parallel.rendezvous import SingleRank
from tests.support.models.checkpoints import save_tiny
from tests.support.oracles.recording import recording
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, random_prompts, scored


class RecordingGroup:
    def __init__(self, group):
        self.group, self.calls = group, []

    def __getattr__(self, name):
        self.calls.append(name)
        return getattr(self.group, name)


@pytest.mark.parametrize("family", ["qwen3_next", "gemma4_text"])
@recording()
def test_a_layer_has_two_reductions_and_a_cuda_graph_captures_them(tmp_path, monkeypatch, device, family):
    groups = []

    def join(self, on):
        groups.append(RecordingGroup(Collectives.join(on, 0, 1, tmp_path).group))
        return Collectives(groups[0])

    monkeypatch.setattr(SingleRank, "connect_devices", join)
    model, prompts = save_tiny(tmp_path, family), random_prompts(20)
    with LLM(model, device=device, moe_backend="hybrid", moe_cache_size=6, max_running_requests=1) as llm:
        [group], one_step = groups, ["allreduce"] * (1 + 2 * 3) + ["_allgather_base"]  # with the embedding and the head
        captured, group.calls = group.calls, []
        outputs = llm.generate(prompts, scored(9, prompt_logprobs=None))
    if device == "cuda":
        assert group.group.name() == "nccl" and captured[-len(one_step) :] == one_step
        assert group.calls == ["broadcast"] * 9
    else:  # a CPU's graphs call back into Python
        assert group.calls == [*one_step, "broadcast"] * 9
    assert_as_close_as_bf16(model, prompts, outputs)


@pytest.mark.slow
def test_a_collective_waits_for_a_paused_rank_beyond_the_join_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(collectives, "_JOIN_TIMEOUT", collectives._JOIN_TIMEOUT / 10)

    def run_rank(rank):
        group, values = Collectives.join(Device("cpu"), rank, 2, tmp_path), torch.ones(1)
        time.sleep(rank * (collectives._JOIN_TIMEOUT.seconds + 0.5))
        group.all_reduce(values)
        return values.item(), group  # the group must stay alive, or it closes its connections

    with ThreadPoolExecutor(2) as threads:
        assert [total for total, _ in threads.map(run_rank, range(2))] == [2, 2]
