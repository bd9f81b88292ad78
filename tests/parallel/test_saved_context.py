"""Saved context with several ranks, each of which saves and loads its own shard."""

import openai
import pytest

from tests.support.context import ask, hits, start
from tests.support.models.chat_models import save_chat_model
from tests.support.models.checkpoints import save_tiny
from tests.support.oracles.transformers_oracle import random_prompts
from tests.support.processes import address_of, started

[PROMPT] = random_prompts(420)


def clear_prefix_cache(llm):
    llm._scheduler.pages.forget()
    llm._scheduler.rows.forget()


def shards(folder):
    """Returns each rank's files. A file's name starts with its rank's fingerprint."""
    by_rank = {}
    for path in sorted(folder.rglob("*-chunk-*")):
        by_rank.setdefault(path.name.split("-")[0], []).append(path)
    return list(by_rank.values())


@pytest.mark.parametrize(
    "family", ["qwen3_moe", *(pytest.param(x, marks=pytest.mark.slow) for x in ("gpt_oss", "qwen3_next"))]
)
def test_context_is_restored_from_each_ranks_ram(forked, tmp_path, device, family):
    with start(save_tiny(tmp_path, family), device, tp_size=2, kv_host_memory="64MiB") as llm:
        ask(llm, PROMPT)
        kept = ask(llm, PROMPT[:400])
        clear_prefix_cache(llm)
        for other in random_prompts(*[500] * 5, seed=1):  # they overwrite the pool on every rank
            ask(llm, other)
        loaded = ask(llm, PROMPT[:400])
        assert loaded == kept and hits(llm)["host"] == loaded.cached_tokens == 384


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["missing", "corrupt"])
@pytest.mark.parametrize("rank", [0, 1])
def test_an_entry_counts_only_if_every_rank_has_it(forked, tiny_model, tmp_path, fault, rank):
    with start(tiny_model, tp_size=2, kv_store=tmp_path) as llm:
        ask(llm, PROMPT[:300])
        expected = ask(llm, PROMPT[:128] + PROMPT[:200])
    files = [path for path in shards(tmp_path)[rank] if int.from_bytes(path.read_bytes()[8:16], "little") == 256]
    for path in files:
        path.unlink() if fault == "missing" else path.write_bytes(path.read_bytes()[:-4] + b"oops")
    with start(tiny_model, tp_size=2, kv_store=tmp_path) as llm:
        assert ask(llm, PROMPT[:128] + PROMPT[:200]) == expected and expected.cached_tokens == 128
        clear_prefix_cache(llm)
        assert ask(llm, PROMPT[:128] + PROMPT[:200]).cached_tokens == 256  # the last save has replaced the bad entry


@pytest.mark.slow
def test_context_saved_with_another_number_of_ranks_is_not_loaded(forked, tiny_model, tmp_path):
    for ranks in (2, 1, 4):  # with two KV heads, rank 0 keeps the same head among two ranks as among four
        with start(tiny_model, tp_size=ranks, kv_store=tmp_path) as llm:
            assert ask(llm, PROMPT).cached_tokens == 0
    assert len(shards(tmp_path)) == 7


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_deepseek_v4_on_four_ranks_resumes_identically_after_a_restart(tmp_path, granite):
    model = save_chat_model(tmp_path / "model", "deepseek-v4", granite, o_groups=4)
    flags = "--device", "cpu", "--port", 0, "--tp-size", 4, "--moe-backend", "offload", "--kv-min-load", 0
    flags += "--kv-host-memory", 0, "--kv-store", tmp_path / "kv"
    seen = []
    for prompts in ([PROMPT[:400], PROMPT], [PROMPT]):
        with (
            started("serve", model, *flags) as server,
            openai.OpenAI(base_url=address_of(server), api_key="-") as client,
        ):
            for prompt in prompts:
                reply = client.completions.create(model="m", prompt=prompt, max_tokens=12, temperature=0, logprobs=3)
            seen.append((reply.choices, reply.usage.prompt_tokens_details.cached_tokens))
            server.terminate()
            server.wait(120)
    assert seen[0] == seen[1] and seen[1][1] == 384
