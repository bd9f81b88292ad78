import json
import math

import pytest

from stoker import LLM, Sampling, StokerError
from stoker.checkpoint.config import Quantisation
from stoker.checkpoint.locate import Location
from stoker.checkpoint.random import RandomSource
from stoker.checkpoint.source import MatrixRef
from stoker.formats import FORMATS
from stoker.models import FAMILIES
from tests.support.checkpoints import tiny_config

MODELOPT = {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "model.layers.1.self_attn*", "*.mlp.gate"]}
COMPRESSED = {"format": "nvfp4-pack-quantized", "ignore": ["lm_head", r"re:.*\.1\.self_attn", "re:.*mlp.gate$"]}


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_builds_from_a_bare_config(tmp_path, family, fmt):
    tiny_config(family).to_json_file(tmp_path / "any name.json")
    outputs = []
    for _ in range(2):
        with LLM(tmp_path / "any name.json", device="cpu", random_weights=True, random_format=fmt.upper()) as llm:
            outputs += llm.generate(["Some text"], Sampling(max_tokens=8, seed=0, logprobs=0))
            layout = llm._loop._engine.runner._decode_experts.bank.layouts[0]
    assert layout.gate is layout.up is layout.down is FORMATS[fmt]
    assert outputs[0] == outputs[1]
    assert all(math.isfinite(each.logprob) for each in outputs[0].logprobs)


@pytest.mark.parametrize(("block", "beside"), [(MODELOPT, False), (COMPRESSED, False), (MODELOPT, True)])
def test_the_config_names_the_format_and_what_it_leaves_out(tmp_path, block, beside):
    config = tiny_config("qwen3_moe", **{} if beside else {"quantization_config": block})
    if beside:
        (tmp_path / "m.hf_quant_config.json").write_text(json.dumps({"quantization": block}))
    source = RandomSource(Quantisation.announced(Location(tmp_path / "m.json", None), config), None)
    modules = [
        "model.layers.10.self_attn.q_proj",
        "model.layers.1.self_attn.q_proj",
        "model.layers.0.mlp.gate",
        "lm_head",
    ]
    assert [source.format_of(MatrixRef(module, 32, 32)).name for module in modules] == ["nvfp4", "bf16", "bf16", "bf16"]
    assert source.format_of(MatrixRef("model.layers.0.mlp.experts.0.gate_proj", 32, 32, "expert")).name == "nvfp4"


def test_a_format_that_we_lack_is_refused():
    with pytest.raises(StokerError, match=r"'fp8'.*--random-format"):
        RandomSource(Quantisation("fp8"), None)
