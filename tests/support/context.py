"""Helpers for tests of saved context: they start an engine, wait for its transfers, and inspect its KV pool."""

import time

import torch

from stoker import LLM
from stoker.state.pages import extend_keys, key_at
from stoker.state.pool import page_offset
from tests.support.oracles.transformers_oracle import scored

PATIENCE_S = 60  # reached only by a test that fails
ANSWER = scored(6, prompt_logprobs=None)


def start(model, device="cpu", **options):
    """Starts an engine on the `offload` backend, where equal state gives bitwise equal answers."""
    defaults = {
        "moe_backend": "offload",
        "moe_cache_size": 4,
        "num_tokens": 2048,
        "kv_min_load": 0,
        "kv_host_memory": 0,
    }
    return LLM(model, device=device, **defaults | options)


def wait_until_idle(llm):
    """Waits until every transfer has ended, and checks that every page and state row has been released."""
    scheduler, deadline = llm._scheduler, time.monotonic() + PATIENCE_S
    while llm._loop._engine.busy or any(pool.available < pool.total for pool in (scheduler.pages, scheduler.rows)):
        assert time.monotonic() < deadline and not llm.error
        time.sleep(0.002)
    if scheduler.offloading:
        scheduler.offloading.connector.tiers.flush()


def ask(llm, prompt, sampling=ANSWER):
    [output] = llm.generate([prompt], sampling)
    wait_until_idle(llm)
    return output


def wipe_device(llm):
    """Evicts every prefix and overwrites its memory, so that leftovers cannot pass for what was loaded."""
    llm._scheduler.pages.forget()
    llm._scheduler.rows.forget()
    pool = llm._loop._engine.model_runner.pool
    extents = [(page_offset(page), pool.state_layout.page_bytes) for page in pool.page_ids]
    for offset, nbytes in extents + [part for row in range(llm._plan.rows) for part in pool.snapshot_extents(row)]:
        memory(llm)[offset : offset + nbytes] = 0xFF
    llm._loop._engine.device.synchronize()


def memory(llm):
    """Returns the bytes of the whole arena."""
    recurrent = llm._loop._engine.model_runner.pool._recurrent
    return recurrent.new_empty(0).set_(recurrent.untyped_storage())


def state_of(llm, prefix):
    """Returns every byte that the device keeps in order to resume from `prefix`."""
    keys, scheduler, pool = [], llm._scheduler, llm._loop._engine.model_runner.pool
    extend_keys(keys, prefix)
    extents = [(page_offset(page), pool.state_layout.page_bytes) for page in scheduler.pages.match(keys)]
    assert len(extents) == len(keys)
    if pool.state_layout.needs_snapshots:
        [row] = scheduler.rows.match([key_at(keys, len(prefix))])
        extents += pool.snapshot_extents(row)
    return torch.cat([memory(llm)[offset : offset + nbytes] for offset, nbytes in extents]).cpu()


def hits(llm):
    """Returns the prompt tokens that each tier has supplied, for the tiers that have supplied any."""
    return {tier: figures["hit_tokens"] for tier, figures in llm.status()["kv_tiers"].items() if figures["hit_tokens"]}
