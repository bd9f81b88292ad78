import json
import math

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from stoker import LLM, Sampling, StokerError
from stoker.checkpoint.gguf.family import GgufFamily
from stoker.checkpoint.gguf.file import GgufFile
from stoker.checkpoint.gguf.source import GgufSource
from stoker.checkpoint.locate import Location
from stoker.checkpoint.quantisation import Quantisation
from stoker.checkpoint.random import RandomSource
from stoker.checkpoint.source import MatrixRef
from stoker.formats import FORMATS
from stoker.layers.moe import separate_experts, stacked_experts
from stoker.models import FAMILIES
from tests.support.models.checkpoints import DENSE_FAMILIES, tiny_config
from tests.support.models.gguf_files import convert
from tests.support.models.loading import decoded, load_bank

LAYER = "model.layers.1"
REFS = [
    MatrixRef(f"{LAYER}.mlp.experts.0.gate_proj", 128, 128, "expert"),
    MatrixRef(f"{LAYER}.self_attn.q_proj", 128, 128),
    MatrixRef("model.layers.10.self_attn.q_proj", 128, 128),
    MatrixRef("lm_head", 128, 128),
]
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MODELOPT = {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "model.layers.1.self_attn*"]}
EXPERTS_ONLY = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"layers.1.mlp.experts": {"quant_algo": "NVFP4"}}}
MIXED = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        "model.language_model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4"},
        "model.language_model.layers.1.self_attn.q_proj": {"quant_algo": "FP8"},
        "lm_head": {"quant_algo": "W4A16_NVFP4"},
    },
}
ACT_ORDER = {"quant_method": "gptq", "group_size": 64, "desc_act": True, "dynamic": {"-:.*attn.*": {}}}


def groups(*targets_and_weights, **rest):
    listed = {str(each): {"targets": [each[0]], "weights": each[1]} for each in targets_and_weights}
    return {"quant_method": "compressed-tensors", "config_groups": listed} | rest


def from_config(tmp_path, fields):
    (tmp_path / "m.json").write_text(json.dumps(fields))
    return RandomSource(Quantisation.from_config(Location(tmp_path / "m.json", None), tiny_config("qwen3_moe")), None)


def check_model(tmp_path, config, fmt):
    config.to_json_file(tmp_path / "any name.json")
    outputs = []
    for _ in range(2):
        with LLM(tmp_path / "any name.json", device="cpu", random_weights=True, random_format=fmt.upper()) as llm:
            outputs += llm.generate(["Some text"], Sampling(max_tokens=8, seed=0, logprobs=0))
            layout = llm._loop._engine.backend.prefill.bank.layouts[0]
    assert layout.gate is layout.up is layout.down is FORMATS[fmt]
    assert outputs[0] == outputs[1]
    assert all(math.isfinite(each.logprob) for each in outputs[0].logprobs)


@pytest.mark.parametrize("fmt", FORMATS)
def test_every_format_gives_the_same_answer_in_every_backend(tmp_path, fmt):
    tiny_config("mixtral", hidden_size=256, intermediate_size=512, num_hidden_layers=1).save_pretrained(tmp_path)
    options, scores = {"device": "cpu", "random_weights": True, "random_format": fmt, "moe_cache_size": 3}, []
    for backend in ("resident", "offload", "hybrid", "cpu"):
        with LLM(tmp_path, moe_backend=backend, max_step_tokens=3, **options) as llm:  # small steps share experts
            [output] = llm.generate([list(range(20))], Sampling(max_tokens=0, prompt_logprobs=0))
        scores.append([each.logprob for each in output.prompt_logprobs])
    assert scores[0] == scores[1]
    assert scores[2] == pytest.approx(scores[0], abs=0.02) == scores[3]


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in DENSE_FAMILIES])
def test_each_moe_family_builds_from_a_bare_config(tmp_path, family):
    check_model(tmp_path, tiny_config(family), "nvfp4")


@pytest.mark.parametrize("fmt", FORMATS)
def test_experts_can_have_any_format(tmp_path, fmt):
    check_model(tmp_path, tiny_config("mixtral", hidden_size=256, num_hidden_layers=1), fmt)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (None, "bf16 bf16 bf16 bf16"),
        (MODELOPT, "nvfp4 bf16 nvfp4 bf16"),
        (MIXED, "nvfp4 fp8 bf16 nvfp4"),
        (FP8_BLOCKS | {"modules_to_not_convert": [f"{LAYER}.self_attn"]}, "fp8_block bf16 fp8_block bf16"),
        (FP8_BLOCKS | EXPERTS_ONLY | {"ignore": ["*.self_attn.*"]}, "nvfp4 fp8_block fp8_block bf16"),
        ({"quant_method": "fp8"}, "fp8 fp8 fp8 bf16"),
        ({"quant_method": "mxfp4"}, "mxfp4 bf16 bf16 bf16"),
        ({"quant_method": "awq", "group_size": -1}, "int4_g128_f16_zp " * 3 + "bf16"),
        (ACT_ORDER, "int4_g64_f16_zp_ordered bf16 bf16 bf16"),
        (
            groups(("Linear", {"num_bits": 4, "group_size": 32}), ignore=["lm_head", r"re:.*\.1\.self_attn"]),
            "int4_g32_bf16 bf16 int4_g32_bf16 bf16",
        ),
        (
            groups(
                ("Linear", {"num_bits": 4, "type": "float", "group_size": 16}),
                ("re:.*self_attn", {"num_bits": 8, "type": "float", "block_structure": [128, 128]}),
            ),
            "nvfp4 fp8_block fp8_block nvfp4",
        ),
    ],
)
def test_the_config_names_the_formats(tmp_path, settings, expected):
    source = from_config(tmp_path, {"quantization_config": settings})
    assert [source.format_of(ref).name for ref in REFS] == expected.split()
    for never in (MatrixRef(f"{LAYER}.mlp.gate", 8, 128), MatrixRef("model.embed_tokens", 8, 128, "embedding")):
        assert source.format_of(never).name == "bf16"


def test_formats_are_also_read_from_text_config_expert_dtype_and_modelopts_file(tmp_path):
    def experts(fields):
        return from_config(tmp_path, fields).format_of(REFS[0]).name

    assert experts({"text_config": {"quantization_config": FP8_BLOCKS}}) == "fp8_block"
    assert experts({"quantization_config": FP8_BLOCKS, "expert_dtype": "fp4"}) == "mxfp4"
    (tmp_path / "m.hf_quant_config.json").write_text(json.dumps({"quantization": MODELOPT}))
    assert experts({}) == "nvfp4"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'.*--random-format"),
        ({"quant_method": "gptq", "bits": 8}, "'8-bit gptq'"),
        ({"quant_algo": "W4A8_AWQ"}, "'W4A8_AWQ'"),
        ({"quant_algo": "MIXED_PRECISION"}, "cannot be understood.*quantized_layers"),
    ],
)
def test_an_unsupported_format_is_refused_unless_random_format_replaces_it(settings, message):
    with pytest.raises(StokerError, match=message):
        RandomSource(Quantisation(settings), None).format_of(REFS[0])
    assert RandomSource(Quantisation(settings), "q4_0").format_of(REFS[0]).name == "q4_0"


def test_random_weights_take_a_gguf_files_types(tiny_model, tmp_path):
    [path] = convert(tiny_model).write(tmp_path / "m.gguf", lambda name: Type.Q5_1 if "exps" in name else Type.Q8_0)
    source = RandomSource(GgufSource(GgufFile.open(path), GgufFamily("qwen3moe", dict), None), None)
    assert [source.format_of(ref).name for ref in (REFS[0], MatrixRef("lm_head", 256, 128))] == ["q5_1", "q8_0"]


@pytest.mark.parametrize("settings", [None, MODELOPT, FP8_BLOCKS, ACT_ORDER])
def test_experts_all_differ_and_do_not_depend_on_how_they_are_loaded(set_task_bytes, device, settings):
    layers = separate_experts("a", 4, 128, 256), stacked_experts("b", "c", 4, 128, 256)
    source = RandomSource(Quantisation(settings), None)
    whole = load_bank(source, *layers, biased=True)
    matrices = torch.cat([each.flatten(1) for layer in (0, 1) for each in decoded(whole, layer)])
    assert (torch.corrcoef(matrices) - torch.eye(24)).abs().max() < 0.3
    set_task_bytes(10_000)
    assert torch.equal(
        load_bank(source, *layers, biased=True, device=device).records.memory.cpu(), whole.records.memory
    )
