"""Tiny models with the names, formats and leftover tensors of the quantised checkpoints that their makers publish."""

import json
import re
from functools import reduce

import pytest
import torch
from safetensors.torch import load_file

from stoker import LLM
from stoker.hardware.device import Device
from stoker.options import Options
from stoker.planning.describe import describe
from stoker.planning.sizes import ModelSizes
from tests.support.models.checkpoints import modelopt_nvfp4, save_tiny
from tests.support.models.quantised import SCHEMES, ds_fp4, fp8_block, gpt_oss_mxfp4, modelopt_fp8, save
from tests.support.oracles.recording import recording
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, random_prompts, scored

MTP = {"mtp.fc.weight": torch.ones(128, 256), "mtp.layers.0.mlp.experts.gate_up_proj": torch.ones(4, 128, 128)}


def quantised(tensors, writers):
    """Returns the quantised tensors and their dequantised values. `writers` maps name patterns to quantisers."""
    packed, expanded = {}, {}
    for name, tensor in tensors.items():
        if write := next((write for pattern, write in writers.items() if re.search(pattern, name)), None):
            parts, expanded[name] = write(tensor.float())
            packed |= {name.removesuffix("weight") + key: each for key, each in parts.items()}
        else:
            packed[name] = expanded[name] = tensor
    return packed, expanded


def gpt_oss(folder):
    tensors = load_file(save_tiny(folder, "gpt_oss", num_local_experts=4, num_experts_per_tok=4) / "model.safetensors")
    packed, expanded = dict(tensors), dict(tensors)
    for name in filter(re.compile(r"experts\.\w+_proj$").search, tensors):
        experts, cols, rows = packed.pop(name).shape
        parts, values = gpt_oss_mxfp4(experts, rows, cols)
        packed |= {f"{name}_{key}": each for key, each in parts.items()}
        expanded[name] = values.mT
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return packed, expanded, {"quant_method": "mxfp4", "modules_to_not_convert": kept}


def qwen3_6(folder):
    """Qwen3.6's experts are stacked in the BF16 checkpoint, and separate modules in the NVFP4 one."""
    tensors = load_file(save_tiny(folder, "qwen3_5_moe", num_experts=4, num_experts_per_tok=4) / "model.safetensors")
    stacks = [name.removesuffix(".down_proj") for name in tensors if name.endswith("experts.down_proj")]
    for stack in stacks:
        gates, ups = tensors.pop(f"{stack}.gate_up_proj").chunk(2, dim=1)
        for kind, matrices in {"gate": gates, "up": ups, "down": tensors.pop(f"{stack}.down_proj")}.items():
            tensors |= {f"{stack}.{expert}.{kind}_proj.weight": each for expert, each in enumerate(matrices)}
    nvfp4, fp8 = r"lm_head|experts?\..*_proj\.weight", r"attn\.(\w+_proj|in_proj_qkv|in_proj_z)\.weight"
    packed, expanded = quantised(tensors, {nvfp4: modelopt_nvfp4, fp8: modelopt_fp8})
    layers = {}
    for module in [name.removesuffix(".weight_scale") for name in packed if name.endswith(".weight_scale")]:
        algorithm = "W4A16_NVFP4" if f"{module}.weight_scale_2" in packed else "FP8"
        layers[re.sub(r"(?<=experts)\..*", "", module)] = {"quant_algo": algorithm}
        packed[f"{module}.input_scale"] = torch.tensor(0.5)
    assert any(name.startswith("model.visual.") for name in packed)
    assert "model.language_model.layers.0.mlp.experts" in layers
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    return packed | MTP, expanded, settings | {"ignore": ["mtp*"]}


def qwen3_next(folder):
    """Heads are as wide as the real model's, so that each head's q, k, v and z are whole blocks of scales."""
    shape = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "num_experts": 4, "num_experts_per_tok": 4}
    shape |= {"hidden_size": 256, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    tensors = load_file(save_tiny(folder, "qwen3_next", **shape) / "model.safetensors")
    packed, expanded = quantised(tensors, {r"_proj(_qkvz)?\.weight": fp8_block})
    assert "model.layers.0.linear_attn.in_proj_qkvz.weight_scale_inv" in packed
    kept = [name.removesuffix(".weight") for name in tensors if re.search(r"in_proj_ba|gate\.weight|lm_head", name)]
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": kept}
    return packed | MTP, expanded, settings


ALL_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def with_bf16_routers(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name: each.bfloat16() if name.endswith("gate.weight") else each for name, each in tensors.items()}


def deepseek_v3(folder):
    """An MTP layer follows the model's own, and one block of scales spans several heads' keys and values."""
    shape = {"hidden_size": 256, "q_lora_rank": 128, "intermediate_size": 192, "v_head_dim": 64}
    tensors = with_bf16_routers(save_tiny(folder, "deepseek_v3", **ALL_ROUTED, **shape))
    packed, expanded = quantised(tensors, {r"_proj(_with_mqa)?\.weight": fp8_block})
    drafting = {name.replace(".2.", ".3.", 1): each.clone() for name, each in packed.items() if "layers.2." in name}
    return packed | drafting, expanded, FP8_BLOCKS


def kimi_k25(folder):
    tensors = with_bf16_routers(save_tiny(folder, "kimi_k25", **ALL_ROUTED))
    tensors = {name.replace("model.blocks.", "model.layers."): each for name, each in tensors.items()}
    assert "language_model.model.layers.1.mlp.experts.0.up_proj.weight" in tensors
    int4 = SCHEMES["ct_int4"]
    packed, expanded = quantised(tensors, {r"\.experts\.": int4.write})
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32, "symmetric": True, "type": "int"}}
    kept = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"0": group}}
    return packed, expanded, settings | {"ignore": kept}


def deepseek_v4(folder):
    """DeepSeek-V4's tensor names lack the `model.` prefix, and some differ further from those of transformers."""

    def fp8_by_powers(weight):
        scale = 2.0**-9
        blocks = torch.full((-(-len(weight) // 128), -(-weight.shape[1] // 128)), scale).to(torch.float8_e8m0fnu)
        codes = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"weight": codes, "scale": blocks}, codes.float() * scale

    shape = {"hidden_size": 256, "q_lora_rank": 128, "o_lora_rank": 128}
    save_tiny(folder, "deepseek_v4", n_routed_experts=4, num_experts_per_tok=4, **shape, expert_dtype="fp4")
    dense = r"attn\.(indexer\.)?(wq_a|wq_b|wkv|wo_a|wo_b)\.|shared_experts"
    packed, expanded = quantised(
        load_file(folder / "model.safetensors"), {dense: fp8_by_powers, r"\.experts\.": ds_fp4}
    )
    changes = {"model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", "attn.norm": "attn.kv_norm"}
    published = {reduce(lambda name, pair: name.replace(*pair), changes.items(), key): packed[key] for key in packed}
    assert {"embed.weight", "head.weight", "hc_head_fn", "layers.0.attn.kv_norm.weight"} <= published.keys()
    return published | MTP, expanded, FP8_BLOCKS | {"scale_fmt": "ue8m0"}


def gemma4(folder):
    tensors = load_file(save_tiny(folder, "gemma4", num_experts=4, top_k_experts=4) / "model.safetensors")
    packed, expanded = nvfp4_experts(tensors)
    kept = ["lm_head", *(f"model.language_model.layers.*.{name}*" for name in ("mlp", "router", "self_attn"))]
    return packed, expanded, {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": kept}


def gemma4_int4(folder):
    """The experts stay stacked, as parameters whose names end in `_packed` and `_scale`."""
    tensors = load_file(save_tiny(folder, "gemma4", num_experts=4, top_k_experts=4) / "model.safetensors")
    packed, expanded = dict(tensors), dict(tensors)
    for name in filter(re.compile(r"experts\.(gate_up|down)_proj$").search, tensors):
        parts, values = zip(*map(SCHEMES["ct_int4"].write, packed.pop(name).float()), strict=True)
        packed |= {name + key.removeprefix("weight"): torch.stack([each[key] for each in parts]) for key in parts[0]}
        expanded[name] = torch.stack(values)
    assert "model.language_model.layers.0.experts.gate_up_proj_packed" in packed
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32, "symmetric": True, "type": "int"}}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"0": group}}
    return packed, expanded, settings | {"ignore": ["lm_head", r"re:.*\.(mlp|router|self_attn)\."]}


def flash_next(folder):
    """The n-gram table's shards are FP8, with one scale for all."""
    tensors = load_file(
        save_tiny(folder, "qwen4_exp", num_experts=4, num_experts_per_tok=4, ple_embed_dim=256) / "model.safetensors"
    )
    packed, expanded = nvfp4_experts(tensors)
    [name] = (name for name in tensors if name.endswith("ngram_embedding.weight"))
    codes, table = (packed.pop(name).float() * 64).to(torch.float8_e4m3fn), name.removesuffix(".weight")
    packed |= {f"{table}.shard_{index}.weight": shard.clone() for index, shard in enumerate(codes.chunk(3))}
    packed[f"{table}.weight_scale"], expanded[name] = torch.tensor(1 / 64), codes.float() / 64
    layers = {f"model.language_model.layers.{index}.mlp.experts": {"quant_algo": "NVFP4"} for index in range(3)}
    return (
        packed | MTP,
        expanded,
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers},
    )


def nvfp4_experts(tensors):
    """Splits stacks into an NVFP4 module for each expert, as ModelOpt does. The dequantised values stay stacked."""
    packed, expanded = dict(tensors), dict(tensors)
    for name in filter(re.compile(r"experts\.(gate_up|down)_proj$").search, tensors):
        stack, _, both = name.rpartition(".")
        kinds, expanded[name] = both.removesuffix("_proj").split("_"), packed.pop(name).float()
        for kind, matrices in zip(kinds, expanded[name].chunk(len(kinds), dim=1), strict=True):
            for expert, matrix in enumerate(matrices):
                parts, matrix[:] = modelopt_nvfp4(matrix.contiguous())
                packed |= {f"{stack}.{expert}.{kind}_proj.{key}": each for key, each in parts.items()}
    return packed, expanded


@pytest.fixture(
    scope="module",
    params=[gpt_oss, qwen3_6, qwen3_next, deepseek_v3, kimi_k25, deepseek_v4, gemma4, gemma4_int4, flash_next],
)
def folders(request, tmp_path_factory):
    """A quantised checkpoint, and a dequantised one for transformers. Tokens use every expert, so no near-tie in a
    router can change an answer.
    """
    folder = tmp_path_factory.mktemp("published")
    packed, expanded, settings = request.param(folder)
    config = json.loads((folder / "config.json").read_text())
    ours = save(folder / "packed", packed, config | {"quantization_config": settings})
    return ours, save(folder / "expanded", expanded, config)


@pytest.mark.parametrize("backend", ["resident", "hybrid"])
@recording()
def test_a_published_layout_matches_transformers_on_its_dequantised_weights(folders, backend):
    ours, expanded = folders
    prompts = random_prompts(90, 5)
    with LLM(
        ours,
        device="cpu",
        max_step_tokens=64,
        moe_backend=backend,
        moe_cache_size=8,
        ple_backend="disk" if backend == "hybrid" else "pinned",
    ) as llm:
        assert_as_close_as_bf16(expanded, prompts, llm.generate(prompts, scored(8)))


def test_sizes_from_the_config_match_sizes_from_the_tensors(folders):
    real, random = (describe(str(folders[0]), Options(random_weights=each), Device("cpu")) for each in (False, True))
    assert ModelSizes.of(random.model, random.weights) == ModelSizes.of(real.model, real.weights)
