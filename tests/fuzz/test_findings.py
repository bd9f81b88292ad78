"""Regression tests for what fuzzing has found, and a short fuzzing run."""

import json
import math
import shutil
import subprocess
import sys
from zipfile import ZIP_BZIP2, ZIP_LZMA, ZipFile

import pytest

from stoker import StokerError
from stoker.chat.bpe import merges_of
from stoker.chat.gguf_tokenizer import gguf_tokenizer
from stoker.chat.parsing.events import Text
from stoker.checkpoint.gguf.metadata import Metadata
from stoker.checkpoint.safetensors.table import TensorTable
from stoker.experts.trace import read_trace
from stoker.hardware.device import Device
from stoker.options import Options
from stoker.planning.describe import describe
from stoker.server.errors import RequestError, describe_for_anthropic
from stoker.tune.resume import SavedSearch
from stoker.tune.worker import TuneSetup
from tests.fuzz import limits
from tests.fuzz.limits import limited
from tests.stored.contents import GPU, SHAPE, STORED
from tests.support.answers import call, read, written
from tests.support.models.checkpoints import save_tiny
from tests.support.models.gguf_files import BYTE_VOCABULARY, convert


@pytest.mark.slow
def test_a_short_run_finds_nothing():
    run = subprocess.run(
        [sys.executable, "-m", "tests.fuzz", "--cases", "500"], cwd=STORED.parents[1], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "answers: 500 cases" in run.stdout and "grammars: 50 cases" in run.stdout


def test_fuzz_limits_catch_a_hang_and_a_swallowed_memory_error(monkeypatch):
    with pytest.raises(MemoryError), limited():
        try:
            bytes(2 * limits.CASE_BYTES)
        except MemoryError:
            raise StokerError("damaged") from None
    monkeypatch.setattr(limits, "CASE_SECONDS", 0.01)
    with pytest.raises(limits.Hang), limited():
        for _ in range(10**9):
            pass


@pytest.mark.parametrize("method", [ZIP_LZMA, ZIP_BZIP2])
def test_a_trace_that_is_compressed_in_another_way_is_refused(tmp_path, method):
    """A damaged LZMA member would raise an exception type of its own."""
    with ZipFile(STORED / "trace-1" / "closed.npz") as source, ZipFile(tmp_path / "t.npz", "w", method) as archive:
        archive.writestr("experts.npy", source.read("experts.npy"))
    with pytest.raises(StokerError, match="'experts' is compressed in a way"):
        read_trace(tmp_path / "t.npz")


@pytest.mark.parametrize(
    "change",
    [
        {"tuned_us": 0},
        {"default_us": -1},
        {"default_us": 10**400},
        {"error": math.nan},
        {"tokens": math.inf},
        {"skipped": {"wrong": math.inf}},
    ],
)
def test_a_saved_search_with_an_impossible_figure_is_discarded(cache_folder, change):
    [path] = shutil.copytree(STORED / "search-1", cache_folder).glob("*/*")
    stored = json.loads(path.read_text())
    stored["results"][1] |= change
    path.write_text(json.dumps(stored))
    assert not SavedSearch.of(TuneSetup(SHAPE), GPU).results


@pytest.mark.parametrize("shape", [["text", 2**31], [2**62] * 200_000], ids=["text", "long"])
def test_a_tensors_shape_is_checked_before_it_is_multiplied(tmp_path, shape):
    header = json.dumps({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()
    (path := tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(StokerError, match="offsets of 'w' do not agree"), limited():
        TensorTable(tmp_path, [path], lambda name: [name])


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("deepseek_v3", "attention.head_count", 2**31),
        ("deepseek_v3", "attention.key_length_mla", 2**31),
        ("gpt_oss", "rope.freq_base", 1.0),
        ("deepseek_v4", "expert_weights_scale", 3.4e38),
    ],
)
def test_an_absurd_gguf_number_is_refused(tmp_path, family, key, value):
    contents = convert(save_tiny(tmp_path, family))
    contents.values[f"{{arch}}.{key}"] = value
    [path] = contents.write(tmp_path / "model.gguf")
    with pytest.raises(StokerError, match=f"{key} is .* at most"), limited():
        describe(str(path), Options(), Device("cpu"))


@pytest.mark.parametrize(("token", "message"), [(" ", "cannot be added"), ("a" * 20_000, "20000 characters")], ids=len)
def test_a_blank_or_endless_end_token_is_refused(tmp_path, token, message):
    tokens = [*BYTE_VOCABULARY["tokenizer.ggml.tokens"][:-1], token]
    values = BYTE_VOCABULARY | {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.add_eos_token": True}
    with pytest.raises(StokerError, match=message):
        gguf_tokenizer(Metadata(tmp_path, values))


def test_a_refusal_does_not_repeat_a_long_value():
    _, body = describe_for_anthropic(RequestError(f"The size {'1GiB' * 10**5} needs a unit."))
    message = body["error"]["message"]
    assert message.startswith("The size 1GiB") and message.endswith("1GiB needs a unit.") and len(message) < 1100


def test_recovering_merges_is_quick_with_a_very_long_token():
    with limited():
        assert merges_of(["a", "aa", "a" * 500_000]) == [("a", "a")]


@pytest.mark.parametrize(
    ("name", "start", "looped", "times"),
    [
        ("gemma4", "", "<|tool_call>call:f{a:word}<tool_call|>", 3000),
        ("gemma4", '<|tool_call>call:f{a:"', '\\"' * 50_000 + "<tool_call|>", 1),
        ("qwen-xml", "<tool_call><function=f><parameter=a>", "</function></tool_call>", 10_000),
        ("glm-4.7", "<tool_call>", "\n", 100_000),
        ("qwen-xml", "```\n", "<function=read>\n<parameter=path>\n", 3000),
        ("qwen-xml", "<tool_call><function=read><parameter=path>\n", "<parameter=limit>\nx\n", 5000),
        ("qwen-json", "", "<tool_call>[{", 5000),
    ],
    ids=["bad-calls", "quotes", "ends", "newlines", "heads", "keys", "brackets"],
)
def test_a_looping_answer_is_parsed_in_linear_time(name, start, looped, times):
    with limited():
        events = read(name, [start, *[looped] * times], streams=False)
    assert events == [Text(start + looped * times)]


def test_a_call_may_quote_its_closing_tag_any_number_of_times():
    each = call("f", text="</tool_call>" * 1000)
    assert read("qwen-json", [written("qwen-json", each)]) == read("qwen-xml", [written("qwen-xml", each)]) == [each]
