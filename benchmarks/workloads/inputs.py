"""Writes the benchmarks' model configs, and workload A's synthetic trace, to a folder. It needs no network."""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

from benchmarks.workloads.synthetic import qwen_trace, save_trace

A_CONFIG, A_TRACE = "Qwen3.6-35B-A3B-NVFP4.json", "qwen3.6-35b-a3b.synthetic.npz"
B_CONFIG, B_TRACE = "gpt-oss-120b.json", "gpt-oss-120b.npz"
QWEN_CONFIG = "Qwen3.6-35B-A3B.json"  # A's shapes without its quantisation
AGENT_TURNS = "agent-turns.json"  # pairs of a coding agent's prompt and its answer, as token ids
G_FILE, F_FILE = "g.gguf", "f.gguf"
_WRITTEN_BY = {
    B_TRACE: "recorded-trace",
    AGENT_TURNS: "lookup --save-to",
    G_FILE: "random-gguf",
    F_FILE: "random-gguf --workload F",
}

_CONFIGS = Path(__file__).with_name("configs")
_FP8_MODULES = {
    "linear_attention": [f"linear_attn.{name}" for name in ("in_proj_qkv", "in_proj_z", "out_proj")],
    "full_attention": [f"self_attn.{name}_proj" for name in "qkvo"],
}
_NVFP4_MODULES = ["mlp.experts", *(f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down"))]


def config_of_a() -> dict[str, Any]:
    """Returns Qwen3.6's config with ModelOpt's settings, which name every quantised module of every layer."""
    config = json.loads((_CONFIGS / QWEN_CONFIG).read_text())
    fp8, nvfp4 = [], ["lm_head"]
    for layer, kind in enumerate(config["text_config"]["layer_types"]):
        fp8 += [f"model.language_model.layers.{layer}.{module}" for module in _FP8_MODULES[kind]]
        nvfp4 += [f"model.language_model.layers.{layer}.{module}" for module in _NVFP4_MODULES]

    def group(modules: list[str], **fields: int) -> dict[str, Any]:
        scheme = {"dynamic": False, "type": "float", **fields}
        return {"input_activations": scheme, "weights": scheme, "targets": sorted(modules)}

    config["quantization_config"] = {
        "config_groups": {"group_0": group(fp8, num_bits=8), "group_1": group(nvfp4, num_bits=4, group_size=16)},
        "quantized_layers": {module: {"quant_algo": "FP8"} for module in fp8}
        | {module: {"quant_algo": "W4A16_NVFP4", "group_size": 16} for module in nvfp4},
        "ignore": ["mtp.layers.0*", "mtp*"],
        "quant_algo": "MIXED_PRECISION",
        "producer": {"name": "modelopt", "version": "0.37.0"},
        "quant_method": "modelopt",
    }
    return config


def existing_input(folder: Path, name: str) -> Path:
    """Returns an input's path, after checking that it exists: Stoker would look for a missing config on the hub."""
    if not (folder / name).is_file():
        command = _WRITTEN_BY.get(name, "inputs")
        raise SystemExit(f"{folder / name} is missing. `python -m benchmarks {command}` writes it.")
    return folder / name


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args(argv).folder
    shutil.copytree(_CONFIGS, folder, dirs_exist_ok=True)
    (folder / A_CONFIG).write_text(json.dumps(config_of_a(), indent=2))
    save_trace(folder / A_TRACE, qwen_trace())
