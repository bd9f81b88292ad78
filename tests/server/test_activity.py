"""What the server tells of each request: llama-server's timings and progress, the log's line and the page's rows."""

import json
import logging
import os
import re
import select
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest

from stoker import Output
from stoker.engine.request import Request
from stoker.server.activity import log_writer, record
from stoker.server.activity.timings import PromptProgress, Timings
from tests.server.conftest import serving
from tests.server.test_metrics import PATIENCE_S, scrape_until

SECRET = "hunter2"
ASK = {"messages": [{"role": "user", "content": SECRET}]}
THINKS = "Let me see.</think>Yes."
BODIES = {
    "/v1/completions": {"prompt": SECRET, "max_tokens": 99},
    "/v1/chat/completions": ASK,
    "/v1/responses": {"input": SECRET},
    "/v1/messages": ASK | {"max_tokens": 99, "thinking": {"type": "adaptive"}},
}


@pytest.fixture(scope="module")
def running(chat_models):
    with serving(chat_models("glm-4.7"), max_step_tokens=32) as running:
        yield running


@pytest.fixture
def logged(caplog, running):
    """Returns the log's lines without their times, once every request has ended."""
    caplog.set_level(logging.INFO, "stoker")

    def lines():
        deadline = time.monotonic() + PATIENCE_S
        while any(row["is_open"] for row in rows(running)):
            assert time.monotonic() < deadline
        return [
            (each.levelname, each.getMessage().split(" ", 2)[2]) for each in caplog.records if each.name == "stoker"
        ]

    return lines


def rows(running):
    return running.http.get("/page/figures").json()["requests"]


def events(running, path, body):
    text = running.http.post(path, json=body | {"stream": True}).raise_for_status().text
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def test_timings_match_a_worked_example():
    timings = Timings(prompt_tokens=1100, arrived=8.0)
    for done, at in ((100, 10.0), (600, 11.0), (300, 11.5), (1100, 12.0)):  # the third follows a preemption
        timings.add_progress(0, 100, done, at)
    for choice, tokens, at in ((0, 1, 12.0), (1, 1, 12.1), (0, 3, 12.25), (1, 2, 12.5)):
        timings.add_piece(choice, Output(token_ids=[1] * tokens), at)
    assert timings.progress() == PromptProgress(total=1100, cache=100, processed=1100, time_ms=2000)
    assert timings.report() == {
        "cache_n": 100,
        **{"prompt_n": 1000, "prompt_ms": 2000, "prompt_per_token_ms": 2, "prompt_per_second": 500},
        **{"predicted_n": 7, "predicted_ms": 500, "predicted_per_token_ms": 100, "predicted_per_second": 10},
    }
    assert timings.remarks() == ["waited 2.0 s to start"]


@pytest.mark.parametrize("path", BODIES)
def test_every_api_has_timings_once_and_one_line_that_agrees_with_its_usage(running, say, logged, path):
    say(running, THINKS, THINKS)
    reply = running.http.post(path, json=BODIES[path]).json()
    [streamed] = [event["timings"] for event in events(running, path, BODIES[path]) if "timings" in event]
    usage, timings = reply["usage"], reply["timings"]
    prompt, new = (usage.get(old) or usage[name] for old, name in _USAGE_NAMES)
    assert (timings["prompt_n"] + timings["cache_n"], timings["predicted_n"]) == (prompt, new)
    assert (streamed["prompt_n"], streamed["predicted_n"]) == (prompt, new)
    assert timings["prompt_ms"] > 0 and timings["predicted_per_second"] > 0
    speeds = [f"{timings[name]:.1f} tok/s" for name in ("prompt_per_second", "predicted_per_second")]
    (level, line), _ = logged()
    assert level == "INFO" and re.match(rf"#\d+ POST {path} 200 in [\d.]+ s: ", line)
    assert f"prompt {prompt} tokens (0 cached) at {speeds[0]}, {new} new at {speeds[1]}, finish stop" in line
    row = rows(running)[1]
    assert (row["label"], row["timings"], row["finish_reason"]) == (line.split()[0], timings, "stop")
    assert SECRET not in line + json.dumps(row)


_USAGE_NAMES = ("prompt_tokens", "input_tokens"), ("completion_tokens", "output_tokens")


def test_timings_follow_the_usage_chunk_or_come_with_every_token(running):
    body = {"prompt": [9] * 70, "max_tokens": 3, "ignore_eos": True, "n": 2}
    *chunks, last = events(running, "/v1/completions", body | {"stream_options": {"include_usage": True}})
    assert not any("timings" in chunk for chunk in chunks)
    assert (last["timings"]["prompt_n"], last["timings"]["predicted_n"]) == (70, 6)
    chunks = events(running, "/v1/completions", body | {"timings_per_token": True})
    assert [chunk["timings"]["predicted_n"] for chunk in chunks] == [1, 2, 3, 4, 5, 6]
    assert (chunks[-1]["timings"]["cache_n"], chunks[-1]["timings"]["prompt_n"]) == (64, 6)


def test_usage_counts_reasoning_tokens_in_every_chat_api(running, say):
    say(running, *[THINKS] * 4)
    thought = len(running.llm._tokenizer.encode("Let me see.", 99, add_special_tokens=False))
    chat = running.client.chat.completions.create(model="m", n=2, **ASK).usage.completion_tokens_details
    response = running.client.responses.create(model="m", input="Hi").usage.output_tokens_details
    with running.claude.messages.stream(model="m", **BODIES["/v1/messages"]) as stream:
        [message] = [event.usage.output_tokens_details for event in stream if event.type == "message_delta"]
    assert chat.reasoning_tokens / 2 == response.reasoning_tokens == message.thinking_tokens == thought


@pytest.mark.parametrize("path", list(BODIES)[:3])
def test_return_progress_reports_each_chunk_before_the_answer(running, say, path):
    say(running, "Yes.", "Yes.")
    text = f"{path} " * 24
    body = {"prompt": text, "input": text, "messages": [{"role": "user", "content": text}]}
    body = {name: body[name] for name in body.keys() & BODIES[path].keys()} | {"return_progress": True}
    first, again = (
        [each["prompt_progress"] for each in events(running, path, body) if "prompt_progress" in each] for _ in "12"
    )
    total = first[0]["total"]
    assert total > 64 and [each["processed"] for each in first] == [*range(0, total, 32), total]
    assert [each["time_ms"] for each in first] == sorted(each["time_ms"] for each in first)
    cached = (total - 1) // 32 * 32
    assert [(each["cache"], each["processed"]) for each in again] == [(cached, cached), (cached, total)]


def test_the_sdk_reads_a_stream_with_progress(running, say):
    say(running, THINKS)
    with running.client.chat.completions.stream(model="m", extra_body={"return_progress": True}, **ASK) as stream:
        assert stream.get_final_completion().choices[0].message.content == "Yes."


def test_the_counters_the_log_and_the_page_move_during_a_prompt(running, logged, monkeypatch):
    report, go_on = Request.report_progress, threading.Event()
    monkeypatch.setattr(
        Request, "report_progress", lambda it, done: (report(it, done), done == 64 and go_on.wait(PATIENCE_S))
    )
    monkeypatch.setattr(record, "PROGRESS_SECONDS", 0)
    counter = "vllm:prompt_tokens_total"
    before = scrape_until(running, bool)(counter)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(running.http.post, "/v1/completions", json={"prompt": [11] * 100, "max_tokens": 1})
        try:
            scrape_until(running, lambda metric: metric(counter) == before + 64)
            row = rows(running)[0]
        finally:
            go_on.set()
    assert (row["is_open"], row["prompt_tokens"], row["timings"]["prompt_n"]) == (True, 100, 64)
    assert reply.result().is_success and scrape_until(running, bool)(counter) == before + 100
    progress = re.findall(r": prompt (\d+)% done, (\d+) of 100 tokens \(0 cached\)", str(logged()))
    assert progress == [("32", "32"), ("64", "64"), ("96", "96")]


def test_a_client_that_leaves_is_logged_as_cancelled(running, logged):
    connection = HTTPConnection(running.http.base_url.host, running.http.base_url.port)
    body = {"prompt": "Hi", "n": 128, "max_tokens": 500, "ignore_eos": True, "stream": True}
    connection.request("POST", "/v1/completions", json.dumps(body))
    connection.getresponse().close()
    connection.close()
    [(level, line)] = logged()
    assert level == "INFO" and "finish cancelled" in line


def test_errors_are_logged_without_what_they_quote(running, logged):
    schema = {"type": "object", "properties": {"a": {"type": SECRET}}}
    bodies = [
        ASK | {"temperature": -1},
        ASK | {"tool_choice": SECRET},
        ASK | {"grammar": f"root ::= {SECRET}"},
        ASK | {"guided_regex": f"({SECRET}"},
        ASK | {"json_schema": schema},
        ASK | {"tool_choice": {"type": "function", "function": {"name": SECRET}}},
        {"messages": [{"role": "user", "content": f"{SECRET} " * 5000}]},
    ]
    replies = [running.http.post("/v1/chat/completions", json=body) for body in bodies]
    assert sum(SECRET in reply.text for reply in replies) >= 3
    running.http.get(f"/a%0Ab%1B{'c' * 999}?key={SECRET}")
    running.http.get("/health")
    levels, lines = zip(*logged(), strict=True)
    assert levels == ("WARNING",) * 8 and SECRET not in "".join(lines) and "".join(lines).isprintable()
    assert " 400 in " in lines[0] and lines[0].endswith("temperature must be a number of 0 or more, not -1.0.")
    assert "maximum context length" in lines[6]
    assert lines[7].startswith("GET /a%0Ab%1Bccc") and len(lines[7]) < 200


def test_a_bug_is_logged_as_500_and_polling_only_at_the_debug_level(running, logged, caplog, monkeypatch):
    monkeypatch.setattr(running.llm, "detokenize", lambda tokens: {}[SECRET])
    assert running.http.post("/detokenize", json={"tokens": [1]}).status_code == 500
    [(level, line)] = logged()
    assert level == "ERROR" and re.fullmatch(r"#\d+ POST /detokenize 500 in [\d.]+ s: KeyError", line)
    caplog.set_level(logging.DEBUG, "stoker")
    running.http.get("/health")
    assert ("DEBUG", "GET /health 200") in [(level, line[:15]) for level, line in logged()]


def test_a_log_that_nobody_reads_drops_lines_and_holds_up_nothing(monkeypatch):
    monkeypatch.setattr(log_writer, "MAX_UNWRITTEN_LINES", 10)
    reading, writing = os.pipe()
    writer = log_writer.LogWriter(writing)
    for _ in range(100):  # the pipe holds less than one of these
        writer.emit(logging.makeLogRecord({"msg": "x" * 2**21}))
        select.select([reading], [], [])  # the writer has taken the first line, so it makes no more room
    with os.fdopen(reading) as pipe, os.fdopen(writing, "w"):
        kept = 100 - writer._dropped
        assert kept == 11 and [len(pipe.readline()) for _ in range(kept)] == [2**21 + 1] * kept
        writer.emit(logging.makeLogRecord({"msg": "Łódź"}))
        assert pipe.readline().startswith(f"{100 - kept} lines of the log were dropped")
        assert pipe.readline() == "Łódź\n"
