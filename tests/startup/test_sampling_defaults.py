"""The sampling settings that apply when none are given."""

import json
import logging
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from stoker import LLM, Sampling
from stoker.checkpoint.gguf.metadata import Metadata
from stoker.cli.app import app
from stoker.startup.sampling_defaults import gguf_sampling_defaults
from tests.support.models.checkpoints import save_tiny
from tests.support.models.gguf_files import convert


def test_run_and_the_python_api_use_the_checkpoints_settings_unless_others_are_given(tiny_chat_model, tmp_path):
    model = shutil.copytree(tiny_chat_model, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"top_k": 1}))

    def run(*flags):
        arguments = ["run", str(model), "Hello", "--device", "cpu", "--max-tokens", "6", "--seed", "0", *flags]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout.strip()

    with LLM(model, device="cpu", max_model_len=128) as llm:
        hello = [{"role": "user", "content": "Hello"}]
        assert llm.chat(hello).token_ids == llm.chat(hello, Sampling(temperature=0)).token_ids
        greedy, free = (llm.chat(hello, Sampling(max_tokens=6, seed=0, top_k=k)).text.strip() for k in (1, 0))
    assert run() == greedy != free == run("--top-k", "0")


def test_a_gguf_without_settings_gets_its_familys_and_the_log_names_them(tmp_path, caplog):
    [path] = convert(save_tiny(tmp_path, "qwen3_moe")).write(tmp_path / "model.gguf")
    with caplog.at_level(logging.INFO, "stoker"), LLM(path, device="cpu") as llm:
        assert llm.sampling_defaults == {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    assert "Qwen3 are used: temperature 0.6, top_k 20, top_p 0.95" in caplog.text


@pytest.mark.parametrize(
    ("architecture", "values", "expected"),
    [
        ("qwen3next", {"general.name": "Qwen3 Next 80B A3B Instruct"}, {"temperature": 0.7, "top_k": 20, "top_p": 0.8}),
        ("deepseek2", {"deepseek2.expert_count": 256}, {"temperature": 0.6, "top_p": 0.95}),
        ("deepseek2", {"deepseek2.expert_count": 64}, {"temperature": 1, "top_p": 0.95}),
        ("deepseek2", {"deepseek2.expert_count": 384, "general.name": "Kimi-K2-Instruct"}, {"temperature": 0.6}),
        ("deepseek2", {"deepseek2.expert_count": 384, "general.name": "Kimi K2.5"}, {"temperature": 1, "top_p": 0.95}),
        ("gemma4", {"general.sampling.temp": 0.5}, {"temperature": 0.5}),
        ("gemma4", {"general.sampling.penalty_repeat": 1.1}, {"repetition_penalty": 1.1, "repeat_last_n": 64}),
        ("qwen3", {}, {"temperature": 0.6, "top_k": 20, "top_p": 0.95}),
        ("granitemoe", {}, {}),
    ],
)
def test_gguf_defaults_come_from_the_file_or_else_from_the_matching_model_card(architecture, values, expected):
    metadata = Metadata(Path("model.gguf"), {"general.architecture": architecture} | values)
    assert gguf_sampling_defaults(metadata) == expected
