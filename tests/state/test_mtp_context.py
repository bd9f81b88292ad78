"""An MTP head's state is saved in entries of its own, so saved context is shared with runs that have no head."""

import functools
import logging

import pytest
import torch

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
