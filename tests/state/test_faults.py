"""A fault in saved context costs a recompute and one warning. It never changes an answer or leaks a page."""

import errno
import logging
import queue
import random
import threading

import pytest

from stoker.engine.core import Engine
from stoker.output import join
from stoker.state.offload import connector
from stoker.state.offload.stores import guard
from stoker.state.offload.stores.folder import FolderStore
from stoker.state.offload.stores.memory import MemoryStore
from stoker.state.pages import extend_keys, key_at
from tests.support.context import ANSWER, PATIENCE_S, ask, start, wait_until_idle, wipe_device
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, random_prompts, scored

[PROMPT] = random_prompts(400)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def file_of(folder, kind, tokens):
    keys = []
    extend_keys(keys, PROMPT)
    [path] = folder.glob(f"*/*-{kind}-{key_at(keys, tokens).hex()}")
    return path


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "checksum": flip_a_bit,
    "bytes instead of": lambda path: path.write_bytes(path.read_bytes()[:1000]),
    "position": lambda path: path.write_bytes(file_of(path.parents[1], "chunk", 128).read_bytes()),
}


@pytest.mark.parametrize("cause", DAMAGE)
@pytest.mark.parametrize(("family", "cached"), [("qwen3_moe", 128), ("qwen3_next", 0)])
def test_a_bad_chunk_is_computed_again_and_replaced(models, tmp_path, caplog, cause, family, cached):
    with start(models(family), kv_store=tmp_path) as llm:
        ask(llm, PROMPT)
        DAMAGE[cause](file_of(tmp_path, "chunk", 256))
        outputs = [wipe_device(llm) or ask(llm, PROMPT) for _ in range(2)]
    assert [output.cached_tokens for output in outputs] == [cached, 384]
    [warning] = warnings(caplog)
    assert cause in warning and str(tmp_path) in warning
    assert_as_close_as_bf16(models(family), [PROMPT] * 2, outputs)


@pytest.mark.parametrize(("kind", "damage"), [("bundle", flip_a_bit), ("chunk", lambda path: path.unlink())])
def test_an_earlier_snapshot_is_used_if_the_last_is_damaged_or_lacks_a_chunk(hybrid, tmp_path, kind, damage):
    with start(hybrid, kv_store=tmp_path) as llm:
        ask(llm, PROMPT[:150])
        ask(llm, PROMPT)
        damage(file_of(tmp_path, kind, 384))
        wipe_device(llm)
        output = ask(llm, PROMPT)
    assert output.cached_tokens == 128
    assert_as_close_as_bf16(hybrid, [PROMPT], [output])


def test_a_full_disk_leaves_no_snapshot_without_its_chunks_and_can_still_be_read(hybrid, tmp_path, monkeypatch, caplog):
    def refuse_chunks(self, name, blob, put=FolderStore.put):
        if "chunk" in name:
            raise OSError(errno.ENOSPC, "No space left on device")
        put(self, name, blob)

    with start(hybrid, kv_store=tmp_path) as llm:
        ask(llm, PROMPT[:150])
        monkeypatch.setattr(FolderStore, "put", refuse_chunks)
        ask(llm, PROMPT)
        wipe_device(llm)
        assert ask(llm, PROMPT).cached_tokens == 128
    assert len(list(tmp_path.glob("*/*bundle*"))) == 1
    [warning] = warnings(caplog)
    assert "No space left" in warning


@pytest.mark.parametrize("call", ["has", "get"])
def test_a_store_that_hangs_is_given_up(models, tmp_path, monkeypatch, caplog, call):
    unblock = threading.Event()
    with start(models("qwen3_moe"), kv_store=tmp_path) as llm:
        expected = ask(llm, PROMPT)
        wipe_device(llm)
        monkeypatch.setattr(guard, "CALL_SECONDS", 0.05)
        monkeypatch.setattr(FolderStore, call, lambda *_: unblock.wait())
        assert ask(llm, PROMPT) == expected
    unblock.set()
    [warning] = warnings(caplog)
    assert "takes too long" in warning


def test_a_load_that_is_slower_than_computing_is_given_up(models, monkeypatch, caplog):
    with start(models("qwen3_moe"), kv_host_memory="64MiB") as llm:
        expected = ask(llm, PROMPT)
        wipe_device(llm)
        monkeypatch.setattr(llm._scheduler.offloading.policy, "patience_seconds", lambda tokens: 0)
        assert ask(llm, PROMPT) == expected
    [warning] = warnings(caplog)
    assert "too slow" in warning


@pytest.fixture
def gate(monkeypatch):
    """Blocks a method of the RAM store. Gives two events: one is set on a call, and the other lets it go on."""
    reached, opened = threading.Event(), threading.Event()

    def close(method):
        call = getattr(MemoryStore, method)
        monkeypatch.setattr(MemoryStore, method, lambda *given: (reached.set(), opened.wait(), call(*given))[-1])
        return reached, opened

    yield close
    opened.set()


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_other_requests_decode_while_one_loads(hybrid, gate, is_cancelled):
    pieces = queue.SimpleQueue()
    with start(hybrid, kv_host_memory="64MiB") as llm:
        ask(llm, PROMPT)
        wipe_device(llm)
        reached, opened = gate("get_pinned")
        cancel = llm.submit(PROMPT, ANSWER, pieces.put)
        assert reached.wait(PATIENCE_S)
        assert len(llm.generate([[1, 2, 3]], ANSWER)[0].token_ids) == ANSWER.max_tokens
        assert pieces.empty()
        if is_cancelled:
            cancel()
            assert pieces.get(timeout=PATIENCE_S).finish_reason == "cancelled"
            assert llm.status()["kv_tokens_used"] == 384
        opened.set()
        wait_until_idle(llm)
    assert is_cancelled or pieces.get().cached_tokens == 384


def test_a_blocked_save_holds_its_pages_and_later_saves_are_skipped_but_loads_go_on(models, gate, monkeypatch):
    monkeypatch.setattr(connector, "MAX_SAVES", 1)
    first, second = random_prompts(140, 140, seed=1)
    with start(models("qwen3_moe"), kv_host_memory="64MiB") as llm:
        ask(llm, PROMPT)
        wipe_device(llm)
        _, opened = gate("put")
        outputs = [llm.generate([prompt], ANSWER)[0] for prompt in (first, second, PROMPT)]
        assert outputs[-1].cached_tokens == 384
        assert (llm.status()["kv_tokens_used"], llm.status()["kv_saves_skipped"]) == (128, 2)
        opened.set()
        wait_until_idle(llm)
        wipe_device(llm)
        assert [ask(llm, prompt).cached_tokens for prompt in (first, second)] == [128, 0]


def make_unreliable(monkeypatch, rng):
    def get(self, name, get=MemoryStore.get):
        blob, luck = get(self, name), rng.random()
        return blob if luck > 0.1 or blob is None else rng.choice([None, blob[:-1], memoryview(bytes(len(blob)))])

    def get_pinned(self, name, get_pinned=MemoryStore.get_pinned):
        return get_pinned(self, name) if rng.random() < 0.5 else None

    def put(self, name, blob, put=FolderStore.put):
        if rng.random() < 0.1:
            raise OSError(errno.EIO, "Input/output error")
        put(self, name, blob)

    monkeypatch.setattr(MemoryStore, "get", get)
    monkeypatch.setattr(MemoryStore, "get_pinned", get_pinned)
    monkeypatch.setattr(FolderStore, "put", put)
    monkeypatch.setattr(guard, "REST_SECONDS", 0)
    monkeypatch.setattr(connector, "MAX_SAVES", 3)
    monkeypatch.setattr(Engine, "_may_run_ahead", lambda self, pending: True)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next", "gpt_oss"])
def test_a_random_mix_of_saves_loads_aborts_evictions_and_faults_changes_no_answer(
    models, device, tmp_path, monkeypatch, family, seed
):
    rng, stems = random.Random(seed), random_prompts(520, 520, 520, seed=seed)
    make_unreliable(monkeypatch, random.Random(seed))
    sizes = {"num_tokens": 896, "max_running_requests": 3, "max_step_tokens": rng.choice([100, 600])}
    prompts, outputs = [], []
    with start(models(family), device, kv_host_memory="2MiB", kv_store=tmp_path, kv_store_size="3MiB", **sizes) as llm:
        for _ in range(7):
            batch = [
                rng.choice(stems)[: rng.choice([130, 250, 380, 520])] + rng.choices(range(256), k=rng.randrange(8))
                for _ in range(rng.randint(2, 5))
            ]
            inboxes = [queue.SimpleQueue() for _ in batch]
            cancels = [
                llm.submit(prompt, scored(rng.choice([1, 40]), prompt_logprobs=None), inbox.put)
                for prompt, inbox in zip(batch, inboxes, strict=True)
            ]
            for prompt, inbox in zip(batch, inboxes, strict=True):
                pieces = [inbox.get(timeout=PATIENCE_S)]
                if rng.random() < 0.3:
                    rng.choice(cancels)()
                while not pieces[-1].finish_reason:
                    pieces.append(inbox.get(timeout=PATIENCE_S))
                if (output := join(pieces)).token_ids:
                    prompts.append(prompt)
                    outputs.append(output)
        wait_until_idle(llm)
        tiers = llm.status()["kv_tiers"]
    assert tiers["host"]["read_bytes"] + tiers["disk"]["read_bytes"]
    assert_as_close_as_bf16(models(family), prompts, outputs)
