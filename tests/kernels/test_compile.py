"""Triton's interpreter accepts Python that its compiler does not, so these tests compile the kernels for real GPUs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import stoker.kernels
from stoker.formats import FORMATS
from stoker.kernels.table_files import file_names, write_table
from stoker.kernels.tables import Table, Target, Tile
from stoker.tune.shapes import shapes_of
from tests.support.models.checkpoints import GPT_OSS_20B, LARGE_FAMILIES, QWEN3_5_35B, QWEN3_30B, tiny_config

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

SHARED_KIB = {"sm_86": 99, "sm_89": 99, "sm_120": 99, "gfx1201": 64, "sm_75": 64, "gfx1100": 64, "gfx942": 64}
ALWAYS = {
    "gemv",
    "gemm",
    "skinny_gemm",
    "_attend_prompt",
    "_assign",
    "_fetch",
    "_post",
    "_await_answer",
    "_combine",
    "_move",
}
DELTA_NET = {"_delta_step", "_delta_convolve", "_delta_solve", "_delta_scan", "_delta_finish"}
BOTH_KINDS = {"num_hidden_layers": 2, "vocab_size": 4096}
QWEN3_5 = QWEN3_5_35B | BOTH_KINDS | {"layer_types": ["linear_attention", "full_attention"]}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["self_attn", "router", "lm_head"]}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MODELS = {  # a family, its shape, its quantisation and its KV type
    "bf16": ("qwen3_moe", QWEN3_30B | {"num_hidden_layers": 1}, None, "fp8"),
    "qwen3_5": ("qwen3_5_moe_text", QWEN3_5, {"quant_algo": "NVFP4"}, "auto"),
    "gpt_oss": ("gpt_oss", GPT_OSS_20B | BOTH_KINDS, MXFP4, "auto"),
    "deepseek_v3": ("deepseek_v3", LARGE_FAMILIES["deepseek_v3"], FP8, "auto"),
    "deepseek_v4": ("deepseek_v4", LARGE_FAMILIES["deepseek_v4"], FP8, "fp8"),
    "gemma4": ("gemma4_text", LARGE_FAMILIES["gemma4_text"], None, "auto"),
    "flash_next": ("qwen4_exp_text", LARGE_FAMILIES["qwen4_exp_text"], MXFP4, "fp8"),
}


@pytest.fixture
def compiled(tmp_path, pytestconfig, cache_folder):
    def run(architecture, model, variants, table=None):
        family, shape, quantisation, kv_dtype = MODELS[model]
        config = tiny_config(family, **shape).to_dict() | {"quantization_config": quantisation}
        (tmp_path / "config.json").write_text(json.dumps(config))
        if table:
            [experts] = shapes_of(str(tmp_path))
            write_table(cache_folder / "tuned" / file_names(experts, Target("CPU", True))[0], experts, table)
        result = subprocess.run(
            [sys.executable, "-m", "tests.support.compile_only", architecture, tmp_path, kv_dtype, variants],
            cwd=pytestconfig.rootpath,
            env=os.environ | {"TRITON_INTERPRET": "0"},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        found = json.loads(result.stdout)
        assert not found["late"]
        assert max(found["shared"].values()) <= SHARED_KIB[architecture] << 10, found["shared"]
        return found

    return run


@pytest.mark.parametrize(
    ("model", "kernels"),
    [
        ("qwen3_5", ALWAYS | DELTA_NET),
        ("gpt_oss", ALWAYS | {"_attend_decode"}),
        ("bf16", ALWAYS),
        pytest.param("deepseek_v4", {"_attend_latent", "_list_best", "_blend"}, marks=pytest.mark.exhaustive),
        pytest.param(
            "flash_next",
            DELTA_NET | {"_attend_latent", "_list_best", "_gate", "_mix_up", "_hash_ngrams"},
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_start_up_compiles_every_kernel_to_fit_a_consumer_card(compiled, model, kernels):
    assert kernels <= compiled("sm_86", model, "all")["shared"].keys()


def test_start_up_compiles_every_tile_of_a_table(compiled):
    """No power of two is nearest to 3 or to 48, and the GEMM takes over among the sizes of decode."""
    rows = {2: 2, 3: 4, 4: 2, 6: 32, 32: 32, 48: 16, 64: 32}
    tiles = {n: Tile(1, size, 512) if n < 6 else Tile(16, size, 128, group=8) for n, size in rows.items()}
    found = compiled("sm_86", "bf16", "all", Table({tokens: (tile, tile) for tokens, tile in tiles.items()}))
    assert all([tile.tokens, tile.rows, tile.cols, tile.group] in found["tiles"] for tile in tiles.values())


@pytest.mark.parametrize("architecture", [pytest.param("sm_89", marks=pytest.mark.exhaustive), "sm_120", "gfx1201"])
def test_the_largest_tiles_of_every_kernel_fit_other_cards(compiled, architecture):
    sources = "".join(path.read_text() for path in Path(stoker.kernels.__file__).parent.glob("gpu/*.py"))
    kernels = set(re.findall(r"@(?:Chained)?Kernel\n@triton.jit.*\ndef (\w+)", sources))
    unused = set() if architecture.startswith("sm_") else {"_add_clock", "skinny_gemm"}
    models = "flash_next", "deepseek_v3", "deepseek_v4", "gemma4"
    assert {name for model in models for name in compiled(architecture, model, "largest")["shared"]} == kernels - unused


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("architecture", ["gfx942", "gfx1201", "gfx1100", "sm_75", "sm_89", "sm_120"])
def test_the_largest_tiles_of_every_model_fit_every_card(compiled, architecture, model):
    assert compiled(architecture, model, "largest")["shared"].keys() >= ALWAYS


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("architecture", ["sm_86", "gfx1201"])
def test_every_format_compiles_to_fit_a_consumer_card(pytestconfig, architecture, name):
    command = [sys.executable, "-m", "tests.support.compile_format", architecture, name]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    shared = json.loads(result.stdout)
    assert shared.keys() == {"gemv", "gemm"} | ({"skinny_gemm"} if architecture == "sm_86" else set())
    assert max(shared.values()) <= SHARED_KIB[architecture] << 10, shared
