"""A tier gives back the bytes that were saved, and the answer equals that of a run which kept them on the device."""

import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.context import ask, hits, start, state_of, wipe_device
from tests.support.oracles.recording import recording
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, random_prompts

STEM, FIRST, SECOND = random_prompts(384, 20, 40)


def kept_on_the_device(llm):
    ask(llm, STEM + FIRST)
    return state_of(llm, STEM), ask(llm, STEM + SECOND)


def check_restored(llm, tier, state, kept):
    restored = ask(llm, STEM + SECOND)
    assert hits(llm)[tier] == restored.cached_tokens == len(STEM)
    assert torch.equal(state_of(llm, STEM), state)
    assert restored == kept


@pytest.mark.parametrize("dtype", ["auto", "fp8"])
@recording()
def test_context_is_restored_from_ram(model, device, dtype):
    with start(model, device, kv_host_memory="64MiB", kv_cache_dtype=dtype) as llm:
        state, kept = kept_on_the_device(llm)
        wipe_device(llm)
        check_restored(llm, "host", state, kept)
    if dtype == "auto":
        assert_as_close_as_bf16(model, [STEM + SECOND], [kept])


@pytest.mark.parametrize("family", ["deepseek_v3", "kimi_k2", "kimi_k25", "glm4_moe"])
def test_context_is_restored_from_ram_in_the_large_families(models, family, device):
    test_context_is_restored_from_ram(models(family), device, "auto")


def check_across_a_restart(model, device, store, tier, host_memory):
    with start(model, device, kv_store=store, kv_host_memory=host_memory) as llm:
        state, kept = kept_on_the_device(llm)
    with start(model, device, kv_store=store, kv_host_memory=host_memory, num_tokens=1024) as llm:
        check_restored(llm, tier, state, kept)


@pytest.mark.parametrize("host_memory", [0, "64MiB"])
def test_context_is_restored_from_a_folder_after_a_restart(model, device, tmp_path, host_memory):
    check_across_a_restart(model, device, tmp_path, "disk", host_memory)


@pytest.mark.slow
def test_context_is_restored_from_valkey_after_a_restart(model, valkey):
    check_across_a_restart(model, "cpu", valkey.url, "valkey", 0)


def test_context_is_saved_if_the_engine_closes_right_after_a_request(hybrid, tmp_path):
    with start(hybrid, kv_store=tmp_path, kv_host_memory="64MiB") as llm:
        llm.generate([STEM + FIRST])
    with start(hybrid, kv_store=tmp_path) as llm:
        assert ask(llm, STEM + SECOND).cached_tokens == len(STEM)


def test_closing_frees_the_pool_and_the_tier(hybrid):
    with start(hybrid, kv_host_memory="64MiB") as llm:
        ask(llm, STEM)
        held = [
            weakref.ref(each)
            for each in (llm._loop._engine.model_runner.pool, llm._scheduler.offloading.connector._load_mover)
        ]
    assert [each() for each in held] == [None, None]
    assert llm.status()["kv_tiers"]["host"]["used_bytes"] == 0


def test_a_load_leaves_alone_the_pages_that_are_resident(models):
    with start(models("qwen3_moe"), kv_host_memory="64MiB") as llm:
        state, kept = kept_on_the_device(llm)
        pages = llm._scheduler.pages
        pages.release(pages.acquire((), pages.total - 5))  # evicts all but five pages: one chunk and one more page
        assert ask(llm, STEM + SECOND) == kept
        assert hits(llm) == {"device": len(STEM) + 160, "host": len(STEM) - 160}
        assert torch.equal(state_of(llm, STEM), state)


def test_a_short_stored_prefix_is_computed_again(model):
    with start(model, kv_host_memory="64MiB", kv_min_load=len(STEM) + 1) as llm:
        ask(llm, STEM + FIRST)
        wipe_device(llm)
        assert ask(llm, STEM + SECOND).cached_tokens == 0


def test_a_copy_of_a_model_shares_its_entries_and_a_fine_tune_does_not(models, tmp_path):
    original, store = models("qwen3_next"), tmp_path / "store"
    copy = shutil.copytree(original, tmp_path / "copy")

    def cached(model, **options):
        with start(model, kv_store=store, **options) as llm:
            return ask(llm, STEM + FIRST).cached_tokens

    assert [cached(original), cached(copy), cached(copy, kv_cache_dtype="fp8")] == [0, len(STEM), 0]
    config = (copy / "config.json").read_text()
    assert "10000.0" in config
    (copy / "config.json").write_text(config.replace("10000.0", "20000.0"))  # RoPE's base
    assert cached(copy) == 0
    (copy / "config.json").write_text(config)
    tensors = load_file(original / "model.safetensors")
    tensors["model.layers.1.mlp.experts.1.up_proj.weight"][5, 5] += 1
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    assert cached(copy) == 0


def test_stored_bytes_grow_linearly_over_a_conversation(hybrid):
    history, stored = [], []
    with start(hybrid, kv_host_memory="64MiB") as llm:
        for turn in random_prompts(*[250] * 6):
            history += turn
            history += ask(llm, history).token_ids
            stored.append(llm.status()["kv_tiers"]["host"]["written_bytes"])
    assert len(set(torch.tensor(stored[1:]).diff().tolist())) == 1
    assert stored[1] < stored[2]
