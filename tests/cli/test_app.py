import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from stoker.chat.defaults import ChatDefaults, SamplingDefaults
from stoker.cli.command import load_command
from stoker.options import Options, flag


def test_version(stoker):
    assert re.fullmatch(r"stoker \d+\.\d+\S*\n", stoker("--version").stdout)


def test_help_and_usage_errors_import_nothing_slow():
    program = """
import sys
from typer.testing import CliRunner
from stoker.cli.app import _COMMANDS, app
lines = ["--help", *(f"{name} {flag}" for name in _COMMANDS for flag in ("--help", "--no-such-flag"))]
lines += ["serve", "serve m --port x", "run m --gpu-memory 8", "run m --top-p 2", "run m Hi --url x"]
lines += ["plan m --device tpu", "bench m --batch x"]
for line in lines:
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert ("Usage: " if "--help" in line else "Error: ") in result.output, line
    assert not {"torch", "numpy", "transformers", "fastapi", "huggingface_hub"} & set(sys.modules), line
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("command", ["run", "serve", "tune", "launch"])
def test_help_shows_every_flag_whole_in_80_columns(stoker, command):
    text = stoker(command, "--help").stdout
    options = [each for each in load_command(command).params if each.param_type_name == "option"]
    names = {name for each in options if each.default is not True for name in each.opts}
    assert names <= set(re.split(r"[\s,]+", text))
    assert max(map(len, text.splitlines())) <= 80
    assert "<" not in text


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--ctx-size 4096", "--max-model-len"),
        ("-c 4096", "--max-model-len"),
        ("-ngl 99", "--gpu-memory"),
        ("--max_model_len=4096", "--max-model-len"),
        ("--served-model-name --ctx-size --prot 80", "--port"),
    ],
)
def test_an_unknown_flag_gets_one_suggestion(stoker, typed, meant):
    result = stoker("serve", "any/model", *typed.split())
    assert result.exit_code == 2 and result.stderr.endswith(f"Did you mean {meant}?\n")


@pytest.mark.parametrize(
    ("typed", "tokens"),
    [("32k", 32768), (" 32 K", 32768), ("32,768", 32768), ("1.5k", 1536), ("1M", 2**20), ("77", 77)],
)
def test_counts_of_tokens_as_people_type_them(typed, tokens):
    assert Options(max_model_len=typed).max_model_len == tokens


@pytest.mark.parametrize("command", ["run", "serve", "plan", "bench"])
def test_help_lists_the_engine_flags(stoker, command):
    result = stoker(command, "--help")
    assert result.exit_code == 0
    assert "Engine" in result.stdout


def test_manual_lists_every_engine_flag():
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
    declared = *fields(Options), *fields(ChatDefaults), *fields(SamplingDefaults)
    flags = [flag(f"no_{each.name}" if each.default is True else each.name) for each in declared]
    assert [name for name in flags if f"`{name}" not in manual] == []


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["run"], "Name a model"),
        (["run", "/no/such/folder", "Hi"], "/no/such/folder"),
        (["run", "MODEL"], "prompt is empty"),
        (["run", "MODEL", "word " * 600], "512"),
        (["run", "MODEL", "Hi", "--temperature", "-1"], "temperature"),
        (["run", "MODEL", "Hi", "--moe-backend", "fast"], "--moe-backend"),
        (["run", "MODEL", "Hi", "--gpu-memory", "8"], "8GiB"),
        (["run", "MODEL", "Hi", "--gpu-memory", "0GiB"], "above zero"),
        (["run", "MODEL", "Hi", "--max-model-len", "1.5"], "32k"),
        (["run", "MODEL", "Hi", "--reasoning", "maybe"], "auto, on, off"),
        (["run", "MODEL", "Hi", "--reasoning-budget", "-5"], "--reasoning-budget"),
        (["run", "MODEL", "Hi", "--chat-template-kwargs", "{a:true}"], "single quotes"),
        (["run", "MODEL", "Hi", "--chat-template-kwargs", '{"tokenize": true}'], "cannot set tokenize"),
        (["run", "MODEL", "Hi", "--chat-template-date", "1/2/2026"], "2026-01-31"),
        (["serve", "MODEL", "--top-p", "2"], "top_p"),
        (["serve", "MODEL", "--model", "other"], "two models"),
        (["serve", "MODEL", "--port", "0", "--api-key", ""], "--api-key"),
        (["plan", "/no/such/config.json"], "/no/such/config.json"),
        (["plan", "MODEL", "--host-memory", "lots"], "--host-memory"),
        (["bench", "MODEL", "--batch", "1,x"], "--batch"),
        (["bench", "MODEL", "--prompt-tokens", "0"], "--prompt-tokens"),
        (["bench", "MODEL", "--prompt-tokens", "1,024"], "commas only between"),
    ],
)
def test_a_mistake_gets_one_message(stoker, tiny_chat_model, args, named):
    result = stoker(*[tiny_chat_model if arg == "MODEL" else arg for arg in args], "--device", "cpu")
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.count("Error: ") == 1
    assert named in result.stderr.partition("Error: ")[2]


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["simulate", "~/none.npz"], "HOME/none.npz"),
        (["simulate", "~nobody-at-all/none.npz"], "~nobody-at-all/none.npz"),
        (["simulate", "none.npz", "--plot=~/curve.gif"], "HOME/curve.gif"),
        (["bench", "any/model", "--replay=~/none.npz"], "HOME/none.npz"),
    ],
)
def test_a_tilde_that_the_shell_did_not_expand_means_the_home_folder(stoker, tmp_path, monkeypatch, args, named):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert named.replace("HOME", str(tmp_path)) in stoker(*args).stderr


def test_a_clients_name_is_read_in_any_letter_case(stoker, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "npm install -g opencode-ai" in stoker("launch", "OpenCode").stderr
