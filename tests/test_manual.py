"""The manual's commands work, with a tiny model in place of each model that it names, and its links are valid.

Every `stoker` command is parsed by the real CLI, and run unless it needs GPUs or another server. Every benchmark's
command is parsed by its own parser. Other programs' commands are not run, except for curl.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import fields
from functools import partialmethod
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from typer.testing import CliRunner

from benchmarks.__main__ import main as run_benchmark
from stoker.cli.app import app
from stoker.cli.command import load_command
from stoker.options import Options
from tests.support.manual import PAGES, ROOT, blocks, commands, inline_code, llama_server_flags, prose, split
from tests.support.models.checkpoints import save_tiny
from tests.support.models.heads import save_tiny_with_head

pytestmark = pytest.mark.slow

EACH_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
DEFAULT_URL = "http://127.0.0.1:1919"
QUICK_FLAGS = {  # appended to a command to keep it short, since later flags win
    "run": ["--max-tokens", "8"],
    "bench": ["--repeats", "1", "--decode-tokens", "4"],
    "tune": ["--batch", "1", "--time-limit", "0.5"],
    "serve": ["--host", "127.0.0.1", "--port", "0"],
}
OTHER_PROGRAMS_FLAGS = {
    "--fuse-qkv",
    "--settings",
    "--n-cpu-moe",
    "--ubatch-size",
    "--moe-cache-mib",
    "--moe-cache-cpu-share",
}
SIZES = {"vocab_size": 49155, "eos_token_id": 0, "max_position_embeddings": 131072, "num_hidden_layers": 2}


def with_tokenizer(folder, source):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(source, name), folder / name)
    return str(folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory, granite):
    return with_tokenizer(save_tiny(tmp_path_factory.mktemp("manual"), "qwen3_moe", **SIZES), granite)


@pytest.fixture(scope="module")
def model_with_head(tmp_path_factory, granite):
    folder, layers = tmp_path_factory.mktemp("head"), ["linear_attention", "full_attention"]
    return with_tokenizer(save_tiny_with_head(folder, "qwen3_next", layer_types=layers, **SIZES), granite)


@pytest.fixture(scope="module")
def url(model):
    with serving(["serve", model, "--device", "cpu", "--moe-cache-rate", "0.5", *QUICK_FLAGS["serve"]]) as address:
        yield address


@pytest.fixture(scope="module")
def trace(model, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("trace") / "trace.npz")
    succeed(["run", model, "Hi", "--max-tokens", "16", "--seed", "0", "--moe-record-trace", path])
    return path


@pytest.fixture(scope="module")
def served():
    """The `serve` commands that have already been tested, since several pages show the same one."""
    return set()


@contextmanager
def serving(arguments):
    command = [sys.executable, "-m", "stoker", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (found := re.search(r"^Serving .* at (http://\S+)/v1", log, re.MULTILINE)):
                log += (line := process.stderr.readline())
                assert line, f"{arguments} ended:\n{log}"
            yield found[1]
        finally:
            process.kill()


def succeed(arguments, text=None):
    result = CliRunner().invoke(app, arguments, input=text, catch_exceptions=False)
    assert result.exit_code == 0, f"{arguments}:\n{result.output}"


def flags_of(command):
    return {"--help", *(flag for each in command.params for flag in (*each.opts, *each.secondary_opts))}


def parsed(name, *arguments):
    given = load_command(name).make_context(name, list(arguments)).params
    Options(**{each.name: given[each.name] for each in fields(Options) if given.get(each.name) is not None})
    return given


def needs_gpus_or_another_server(given):
    has_gpus = given.get("device") in ("cuda", "xpu") or given.get("ray") or given.get("replicas")
    return has_gpus or (given.get("tp_size") or 1) > 1 or ":" in (given.get("kv_store") or "")


def launch(arguments, url, folder):
    """Runs `stoker launch` with a script for a client, which prints its arguments and its environment."""
    client = folder / arguments[1]
    client.write_text('#!/bin/sh\necho "$@"\nenv\n')
    client.chmod(0o755)
    end = arguments.index("--") if "--" in arguments else len(arguments)
    command = [sys.executable, "-m", "stoker", *arguments[:end], "--url", url, *arguments[end:]]
    environment = os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    assert url in subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page))], ids=lambda page: page.name)
def test_commands_run(page, model, model_with_head, url, trace, served, tmp_path, monkeypatch, cache_folder):
    monkeypatch.chdir(tmp_path)
    for folder in ("examples", "benchmarks"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    for command in commands(page):
        if command.program == "curl" and any(each.startswith(DEFAULT_URL) for each in command.arguments):
            arguments = [each.replace(DEFAULT_URL, url) for each in command.arguments]
            subprocess.run(["curl", "--noproxy", "*", "--silent", "--fail-with-body", *arguments], check=True)
        if command.program != "stoker":
            continue
        name, given = command.arguments[0], parsed(*command.arguments)
        if needs_gpus_or_another_server(given):
            continue
        tiny = model_with_head if given.get("speculate") == "mtp" or given.get("accept") else model
        stand_ins = {given.get("model"): tiny, given.get("model_flag"): tiny, given.get("kv_store"): "store"}
        stand_ins |= {str(given[key]): trace for key in ("path", "replay", "trace") if given.get(key)}
        arguments = [each if Path(each).is_file() else stand_ins.get(each, each) for each in command.arguments]
        arguments += QUICK_FLAGS.get(name, [])
        if name == "run" and not (given.get("model_flag") or (given.get("model") and not given.get("url"))):
            succeed([*command.arguments, *QUICK_FLAGS[name], "--url", url], "Some text.")
        elif name == "launch":
            launch(arguments, url, tmp_path)
        elif name != "serve":
            succeed(arguments, "Some text." if command.has_input or not given.get("prompt") else None)
        elif tuple(arguments) not in served:
            with serving(arguments):
                served.add(tuple(arguments))


def test_python_examples_run(model, url, granite):
    examples = [text for page in PAGES for text in blocks(page, "python")]
    ours = [text for text in examples if "LLM(" in text or DEFAULT_URL in text]
    assert ours
    for text in ours:
        text = text.replace(granite, model).replace(DEFAULT_URL, url)
        if "tp_size" not in text:
            exec(text.replace('model="any"', 'model="any", max_tokens=8'), {})  # a random model never stops


def test_flags_in_inline_code_exist():
    by_command = {each.name: flags_of(load_command(each.name)) for each in app.registered_commands}
    scripts = "".join(path.read_text() for path in (ROOT / "benchmarks").rglob("*.py"))
    known = {"--version", *re.findall(r'add_argument\(\s*"(--[\w-]+)', scripts)}.union(*by_command.values())
    stale = []
    for page in PAGES:
        others = OTHER_PROGRAMS_FLAGS | (llama_server_flags() if page.name == "switching.md" else set())
        for words in map(str.split, inline_code(page)):
            flags = {each.partition("=")[0] for each in words if re.match(r"--\w", each)} - others
            if words[0] == "stoker" and words[1:] and words[1].isalpha():
                stale += [(page.name, flag) for flag in flags - by_command[words[1]]]
            elif words[0].startswith("--"):
                stale += [(page.name, flag) for flag in flags - known]
    assert stale == []


class ParsedError(Exception):
    """Ends a benchmark before it starts. Its arguments are the words that the parser did not know."""


def test_benchmark_commands_parse_and_the_named_make_targets_and_paths_exist(monkeypatch):
    def parse_and_stop(parser, real, *arguments):
        _, unknown = real(parser, *arguments)
        raise ParsedError(*unknown)

    stopping = partialmethod(parse_and_stop, argparse.ArgumentParser.parse_known_args)
    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", stopping)
    targets = re.search(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
    inline = [code for page in PAGES for code in inline_code(page) if re.match(r"(python|pytest|make) ", code)]
    found = [*(each for page in PAGES for each in commands(page)), *split("\n".join(inline), {})]
    assert {"make", "python", "pytest", "stoker", "curl"} <= {each.program for each in found}
    for command in found:
        if command.program == "make":
            assert {each for each in command.arguments if "=" not in each} <= set(targets), str(command)
        for each in command.arguments:
            assert not re.match(r"(tests|benchmarks|scripts|examples)/", each) or (ROOT / each).exists(), str(command)
        if command.program == "python" and command.arguments[:2] == ["-m", "benchmarks"] and command.arguments[2:]:
            with pytest.raises(ParsedError) as stopped:
                run_benchmark(command.arguments[2:])
            passed_on = flags_of(load_command("serve")) if command.arguments[2] == "grammar" else set()
            assert set(stopped.value.args) <= passed_on, str(command)


@EACH_PAGE
def test_links_lead_to_a_page_and_its_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE) if anchor and target.exists() else []
        anchors = ["", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)]
        if not target.exists() or anchor not in anchors:
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []


def test_the_demo_shows_a_report_a_restored_context_a_plan_and_a_picture(model):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = [ROOT / "scripts/demo.sh", model]
    shown = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    _, first, after_restart, with_picture = map(int, re.findall(r"Prefill: (\d+) tokens", shown))
    assert "miss_rate=" in shown
    assert after_restart <= 128 < first
    assert with_picture > 64 and "Encoded an image" in shown
    assert re.search(r"A GPU of 8 GiB.*for 10240 experts.*It fits", shown, re.DOTALL)
