import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from stoker.options import Options, flag


def test_version(stoker):
    assert re.fullmatch(r"stoker \d+\.\d+\S*\n", stoker("--version").stdout)


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "stoker", "--help"]
    imported = re.findall(r"\| +(\S+)", subprocess.run(command, capture_output=True, text=True, check=True).stderr)
    assert "typer" in imported
    assert "torch" not in imported


@pytest.mark.parametrize("command", ["run", "serve", "plan", "bench"])
def test_help_lists_the_engine_flags(stoker, command):
    result = stoker(command, "--help")
    assert result.exit_code == 0
    assert "Engine" in result.stdout


def test_manual_lists_every_engine_flag():
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
    flags = [flag(f"no_{each.name}" if each.default is True else each.name) for each in fields(Options)]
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
