"""Fill-in-the-middle, by `suffix` and by `/infill`."""

import itertools
import json
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from stoker import Output, StokerError
from stoker.chat.infill import InfillFormat, OtherFile
from stoker.server.apis import infill
from tests.support.models.chat_models import byte_format

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # openai marks Completions so

PREFIX, SUFFIX = "def add(a, b):\n    ", "\n\nprint(add(1, 2))\n"
PROMPT = f"<fim_prefix>{PREFIX}<fim_suffix>{SUFFIX}<fim_middle>"
GAP = {"input_prefix": PREFIX, "input_suffix": SUFFIX}


def fill(http, **fields):
    return http.post("/infill", json=GAP | fields).raise_for_status().json()


def test_both_routes_continue_the_prompt_that_transformers_would_write(client, http, tiny_chat_model):
    ids, greedy = AutoTokenizer.from_pretrained(tiny_chat_model).encode(PROMPT), {"max_tokens": 5, "temperature": 0}
    by_hand = client.completions.create(model="m", prompt=ids, **greedy)
    by_suffix = client.completions.create(model="m", prompt=PREFIX, suffix=SUFFIX, **greedy)
    reply = fill(http, input_prefix=PREFIX[:-4], prompt=PREFIX[-4:], **greedy)
    assert by_suffix.choices[0].text == reply["content"] == by_hand.choices[0].text
    assert by_suffix.usage.prompt_tokens == reply["tokens_evaluated"] == len(ids)
    assert (reply["stop_type"], reply["tokens_predicted"], reply["truncated"]) == ("limit", 5, False)


def test_a_marker_ends_the_answer_but_is_text_in_a_file(running, say):
    say(running, *["return a + b<fim_pad> and more"] * 2)
    spelt = running.client.completions.create(model="m", prompt="", suffix="<fim_middle>")
    assert spelt.usage.prompt_tokens > 4 and spelt.choices[0].text == "return a + b"
    events = running.http.post("/infill", json=GAP | {"stream": True}).text.split("\n\n")[:-1]
    *chunks, last = (json.loads(event.removeprefix("data: ")) for event in events)
    assert "".join(chunk["content"] for chunk in chunks) == "return a + b"
    assert not any(chunk["stop"] for chunk in chunks) and (last["stop"], last["stop_type"]) == (True, "eos")


def test_what_an_editors_plug_in_sends_is_honoured(running, say):
    prompts = say(running, "", "if a:\n        return b\n  print(a)\n")
    fields = {
        "id_slot": 0,
        "input_extra": [{"filename": "maths.py", "text": "ZERO = 0", "time": 1}],
        "samplers": ["top_k", "top_p", "infill"],
        "t_max_prompt_ms": 500,
        "response_fields": ["content", "timings/prompt_n", "truncated", "no/such/field"],
    }
    assert fill(running.http, **fields, n_predict=0)["content"] == ""  # which only fills the cache
    reply = fill(running.http, **fields, n_predict=64, n_indent=4, t_max_predict_ms=10**9)
    assert reply.pop("timings/prompt_n") and reply == {"content": "if a:\n        return b\n  ", "truncated": False}
    assert prompts[1] == f"--- maths.py\nZERO = 0\n\n{PROMPT}"


def test_a_stop_string_is_reported(running, say):
    say(running, "one; two")
    reply = fill(running.http, stop=[";"])
    assert (reply["content"], reply["stop_type"], reply["stopping_word"]) == ("one", "word", ";")


def test_a_list_of_samplers_turns_off_the_others():
    fields = infill.InfillFields.checked(GAP | {"samplers": ["top_k"], "top_k": 9, "min_p": 0.5})
    sampling = fields.sampling({"temperature": 0.6, "repetition_penalty": 2})
    assert (sampling.top_k, sampling.min_p, sampling.temperature, sampling.has_penalties) == (9, 0, 1, False)


def test_once_the_time_is_up_the_answer_ends_with_its_line(monkeypatch):
    seconds = itertools.count(1)
    monkeypatch.setattr(infill, "time", SimpleNamespace(perf_counter=lambda: next(seconds)))
    limits = infill.LineLimits(0, 1500)
    pieces = [limits.add(Output(text=text)) for text in ("a\n", "b", "c\nd")]
    assert [(piece.text, piece.finish_reason) for piece in pieces] == [("a\n", None), ("b", None), ("c\n", "length")]


def test_other_files_make_way_but_the_gaps_own_text_is_never_cut(running, say):
    prompts = say(running, "x")
    files = [{"filename": "old.py", "text": "word " * 600}, {"filename": "new.py", "text": "word"}]
    assert fill(running.http, input_extra=files)["truncated"] and prompts == [f"--- new.py\nword\n\n{PROMPT}"]
    refused = running.http.post("/infill", json=GAP | {"input_suffix": "word " * 600})
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_qwens_markers_for_several_files_and_a_model_with_none(tmp_path):
    markers = [f"<|{name}|>" for name in ("fim_prefix", "fim_suffix", "fim_middle", "repo_name", "file_sep")]
    tokenizer = byte_format(tmp_path / "with", "qwen-xml", "a", markers).tokenizer
    prompt, _ = InfillFormat(tokenizer, 999).prompt_with_files("A", "B", [OtherFile("f.py", "C\n")], 9)
    assert tokenizer.decode(prompt) == (
        "<|repo_name|>project\n<|file_sep|>f.py\nC\n<|file_sep|>current_file\n<|fim_prefix|>A<|fim_suffix|>B<|fim_middle|>"
    )
    with pytest.raises(StokerError, match="cannot fill in the middle"):
        InfillFormat(byte_format(tmp_path / "without", "qwen-xml", "a").tokenizer, 999).prompt("A", "B")
