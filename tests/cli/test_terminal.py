"""`stoker run` in a terminal, and against a running server, which has a reasoning model."""

import io
import logging
import queue
import random
import re
import socket
import stat
import sys
from contextlib import ExitStack, closing
from itertools import pairwise

import pytest

from stoker import Output
from stoker.cli.terminal import markdown
from stoker.errors import EngineError
from tests.server.conftest import serving
from tests.support.scripted import script, think_without_end
from tests.support.terminal import COLUMNS, ROWS, Emulator, Terminal

ANSWERED = "tok/s.\n\n>"
CODE = "def add(a, b):\n\n    return a + b"
DOCUMENT = f"""## Sum

It takes **two** `int`s,
    or a List<int>. [bold]See[/] [this](http://localhost/a) :smile:

1. One
2. Two:
   - inner

   ```sh
   make
   ```

```python
{CODE}
```
| Path | n |
|---|--:|
| {"a" * 90} | 7 |

> The end"""


@pytest.fixture(scope="module")
def running(chat_models):
    with serving(chat_models("glm-4.7"), api_key="secret", max_model_len=1024) as running:
        yield running


@pytest.fixture
def url(running, monkeypatch):
    monkeypatch.setenv("STOKER_API_KEY", "secret")
    monkeypatch.setattr(logging.getLogger("stoker"), "disabled", True)  # or the server's log would be in the client's
    return str(running.http.base_url)


@pytest.fixture
def say(running, monkeypatch):
    """Makes the model give this answer to everything. Returns a list that fills with the prompts that it reads."""

    def say(answer):
        prompts = []
        script(monkeypatch, running.llm, lambda prompt: prompts.append(prompt) or answer)
        return prompts

    return say


@pytest.fixture
def chat(url, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))

    def chat(*flags):
        terminal = stack.enter_context(closing(Terminal("run", "--url", url, *flags)))
        terminal.wait_for("\n>")
        return terminal

    with ExitStack() as stack:
        yield chat


def questions(prompt):
    return re.findall(r"<\|user\|>(.*?)<\|assistant\|>", prompt, re.S)


def ask(terminal, keys):
    """Types, and waits for one more answer."""
    answers = terminal.text.count("Prefill:")
    terminal.type(keys)
    while terminal.text.count("Prefill:") == answers:
        terminal.read()
    terminal.wait_for(ANSWERED)


@pytest.mark.slow
def test_a_paste_is_one_message_and_so_are_lines_that_were_broken_on_purpose(chat, say):
    prompts, terminal = say("</think>Yes."), chat()
    terminal.type("\x1b[200~  if a:\r\tb()\r\r/exit\x1b[201~")
    terminal.wait_for("/exit")
    ask(terminal, "\r")
    ask(terminal, "One\r\n\r\n\tTwo\rThree\r")  # from a terminal that does not mark a paste
    terminal.type("Four\x1b\rFive\\\r")
    terminal.wait_for("  Five")
    ask(terminal, "Six\r")
    assert len(prompts) == 3
    assert questions(prompts[2]) == ["  if a:\n\tb()\n\n/exit", "One\n\n\tTwo\nThree", "Four\nFive\nSix"]


@pytest.mark.slow
def test_commands_ctrl_c_and_the_history(chat, say, tmp_path):
    prompts, terminal = say("</think>Yes."), chat()
    terminal.type("Half a li")
    terminal.wait_for("> Half a li")
    terminal.type("\x03")
    terminal.wait_for("\n>")
    for command, reply in ("\x03", "/exit leaves."), ("/Help\r", "this list."), ("/claer\r", "/help lists them."):
        terminal.type(command)
        terminal.wait_for(f"{reply}\n>")
    ask(terminal, "Hello\r")
    terminal.type("/clear\r")
    terminal.wait_for("forgotten.\n>")
    ask(terminal, "/tmp is full\r")
    assert list(map(questions, prompts)) == [["Hello"], ["/tmp is full"]]
    terminal.type("\x04")
    assert terminal.process.wait(60) == 0

    history = tmp_path / "stoker" / "history"
    assert stat.S_IMODE(history.stat().st_mode) == 0o600
    terminal = chat()
    terminal.type("\x1b[A")
    terminal.wait_for("> /tmp is full")
    ask(chat("--no-history"), "A secret\r")
    assert "secret" not in history.read_text()


@pytest.mark.slow
def test_reasoning_is_dim_and_no_text_controls_the_terminal(chat, say):
    escapes = "a\x1b]0;title\x07b\x1b[2Jc\x9b2Jd\re\x08"
    say(f"Hm, {escapes}</think>**Yes**, {escapes} &#27;[2J&#13;\r\n```\r\n{escapes}\r\n```")
    terminal = chat()
    ask(terminal, "Hello\r")
    shown = "a␛]0;title␇b␛[2Jc�2Jde␈"
    assert f"> Hello\nHm, {shown}\n\nYes, {shown} �[2J\n\n{'─' * 24}\n{shown}\n" in terminal.text
    assert terminal.screen.title == "" and b"\x1b[2J" not in terminal.received
    assert b"\x1b[2mH" in terminal.received and b"\x1b[1mYes" in terminal.received


@pytest.mark.slow
def test_ctrl_c_cancels_an_answer_and_what_is_typed_meanwhile_waits(chat, running, monkeypatch):
    requests, cancelled = queue.SimpleQueue(), queue.SimpleQueue()

    def submit(prompt, sampling, deliver):
        requests.put((running.llm.detokenize(prompt), deliver))
        deliver(Output(text="</think>Once upon", token_ids=[1]))
        return lambda: cancelled.put(True)

    monkeypatch.setattr(running.llm, "submit", submit)
    terminal = chat()
    terminal.type("A story\r")
    terminal.wait_for("Once upon")
    terminal.type("\x03")
    terminal.wait_for("back.\n\n>")
    assert "Once upon\nStopped." in terminal.text and cancelled.get(timeout=60)

    terminal.type("Another\r")
    terminal.wait_for("Once upon")
    terminal.type("Typed\rahead")
    prompt, deliver = [requests.get(timeout=60) for _ in range(2)][1]
    deliver(EngineError("It broke."))
    terminal.wait_for("Once upon\nIt broke.\n\n> Typed\n  ahead")
    assert questions(prompt) == ["Another"]


def test_a_pipe_gets_the_servers_text_exactly(stoker, url, say):
    prompts = say("Easy.</think># **Yes**\x1b[1m\r\n")
    result = stoker("run", "--url", url, "Sum up:", "--system", "Be brief.", input="Text")
    assert (result.exit_code, result.stdout_bytes) == (0, b"# **Yes**\x1b[1m\r\n\n")
    assert result.stderr.startswith("Easy.\n\nPrefill: ") and "Decode: " in result.stderr
    assert "<|system|>Be brief." in prompts[0] and questions(prompts[0]) == ["Sum up:\n\nText"]


def test_flags_reach_the_server_and_a_cut_names_its_cause(stoker, url, say):
    prompts = say("word " * 300)
    result = stoker("run", "--url", url, "Hi", "--reasoning", "off", "--max-tokens", 7)
    assert (result.stdout, prompts[0][-8:]) == ("word wo\n", "</think>")
    assert "Decode: 6 tokens" in result.stderr and "--max-tokens" in result.stderr
    assert stoker("run", "--url", url, "Hi", "--reasoning", "off", "--stop", "d").stdout == "wor\n"
    assert "the context is full" in stoker("run", "--url", url, "a" * 1000).stderr


@pytest.mark.parametrize(
    ("end", "status", "said"),
    [(b"data: [DONE]\n\n", 0, ""), (b"", 1, "has stopped answering"), (b"data: {", 1, "Error")],
)
def test_a_stream_needs_its_end_but_no_timings(stoker, url, monkeypatch, end, status, said):
    chunk = b'data: {"choices": [{"delta": {"content": "Yes."}, "finish_reason": null}]}\n\n'
    monkeypatch.setattr(
        "stoker.cli.terminal.remote.urlopen", lambda request: io.BytesIO(b": working\n\n" + chunk + end)
    )
    result = stoker("run", "--url", url, "Hi")
    assert (result.exit_code, result.stdout) == (status, "Yes.\n")
    assert said in result.stderr and "tok/s" not in result.stderr


def test_a_reasoning_budget_reaches_the_server(stoker, url, running, monkeypatch):
    think_without_end(monkeypatch, running.llm, "", "m", "</think>", "4")
    result = stoker("run", "--url", url, "2+2?", "--reasoning-budget", 3, "--reasoning-budget-message", " So.")
    assert (result.stdout, result.stderr.split("\n")[0]) == ("4\n", "mmm So.")


def test_with_no_model_it_asks_the_usual_address_and_ignores_a_servers_config(stoker, url, say, monkeypatch, tmp_path):
    say("</think>Yes.")
    (config := tmp_path / "server.toml").write_text('model = "some/model"\ngpu-memory = "8GiB"')
    assert stoker("run", "--config", config, "--url", url, "Hi").stdout == "Yes.\n"
    monkeypatch.setattr("stoker.cli.run.DEFAULT_URL", url)
    assert stoker("run", input="Hi").stdout == "Yes.\n"
    with socket.create_server(("127.0.0.1", 0)) as closed:
        monkeypatch.setattr("stoker.cli.run.DEFAULT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        closed.shutdown(socket.SHUT_RDWR)  # the port stays ours, and refuses connections
        assert re.search("No server answers.*stoker run MODEL", stoker("run", input="Hi").stderr)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["Hi", "--api-key", "wrong"], "refused the API key"),
        (["a" * 2000], "the context holds 1024"),
        (["Hi", "--gpu-memory", "8GiB"], "--gpu-memory"),
        (["Hi", "--chat-template-date", "2026-01-31"], "--chat-template-date"),
        (["some/model", "Hi"], "its own model"),
        (["--model", "some/model", "Hi"], "its own model"),
    ],
)
def test_a_mistake_with_a_server_gets_one_message(stoker, url, arguments, named):
    result = stoker("run", "--url", url, *arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert named in result.stderr.partition("Error: ")[2]


class Device(io.StringIO):
    """Stands for a terminal on standard output and standard error."""

    def __init__(self):
        super().__init__()
        self.emulator = Emulator()

    def write(self, text):
        self.emulator.feed(text.replace("\n", "\r\n").encode())

    def isatty(self):
        return True


@pytest.fixture
def show(monkeypatch):
    """Streams Markdown, with a frame for every piece, and returns the screen's text. `midway` runs before the end."""
    for name, value in ("COLUMNS", COLUMNS), ("LINES", ROWS), ("TERM", "xterm"):
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(markdown, "_FRAME_SECONDS", 0)
    monkeypatch.setattr(markdown, "_DRAWING_SHARE", float("inf"))

    def show(pieces, midway=lambda emulator: None):
        device, log = Device(), logging.getLogger("stoker")
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", device)
            patch.setattr(sys, "stderr", device)
            patch.setattr(log, "handlers", [logging.StreamHandler()])
            with closing(markdown.MarkdownStream()) as stream:
                for piece in pieces:
                    stream.add(piece)
                midway(device.emulator)
        return device.emulator.text

    return show


def test_markdown_loses_no_text_and_does_not_depend_on_its_pieces(show):
    whole = show([DOCUMENT])
    assert whole.startswith(
        "Sum\n\nIt takes two ints,\n    or a List<int>. [bold]See[/] [this](http://localhost/a) :smile:"
    )
    assert "\n\n 1 One\n 2 Two:\n    • inner\n" in whole and "\n   make\n" in whole
    assert f"─\n{CODE}\n─" in whole and "```" not in whole
    assert len("".join(re.findall("a{4,}", whole))) == 90 and whole.endswith("▌ The end")
    rng = random.Random(0)
    for _ in range(2):
        cuts = [0, *sorted(rng.sample(range(len(DOCUMENT)), 40)), None]
        assert show(DOCUMENT[start:end] for start, end in pairwise(cuts)) == whole


def test_a_block_taller_than_the_screen_shows_its_end_and_is_then_printed_once(show):
    def check(emulator):
        assert "line_59" in emulator.text and not emulator.screen.history.top
        logging.getLogger("stoker").warning("A line of the log")

    lines = [f"line_{number}" for number in range(60)]
    pieces = ["```py\n", *("\n".join(lines[start : start + 10]) + "\n" for start in range(0, 60, 10))]
    first, _, *code, _ = show(pieces, check).split("\n")
    assert (first, code) == ("A line of the log", lines)


def test_deeply_nested_markdown_is_shown_as_it_is(show):
    assert show(["> " * 150 + "deep"]).endswith("deep")
