"""The benchmarks of lookup drafts count what was drafted and accepted."""

import json
import random

import pytest

pytestmark = pytest.mark.slow


def save_session(path, prompt, answer):
    messages = [("user", {"type": "text", "text": prompt})]
    messages.append(("assistant", {"type": "toolCall", "name": "write", "arguments": {"content": answer}}))
    path.write_text("\n".join(json.dumps({"message": {"role": role, "content": [part]}}) for role, part in messages))
    return path


def test_a_copied_file_is_drafted_and_a_new_one_is_not(run_benchmark, tmp_path):
    words = [*map(str.lower, dir(random)), *map(str.lower, dir(json)), *map(str.lower, dir(pytest))]
    file, other = (" ".join(random.Random(seed).choices(words, k=400)).replace("_", " ") for seed in (0, 1))
    copied = run_benchmark("lookup", save_session(tmp_path / "copy.jsonl", file, file), "--save-to", tmp_path)
    new = run_benchmark("lookup", save_session(tmp_path / "new.jsonl", file, other))
    assert [line["row_cost"] for line in copied] == [0.1, 0.35, 0.7]
    assert copied[0]["tokens_per_step"] > 5 and copied[0]["speed_up"] > copied[-1]["speed_up"] > 1
    assert all(line["tokens_per_step"] < 1.5 for line in new)
    [(_, answer)] = json.loads((tmp_path / "agent-turns.json").read_text())
    assert len(answer) - 1 == copied[0]["tokens"]


def test_both_prompts_get_the_same_answer_with_drafts(run_benchmark, chat_models):
    lines = run_benchmark("speculation", chat_models("granite"), "--tokens", 12, "--repeats", 1)
    assert [(line["case"], line["is_same_answer"]) for line in lines] == [("rewrite", True), ("story", True)]
