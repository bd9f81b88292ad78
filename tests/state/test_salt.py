"""Saved context is found again only under the salt that it was made with."""

from dataclasses import replace

from tests.support.context import ANSWER, ask, start
from tests.support.oracles.transformers_oracle import random_prompts


def test_a_store_keeps_salts_apart_across_a_restart(hybrid, tmp_path):
    stem, first, second = random_prompts(384, 20, 40)
    with start(hybrid, kv_store=tmp_path) as llm:
        ask(llm, stem + first, replace(ANSWER, cache_salt="ours"))
    with start(hybrid, kv_store=tmp_path) as llm:
        outputs = [ask(llm, stem + second, replace(ANSWER, cache_salt=salt)) for salt in ("", "theirs", "ours")]
    assert [each.cached_tokens for each in outputs] == [0, 0, len(stem)]
