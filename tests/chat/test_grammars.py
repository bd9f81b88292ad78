"""A client's schema or grammar is vetted in a sandboxed child process before the server compiles it."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pytest

from stoker import EngineError, Output, Sampling
from stoker.chat.answer import Answer
from stoker.chat.conversation import Conversation, Message, Tool
from stoker.chat.dialects import DIALECTS
from stoker.chat.dialects.base import PromptState
from stoker.chat.grammar import sandbox
from stoker.chat.grammar.compiler import GrammarError
from stoker.chat.grammar.spec import AnswerConstraints, GrammarSpec
from stoker.chat.parsing.events import Text
from tests.support import sandboxed
from tests.support.models.chat_models import byte_format, published
from tests.support.sandboxed import chain_of_references, mcp_tool


@pytest.fixture(scope="module")
def form(tmp_path_factory):
    form = byte_format(tmp_path_factory.mktemp("bytes"), "qwen-xml", published("qwen3_8"))
    yield form
    form.tokenizer.grammars.close()


@pytest.fixture(scope="module")
def grammars(form):
    return form.tokenizer.grammars


@pytest.fixture(scope="module")
def box():
    box = sandbox.Sandbox(lambda: sandbox.pack(os.getpid))
    yield box
    box.close()


def forced(tools, dialect="qwen-xml"):
    return GrammarSpec(
        AnswerConstraints("required"), DIALECTS[dialect], PromptState(tools={tool.name: tool for tool in tools})
    )


def chain_of_rules(length):
    rules = "".join(f'r{number} ::= "a" r{number + 1}\n' for number in range(length))
    return f'root ::= r0\n{rules}r{length} ::= root | "b"'


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def pids_in(path):
    wait_until(lambda: path.exists() and path.read_text().endswith("\n"))
    return list(map(int, path.read_text().split()))


@pytest.mark.parametrize(
    ("grammar_spec", "message"),
    [
        (forced([Tool("f", parameters=chain_of_references(1000))]), "tools .* limit of 4 MiB of stack"),
        (
            GrammarSpec(AnswerConstraints(json_schema=chain_of_references(1000), format_field="guided_json")),
            "guided_json .* stack",
        ),
        (GrammarSpec(AnswerConstraints(grammar=chain_of_rules(5000), format_field="grammar")), "grammar .* limit of"),
        (GrammarSpec(AnswerConstraints(regex="a?" * 50_000, format_field="regex")), "regex .* more than the limit of"),
    ],
    ids=["tool", "schema", "gbnf", "regex"],
)
def test_grammar_that_would_crash_the_process_is_refused_with_its_field_and_limit(grammars, grammar_spec, message):
    with pytest.raises(GrammarError, match=message):
        grammars.compile(grammar_spec).result()
    assert any(grammars.compile(GrammarSpec(AnswerConstraints(regex="a+"))).result().first_mask)


@pytest.mark.parametrize(
    "constraints",
    [
        {"regex": "[xy]{20}" + "a?" * 3000},
        {"grammar": "start: missing"},
        {"grammar": 'start: "a"\n}\nother: %lark {\nstart: "b"'},
    ],
    ids=["fails_after_20_tokens", "invalid", "valid_only_inside_ours"],
)
def test_unusable_format_is_refused_even_behind_reasoning_and_tools(grammars, constraints):
    prompt_state = PromptState(may_reason=True, is_reasoning=True, tools={"f": Tool("f")})
    with pytest.raises(GrammarError) as refusal:
        grammars.compile(
            GrammarSpec(AnswerConstraints(**constraints, format_field="mine"), DIALECTS["qwen-xml"], prompt_state)
        ).result()
    assert refusal.value.field == "mine"


@pytest.mark.parametrize(
    "dialect", ["qwen-xml", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("qwen-json", "gemma4"))]
)
def test_300_tools_with_recursive_schemas_pass(grammars, dialect):
    assert "tool_299" in grammars.compile(forced(map(mcp_tool, range(300)), dialect)).result()


def test_long_chain_of_rules_that_passes_vetting_works_in_the_server_process(grammars):
    grammar = grammars.compile(GrammarSpec(AnswerConstraints(grammar=chain_of_rules(1000)))).result()
    matcher = grammar.matcher.deep_copy()
    assert matcher.consume_tokens(grammars.vocabulary.tokenize_str("a" * 1000 + "b")) and matcher.is_accepting()


def test_vetting_results_are_cached(grammars, monkeypatch):
    def outcomes():
        futures = [grammars.compile(GrammarSpec(AnswerConstraints(regex=each))) for each in ("once", "(once")]
        return futures[0].result(), str(futures[1].exception())

    first = outcomes()
    monkeypatch.setattr(sandbox.Sandbox, "run", None)
    assert outcomes() == first and "cannot be enforced" in first[1]


def test_known_grammar_does_not_wait_for_new_ones_and_cancelled_ones_are_never_vetted(grammars, monkeypatch):
    known, started, go_on = GrammarSpec(AnswerConstraints(regex="known")), [], Future()
    grammars.compile(known).result()

    def run(self, call, seconds, wanted):
        started.append(wanted)
        return go_on.result()

    monkeypatch.setattr(sandbox.Sandbox, "run", run)
    waiting = [grammars.compile(GrammarSpec(AnswerConstraints(regex=f"new{number}"))) for number in range(6)]
    try:
        wait_until(lambda: len(started) == 2)
        assert "known" in grammars.compile(known).result(60)
        assert all(each.cancel() for each in waiting)
    finally:
        go_on.set_result('start: "a"')
    last = grammars.compile(GrammarSpec(AnswerConstraints(regex="last")))
    last.result(60)
    assert started[2:] == [last]


def test_strict_call_is_checked_against_its_schema_in_the_sandbox(form, grammars):
    def events(schema):
        tool = Tool("f", parameters={"properties": {"a": {"type": "integer"}}, **schema}, strict=True)
        turn = form.prepare(Conversation([Message("user", "Hi")], [tool], thinking=False), AnswerConstraints(), 1 << 20)
        parser = turn.parser(streams=False)
        unopened = "<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
        return [*parser.feed(unopened), *parser.finish()]

    # Each link doubles the work of finding that nothing matches.
    links = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)} | {"60": {"type": "null"}}
    assert not all(isinstance(event, Text) for event in events({}))
    assert all(isinstance(event, Text) for event in events({"$ref": "#/$defs/0", "$defs": links}))


@pytest.mark.parametrize(("opening", "checks"), [("", 1), ("<tool_call>\n", 0)])
def test_answer_announces_a_schema_check_so_that_it_runs_off_the_event_loop(form, monkeypatch, opening, checks):
    announced = []
    monkeypatch.setattr(form.tokenizer.grammars, "is_valid", lambda *_: announced.append(is_slow) or True)
    conversation = Conversation([Message("user", "Hi")], [Tool("f", strict=True)], thinking=False)
    answer = Answer(form.prepare(conversation, AnswerConstraints(), 1 << 20), Sampling(), streams=True)
    for character in opening + "<function=f>\n</function>\n</tool_call>\nDone.":
        is_slow = answer.may_parse_slowly
        answer.add(Output(text=character, token_ids=[0]))
    assert (announced, answer.calls, answer.may_parse_slowly) == ([True] * checks, 1, False)


@pytest.mark.parametrize(
    ("function", "seconds", "limit"),
    [
        (sandboxed.spin, 0.05, "0.05 s of CPU"),
        (sandboxed.spin_in_one_step, 60, "0.5 s of CPU"),
        (sandboxed.allocate, 60, "256 MiB"),
    ],
)
def test_sandbox_error_names_the_exceeded_limit(box, function, seconds, limit):
    with pytest.raises(sandbox.LimitError, match=limit):
        box.run(sandbox.pack(function), seconds)


def test_sandbox_does_not_count_time_spent_sleeping(box):
    assert box.run(sandbox.pack(sandboxed.pause, 0.4), 0.2) == "awake"


def test_child_imports_neither_torch_nor_transformers(box):
    assert box.run(sandbox.pack(sandboxed.packages), 60) & {"llguidance", "torch", "transformers"} == {"llguidance"}


def test_cancelling_kills_the_worker(box, tmp_path):
    wanted = Future()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(box.run, sandbox.pack(sandboxed.hang, tmp_path / "pids"), 60, wanted)
        _, *forked = pids_in(tmp_path / "pids")
        wanted.cancel()
        assert isinstance(running.exception(60), EngineError)
    wait_until(lambda: all(map(has_ended, forked)))


def test_sandbox_that_was_killed_is_started_again(box):
    first = box.run(sandbox.pack(int), 60)
    os.kill(first, signal.SIGKILL)
    wait_until(lambda: has_ended(first))
    assert box.run(sandbox.pack(int), 60) != first


def test_every_process_ends_with_the_server(tmp_path):
    program = f"from tests.support.sandboxed import hang_in_a_sandbox as hang; hang({str(tmp_path / 'pids')!r})"
    with subprocess.Popen([sys.executable, "-c", program], cwd=Path(__file__).parents[2]) as server:
        try:
            pids = pids_in(tmp_path / "pids")
        finally:
            server.kill()
    wait_until(lambda: all(map(has_ended, pids)))
