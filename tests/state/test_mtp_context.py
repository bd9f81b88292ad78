"""An MTP head's state is saved in entries of its own, so saved context is shared with runs that have no head."""

import functools
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from stoker.state.pages import extend_keys, key_at
from stoker.state.pool import page_offset
from tests.support.context import ask, memory, start, wipe_device
from tests.support.models.heads import save_tiny_with_head
from tests.support.oracles.transformers_oracle import random_prompts

[PROMPT] = random_prompts(300)
SAVED = 256


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda family: save_tiny_with_head(tmp_path_factory.mktemp(family), family))


def entries(store, kinds):
    return {path.name: path for path in store.glob("*/*-*-*") if path.name.split("-")[1] in kinds}


def head_state(llm):
    """Returns the head's bytes for the saved prefix: those of its two chunks, and those of its snapshot."""
    keys, scheduler, pool = [], llm._scheduler, llm._loop._engine.model_runner.pool
    extend_keys(keys, PROMPT[:SAVED])
    both, own = pool.state_layout, pool.state_layout.without_mtp()
    pages = [memory(llm)[page_offset(page) :][own.page_bytes : both.page_bytes] for page in scheduler.pages.match(keys)]
    parts = [torch.cat(pages[:4]), torch.cat(pages[4:])]
    if both.recurrent_bytes > own.recurrent_bytes:
        [(offset, nbytes)] = pool.snapshot_extents(*scheduler.rows.match([key_at(keys, SAVED)]))
        parts.append(memory(llm)[offset:][own.recurrent_bytes : nbytes].clone())
    return parts


@pytest.mark.parametrize(("family", "kv_cache_dtype"), [("glm4_moe_lite", "fp8"), ("qwen4_exp_text", "auto")])
def test_context_is_shared_between_runs_with_and_without_a_head(saved, tmp_path, caplog, family, kv_cache_dtype):
    stores = {speculate: tmp_path / speculate for speculate in ("off", "mtp")}

    def started(speculate, store):
        llm = start(saved(family), speculate=speculate, kv_store=stores[store], kv_cache_dtype=kv_cache_dtype)
        wipe_device(llm)
        return llm

    with started("off", "off") as llm:
        first = ask(llm, PROMPT)
    with started("mtp", "mtp") as llm:
        ask(llm, PROMPT)
        computed = head_state(llm)
        wipe_device(llm)
        assert ask(llm, PROMPT).cached_tokens == SAVED
        assert all(part.any() for part in computed) and all(map(torch.equal, head_state(llm), computed))
    plain, with_head = (
        {name: path.read_bytes() for name, path in entries(store, ("chunk", "bundle")).items()}
        for store in stores.values()
    )
    assert plain and plain == with_head

    with started("off", "mtp") as llm:
        outputs = [ask(llm, PROMPT)]
    with started("mtp", "off") as llm:
        outputs.append(ask(llm, PROMPT))
        assert not any(part.any() for part in head_state(llm))
    assert [(output.cached_tokens, output.token_ids) for output in outputs] == [(SAVED, first.token_ids)] * 2
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_damaged_entry_of_the_head_becomes_zeros_which_are_never_saved(saved, tmp_path, caplog):
    keys = []
    extend_keys(keys, PROMPT)
    with start(saved("glm4_moe_lite"), speculate="mtp", kv_store=tmp_path, kv_host_memory="16MiB") as llm:
        first = ask(llm, PROMPT)
        computed = head_state(llm)
    [damaged] = tmp_path.glob(f"*/*-mtpchunk-{key_at(keys, 128).hex()}")
    damaged.write_bytes(damaged.read_bytes()[:-1])
    with start(saved("glm4_moe_lite"), speculate="mtp", kv_store=tmp_path, kv_host_memory="16MiB") as llm:
        wipe_device(llm)
        again = ask(llm, PROMPT)
        zeroed, intact = head_state(llm)
        ask(llm, PROMPT + PROMPT[:100])
    assert (again.cached_tokens, again.token_ids) == (SAVED, first.token_ids)
    assert not zeroed.any() and torch.equal(intact, computed[1]) and damaged.name in caplog.text
    assert not damaged.exists() and len(entries(tmp_path, ["mtpchunk"])) == 2  # the second chunk's, and the third's


def test_another_heads_entries_are_not_loaded(saved, tmp_path):
    model = shutil.copytree(saved("glm4_moe_lite"), tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    head = {name: tensor for name, tensor in tensors.items() if name.startswith("model.layers.3.")}
    for name, scale in (("one", 1), ("other", -1)):
        path = tmp_path / f"{name}.safetensors"
        save_file({key: scale * tensor for key, tensor in head.items()}, path)
        with start(model, draft_model=path, kv_store=tmp_path / "store") as llm:
            assert ask(llm, PROMPT).cached_tokens == (0 if name == "one" else SAVED)
            assert head_state(llm)[0].any() == (name == "one")
