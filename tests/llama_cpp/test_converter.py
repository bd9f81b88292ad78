"""GGUF files that llama.cpp's own converter wrote, against transformers on the checkpoints that they came from.

The other tests write their GGUF files themselves, so they cannot notice where the converter does something else.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from stoker import LLM
from stoker.checkpoint.gguf.file import GgufFile
from tests.checkpoint import test_published_layouts as published
from tests.support.models.checkpoints import FAMILIES, LLAMA_3_ROPE, save_tiny
from tests.support.models.quantised import SCHEMES, quantise_model, save
from tests.support.oracles import run_converter
from tests.support.oracles.recording import recording
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, random_prompts, scored

pytestmark = pytest.mark.slow

PROMPTS = random_prompts(140)  # longer than every sliding window, sparse budget and compressed block
FUSED = "--fuse-qkv --fuse-gate-up-exps"
# The converter reads only the period of a hybrid's layers, and expects an MTP head unless it has --no-nextn.
HYBRID = {"layer_types": None, "num_hidden_layers": 4}


@dataclass(frozen=True)
class Case:
    family: str
    flags: str = ""
    overrides: dict = field(default_factory=dict)
    published_keys: dict = field(default_factory=dict)  # those of the real config that transformers does not save
    layout: Callable | None = None  # makes the published, quantised tensors, where the converter takes only those
    scheme: str | None = None  # quantises the checkpoint to one of SCHEMES, which the converter keeps
    kept_as: str | None = None  # the tensor type that it then has


V4_KEYS = ("num_hash_layers", "compress_ratios", "qk_rope_head_dim", "rope_scaling")
CASES = {
    "deepseek_v3": Case("deepseek_v3"),
    "deepseek_v4": Case(
        "deepseek_v4",
        published_keys={key: FAMILIES["deepseek_v4"][key] for key in V4_KEYS},
        layout=published.deepseek_v4,
    ),
    "gemma4": Case("gemma4"),
    "gemma4_fused": Case("gemma4_text", FUSED, {"attention_k_eq_v": False}),
    "glm4_moe_fused": Case("glm4_moe", "--fuse-qkv"),
    "glm4_moe_lite": Case("glm4_moe_lite", published_keys={"first_k_dense_replace": 1}),
    "gpt_oss_fused": Case("gpt_oss", "--fuse-qkv", layout=published.gpt_oss),
    "granitemoe": Case("granitemoe"),
    "kimi_k2": Case("kimi_k2"),
    "llama_3": Case("llama", overrides={"rope_scaling": LLAMA_3_ROPE, "tie_word_embeddings": True, "head_dim": 64}),
    "llama_fused": Case("llama", "--fuse-qkv", {"attention_bias": True}),
    "mixtral_fused": Case("mixtral", "--fuse-qkv"),
    "olmoe": Case("olmoe"),
    "qwen3": Case("qwen3", overrides={"tie_word_embeddings": True}),
    "qwen3_5": Case("qwen3_5", "--no-nextn", HYBRID),
    "qwen3_moe": Case("qwen3_moe"),
    "qwen3_moe_fp8": Case("qwen3_moe", "--outtype auto", scheme="modelopt_fp8", kept_as="F8_E4M3"),
    "qwen3_moe_nvfp4": Case("qwen3_moe", scheme="modelopt_nvfp4", kept_as="NVFP4"),
    "qwen3_next": Case("qwen3_next", "--no-nextn", HYBRID),
    "qwen3_5_moe_fused": Case("qwen3_5_moe", f"--no-nextn {FUSED}", HYBRID),
    "flash_next_fused": Case("qwen4_exp_text", f"--no-nextn {FUSED}", HYBRID),
}


def write_checkpoints(case, folder):
    """Writes a checkpoint for the converter, and returns it with one of the same weights for transformers."""
    if case.layout:
        packed, expanded, settings = case.layout(folder)
        config = json.loads((folder / "config.json").read_text())
        original = save(folder / "expanded", expanded, config)
        config["quantization_config"] = settings
        source = save(folder / "packed", packed, config)
    elif case.scheme:
        source, original = quantise_model(
            save_tiny(folder, case.family, **case.overrides), folder, SCHEMES[case.scheme]
        )
        config = json.loads((source / "config.json").read_text())
        config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": case.scheme.split("_")[1].upper()}
    else:
        original = source = save_tiny(folder, case.family, **case.overrides)
        config = json.loads((folder / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | case.published_keys))
    if case.family.startswith("gemma4"):  # the converter cuts the embedding to the tokenizer's size
        (source / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * 256}, "added_tokens": []}))
    return source, original


def convert(commands):
    """Runs the converter on each of these named command lines. Returns the traceback of each that failed."""
    default = Path(__file__).parents[2] / "build/llama-cpp-python/vendor/llama.cpp"
    llama_cpp = Path(os.environ.get("LLAMA_CPP_SOURCE", default))
    if not (llama_cpp / "convert_hf_to_gguf.py").exists():
        absent = pytest.fail if os.environ.get("CI") else pytest.skip
        absent(f"needs llama.cpp's source in {llama_cpp}: .ci/run fetches it, or set LLAMA_CPP_SOURCE")
    command = [sys.executable, run_converter.__file__, llama_cpp, json.dumps(commands)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Returns a function that gives a case's GGUF file and its original."""
    folder, originals, commands = tmp_path_factory.mktemp("converted"), {}, {}
    for name, case in CASES.items():
        source, originals[name] = write_checkpoints(case, folder / name)
        commands[name] = [str(source), "--outfile", f"{folder / name}.gguf", "--outtype", "bf16", *case.flags.split()]
    failures = convert(commands)

    def files_of(name):
        assert name not in failures, failures[name]
        return folder / f"{name}.gguf", originals[name]

    return files_of


@pytest.mark.parametrize("name", CASES)
@recording()
def test_a_converted_model_matches_transformers(converted, name):
    path, original = converted(name)
    if "--fuse-qkv" in CASES[name].flags:
        assert not GgufFile.open(path).has_kind("attn_q.weight")
    if CASES[name].kept_as:
        tensors = GgufFile.open(path).tensors
        for stem in ("blk.0.ffn_down_exps", "blk.0.attn_q"):
            assert tensors[f"{stem}.weight"].type.name == CASES[name].kept_as and f"{stem}.scale" in tensors
    with LLM(path, device="cpu") as llm:
        assert_as_close_as_bf16(original, PROMPTS, llm.generate(PROMPTS, scored(3)))
