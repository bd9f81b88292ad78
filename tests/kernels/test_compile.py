"""The interpreter accepts Python that the compiler does not, so the kernels also go through the real thing."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.checkpoints import GPT_OSS_20B, QWEN3_5_35B, QWEN3_30B, tiny_config

AMPERE_SHARED_BYTES = 99 * 1024  # what a block may have on an RTX 30 or 40 card
ALWAYS = {"gemv", "gemm", "_attend", "_assign", "_fetch", "_post", "_await_answer", "_combine", "_move"}
DELTA_NET = {"_delta_step", "_delta_convolve", "_delta_solve", "_delta_scan", "_delta_finish"}
ONE_LAYER = {"num_hidden_layers": 1}
BOTH_KINDS = {"num_hidden_layers": 2, "vocab_size": 4096}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "shape", "quantisation", "kernels"),
    [
        ("qwen3_moe", QWEN3_30B | ONE_LAYER, None, ALWAYS),
        (
            "qwen3_5_moe_text",
            QWEN3_5_35B | BOTH_KINDS | {"layer_types": ["linear_attention", "full_attention"]},
            {"quant_algo": "NVFP4"},
            ALWAYS | DELTA_NET,
        ),
        (
            "gpt_oss",
            GPT_OSS_20B | BOTH_KINDS,
            {"quant_method": "mxfp4", "modules_to_not_convert": ["self_attn", "router", "lm_head"]},
            ALWAYS,
        ),
    ],
    ids=["bf16", "qwen3_5", "gpt_oss"],
)
def test_start_up_compiles_every_kernel_to_fit_a_consumer_card(
    tmp_path, family, shape, quantisation, kernels, pytestconfig
):
    pytest.importorskip("triton")
    config = tiny_config(family, **shape)
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict() | {"quantization_config": quantisation}))
    result = subprocess.run(
        [sys.executable, "-m", "tests.support.compile_only", "sm_86", tmp_path, "auto" if quantisation else "fp8"],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    shared, late, _ = json.loads(result.stdout).values()
    assert not late
    assert kernels <= shared.keys()
    assert max(shared.values()) <= AMPERE_SHARED_BYTES, shared
