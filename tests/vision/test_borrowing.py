"""The tower borrows memory from the expert cache between steps, and gives it back whatever happens."""

import gc
import threading
import weakref
from itertools import islice, pairwise

import pytest
import torch

from stoker import LLM, EngineError, Sampling
from stoker.engine.cache_resizer import CacheResizer
from stoker.engine.model_runner import ModelRunner
from stoker.vision.handover import Handover
from stoker.vision.qwen import QwenTower
from tests.support import context
from tests.support.models.seeing import picture, run_towers_as_on_a_gpu, save_seeing_model, user
from tests.support.oracles.transformers_oracle import scored
from tests.support.sleeping import stand_in_for_a_gpu

ANSWER, TEXT = scored(8, prompt_logprobs=None), [user("Hello")]
SLOTS, SLOT_BYTES = 96, 24576  # 32 slots are in the arena, and 4 in each segment
OPTIONS = {"moe_backend": "offload", "moe_cache_size": SLOTS, "num_tokens": 2048, "kv_host_memory": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_seeing_model(tmp_path_factory.mktemp("model"), "qwen3_5_moe", num_experts=32, moe_intermediate_size=32)


@pytest.fixture
def start(model, monkeypatch):
    """Returns a function that starts an engine with no spare memory, whose tower lacks that of `missing_slots`."""
    run_towers_as_on_a_gpu(monkeypatch)

    def started(device="cpu", missing_slots=10):
        llm = LLM(model, device=device, moe_cpu_threads=1, **OPTIONS)
        llm.set_gpu_memory(llm.gpu_memory()["used_bytes"])
        engine = llm._loop._engine
        reserved = engine.model_runner.resizer.occupancy.budget.parts.get("vision tower", 0)
        nbytes = engine.plan.max_step_tokens * engine.sizes.activation_bytes + reserved + missing_slots * SLOT_BYTES
        monkeypatch.setattr(llm._images.tower, "gpu_bytes", lambda tokens: nbytes)
        return llm

    return started


def images(count, first_seed=0):
    return [user(*(picture(40, 24, first_seed + index) for index in range(count)))]


def before_each_image(monkeypatch, action):
    embed = QwenTower.embed
    monkeypatch.setattr(QwenTower, "embed", lambda *given: (action(), embed(*given))[1])


@pytest.mark.parametrize(("missing_slots", "slots_left"), [(0, SLOTS), (10, SLOTS - 12), (64, 32)])
def test_it_takes_what_is_missing_and_gives_it_back(start, device, monkeypatch, missing_slots, slots_left):
    with start(device, missing_slots) as llm:
        seen, whole, expected = [], llm.gpu_memory(), llm.chat(TEXT, ANSWER)
        before_each_image(monkeypatch, lambda: seen.append(llm.gpu_memory()["expert_slots"]))
        for _ in range(2):
            llm.chat(images(2), ANSWER)
            assert seen == [slots_left] * 2
        assert llm.gpu_memory() == whole and llm.chat(TEXT, ANSWER).logprobs == expected.logprobs


def test_a_stream_gets_a_step_between_images_and_keeps_its_answer(start, device, monkeypatch):
    sampling, steps, outputs = Sampling(max_tokens=1500, temperature=0, ignore_eos=True), [], []
    with start(device) as llm:
        llm.chat(images(1, first_seed=9), ANSWER)  # loads the tower
        prompt, engine = llm.tokenize(images(5)), llm._loop._engine
        expected = [output.token_ids for output in islice(llm.stream(TEXT, sampling), 40)]
        context.wait_until_idle(llm)
        before_each_image(monkeypatch, lambda: steps.append(engine.decode_steps))

        def deliver(output):
            outputs.append(output)
            if len(outputs) == 1:
                llm.submit(prompt, Sampling(max_tokens=1), lambda _: is_answered.set())

        is_answered = threading.Event()
        cancel = llm.submit(TEXT, sampling, deliver)
        assert is_answered.wait(60)
        cancel()
    assert len(steps) == 5 and all(earlier < later for earlier, later in pairwise(steps))
    decoded_alone = min(steps[-1] - steps[0], len(expected))  # a step beside the images' prompt rounds otherwise
    assert [output.token_ids for output in outputs[:decoded_alone]] == expected[:decoded_alone]


def test_a_budget_that_cannot_lend_enough_fails_only_the_image(start):
    with start(missing_slots=65) as llm:
        whole = llm.gpu_memory()
        with pytest.raises(EngineError, match="Raise the budget, or lower --image-max-tokens"):
            llm.chat(images(1), ANSWER)
        assert llm.gpu_memory() == whole and llm.chat(TEXT, ANSWER).token_ids


@pytest.mark.parametrize(("kind", "message"), [(torch.OutOfMemoryError, "ran out of memory"), (KeyError, "KeyError")])
def test_a_tower_that_fails_frees_its_tensors_before_the_cache_grows(start, device, monkeypatch, kind, message):
    tensors, alive, grow_back = [], [], CacheResizer.grow_back

    def fail(module, x):
        tensors.extend(map(weakref.ref, (x, module.weight)))
        raise kind

    def note_and_grow(resizer):
        alive.extend(tensor() is not None for tensor in tensors)
        grow_back(resizer)

    with start(device) as llm:
        whole = llm.gpu_memory()
        with monkeypatch.context() as patch, pytest.raises(EngineError, match=message):
            patch.setattr(torch.nn.Linear, "forward", fail)
            patch.setattr(CacheResizer, "grow_back", note_and_grow)
            llm.chat(images(1), ANSWER)
        assert alive == [False, False] and llm.gpu_memory() == whole and llm.chat(images(1), ANSWER).token_ids


def test_a_tower_that_overflows_in_fp16_runs_in_bf16_unless_it_is_damaged(start, device, monkeypatch, caplog):
    forward, factor = torch.nn.Linear.forward, 2.0**20
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda module, x: forward(module, x * factor) / factor)
    with start(device) as llm:
        assert llm.chat(images(2), ANSWER).token_ids and caplog.text.count("overflowed") == 1
        factor = torch.inf
        with pytest.raises(EngineError, match="tower is damaged"):
            llm.chat(images(1, first_seed=2), ANSWER)


def test_memory_that_another_program_takes_meanwhile_comes_back_after_a_later_image(start, monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError

    with start() as llm:
        whole = llm.gpu_memory()
        with monkeypatch.context() as patch:
            patch.setattr("stoker.engine.cache_resizer.device_bytes", refuse)
            assert llm.chat(images(1), ANSWER).token_ids
        assert llm.gpu_memory()["used_bytes"] == whole["used_bytes"] - 12 * SLOT_BYTES
        llm.chat(images(1, first_seed=1), ANSWER)
        assert llm.gpu_memory() == whole


def test_a_cancelled_request_encodes_no_more_images(start, monkeypatch):
    cancels, encoded, is_submitted, has_ended = [], [], threading.Event(), threading.Event()
    before_each_image(monkeypatch, lambda: encoded.append(is_submitted.wait(60) and cancels[0]()))
    with start() as llm:
        cancels.append(llm.submit(images(4), ANSWER, lambda _: has_ended.set()))
        is_submitted.set()
        assert has_ended.wait(60)
        llm._images._job.result(60)
        assert len(encoded) == 1
        assert llm.chat(images(4), ANSWER).token_ids and len(encoded) == 4


@pytest.mark.parametrize("then", ["sleep", "close"])
def test_an_image_whose_request_has_left_borrows_nothing(start, monkeypatch, then):
    """The images' thread hands its work over only once the engine is idle, so nothing serves it."""
    stand_in_for_a_gpu(monkeypatch)
    has_arrived, has_left, loans = threading.Event(), threading.Event(), []
    run, lend = Handover.run, ModelRunner.lend_memory
    monkeypatch.setattr(Handover, "run", lambda *given: (has_arrived.set(), has_left.wait(60), run(*given))[2])
    monkeypatch.setattr(ModelRunner, "lend_memory", lambda *given: loans.append(1) or lend(*given))
    with start() as llm:
        cancel = llm.submit(images(1), ANSWER, lambda _: None)
        assert has_arrived.wait(60)
        cancel()
        llm.sleep()
        has_left.set()
        if then == "sleep":
            assert llm.chat(images(1, first_seed=1), ANSWER).token_ids
    assert len(loans) == (then == "sleep") and not llm._images.is_busy


def test_it_sees_the_same_after_sleep(start, device, monkeypatch):
    if device == "cpu":
        stand_in_for_a_gpu(monkeypatch)
    with start(device) as llm:
        [span], whole = llm.tokenize(images(1)).spans, llm.gpu_memory()
        llm.chat(images(1), ANSWER)
        expected = llm._images._embeddings.pop(span.image.digest)
        llm.sleep()
        llm.chat([user("Again", picture(40, 24))], ANSWER)
        assert torch.equal(llm._images.cached(span.image), expected) and llm.gpu_memory() == whole


def test_an_image_is_decoded_once(start, monkeypatch):
    prepared, prepare = [], QwenTower.prepare
    monkeypatch.setattr(QwenTower, "prepare", lambda *given: prepared.append(1) or prepare(*given))
    with start() as llm:
        llm.chat(images(3), ANSWER)
        assert len(prepared) == 3 and not llm._images._prepared


@pytest.mark.gpu
def test_nothing_of_the_tower_stays_on_the_gpu(start):
    with start("cuda") as llm:
        llm.chat(TEXT, ANSWER)
        context.wait_until_idle(llm)
        gc.collect()
        before = torch.accelerator.memory_allocated()
        llm.chat(images(2), ANSWER)
        llm.chat(TEXT, ANSWER)
        context.wait_until_idle(llm)
        assert torch.accelerator.memory_allocated() <= before + (64 << 10)
