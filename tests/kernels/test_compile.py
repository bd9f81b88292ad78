"""The interpreter accepts Python that the compiler does not, so the kernels also go through the real thing."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.checkpoints import QWEN3_30B, tiny_config

AMPERE_SHARED_BYTES = 99 * 1024  # what a block may have on an RTX 30 or 40 card


@pytest.mark.slow
@pytest.mark.parametrize("quantisation", [None, {"quant_algo": "NVFP4"}], ids=["bf16", "nvfp4"])
def test_every_kernel_compiles_and_fits_a_consumer_card(tmp_path, quantisation, pytestconfig):
    pytest.importorskip("triton")
    config = tiny_config("qwen3_moe", **QWEN3_30B, num_hidden_layers=1)
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict() | {"quantization_config": quantisation}))
    result = subprocess.run(
        [sys.executable, "-m", "tests.support.compile_only", "86", tmp_path],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    shared = json.loads(result.stdout)
    assert {"_gemv", "_gemm", "_attend", "_assign", "_fetch", "_post", "_await_answer", "_combine"} <= shared.keys()
    assert max(shared.values()) <= AMPERE_SHARED_BYTES, shared
