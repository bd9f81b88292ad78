"""Random checkpoints, built and saved by transformers."""

import copy
import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

COMMON = {
    "vocab_size": 256,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
QWEN_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
QWEN_HYBRID = QWEN_DELTA_NET | {"num_experts": 8, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 96}
LLAMA_3_ROPE = {  # scaled down, so that a short prompt has frequencies in each of its three bands
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 128}
BIASED = {"n_routed_experts": 8, "moe_intermediate_size": 64, "intermediate_size": 160, "routed_scaling_factor": 1.8}
LATENT = BIASED | {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
KIMI = LATENT | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
GEMMA = {
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 40,
    "head_dim": 32,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "intermediate_size": 96,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "pad_token_id": 0,
    "tie_word_embeddings": True,
}
FLASH_NEXT = QWEN_HYBRID | {
    "partial_rotary_factor": 0.25,
    "output_gate_type": "sigmoid",
    "hc_lowrank": 32,
    "indexer_n_heads": 8,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [1],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 3,
    "eos_token_id": 7,  # n-grams start again after it
}
TOWERS = {  # the vision config of each family that also reads images
    "qwen3_5": VISION,
    "qwen3_5_moe": VISION,
    "qwen4_exp": VISION,
    "gemma4": None,
    "idefics3": {
        "num_hidden_layers": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 1,
        "image_size": 32,
        "patch_size": 8,
    },
    "kimi_k25": {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1},
}
DENSE_FAMILIES = {
    "idefics3": {"model_type": "llama", "intermediate_size": 256},
    "llama": {"intermediate_size": 256},
    "qwen3": {"intermediate_size": 256, "head_dim": 64},
    "qwen3_5": QWEN_DELTA_NET | {"intermediate_size": 256},
    "qwen3_5_text": QWEN_DELTA_NET | {"intermediate_size": 256},
}
FAMILIES = {
    **DENSE_FAMILIES,
    "deepseek_v3": LATENT
    | {
        "n_group": 4,
        "topk_group": 2,
        "first_k_dense_replace": 1,
        "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "deepseek_v4": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 64,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "qk_rope_head_dim": 16,
        "q_lora_rank": 96,
        "o_groups": 2,
        "o_lora_rank": 64,
        "compress_ratios": [0, 4, 128],
        "sliding_window": 40,
        "index_n_heads": 8,
        "index_head_dim": 32,
        "index_topk": 16,
        "num_hash_layers": 1,
        "swiglu_limit": 1.5,
        "rope_scaling": YARN,
    },
    "gemma4": GEMMA,
    "gemma4_text": GEMMA,
    "glm4_moe": BIASED | {"head_dim": 64, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": LATENT,
    "kimi_k2": KIMI,
    "kimi_k25": KIMI,
    "qwen4_exp": FLASH_NEXT,
    "qwen4_exp_text": FLASH_NEXT,
    "gpt_oss": {"num_local_experts": 8, "intermediate_size": 128, "head_dim": 32, "sliding_window": 40},
    "granitemoe": {
        "num_local_experts": 8,
        # half the hidden size, as in the real model, so that a transposition would pass the shape checks
        "intermediate_size": 64,
        "attention_multiplier": 0.1,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
    },
    "mixtral": {"num_local_experts": 8, "intermediate_size": 256},
    "olmoe": {"num_experts": 8, "intermediate_size": 96, "norm_topk_prob": False},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 128, "head_dim": 64, "norm_topk_prob": True},
    "qwen3_next": QWEN_HYBRID,
    "qwen3_5_moe": QWEN_HYBRID,
    "qwen3_5_moe_text": QWEN_HYBRID,
}
QWEN3_30B = {  # the published shapes, except for the number of layers
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
}
QWEN3_5_35B = {
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "max_position_embeddings": 262144,
    "rope_theta": 1e7,
    "layer_types": None,  # every fourth layer is full attention
}
LLAMA_8B = {  # Llama 3.1's published shapes, with 8,030,261,248 weights
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
GPT_OSS_20B = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "intermediate_size": 2880,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
}
DEEPSEEK_V3 = {
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "rope_scaling": YARN | {"factor": 40.0, "original_max_position_embeddings": 4096},
    "max_position_embeddings": 163840,
}
DEEPSEEK_V4 = {
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "num_experts_per_tok": 6,
    "rope_scaling": YARN | {"factor": 16.0, "original_max_position_embeddings": 65536},
    "max_position_embeddings": 1048576,
}
GEMMA_4 = {
    "hidden_size": 2816,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 2,
    "sliding_window": 1024,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "intermediate_size": 2112,
    "max_position_embeddings": 262144,
}
QWEN3_8_FLASH_NEXT = QWEN3_5_35B | {
    "hidden_size": 2560,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "hc_lowrank": 320,
    "heads_per_ngram": 8,
    "indexer_n_heads": 4,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
}
FEW = {"num_hidden_layers": 2, "vocab_size": 4096}
LARGE_FAMILIES = {  # each kind of layer at its published shapes, with few experts
    "deepseek_v3": DEEPSEEK_V3 | FEW | {"n_routed_experts": 32, "moe_intermediate_size": 256, "intermediate_size": 512},
    "deepseek_v4": DEEPSEEK_V4
    | FEW
    | {"compress_ratios": [128, 4], "n_routed_experts": 16, "moe_intermediate_size": 256},
    "gemma4_text": GEMMA_4 | FEW | {"layer_types": ["sliding_attention", "full_attention"], "num_experts": 16},
    "qwen4_exp_text": QWEN3_8_FLASH_NEXT
    | FEW
    | {"layer_types": ["linear_attention", "full_attention"], "num_experts": 32},
}


def tiny_config(family, **overrides):
    fields = copy.deepcopy(COMMON | FAMILIES[family] | overrides)
    if family in TOWERS:
        fields = {
            "text_config": fields,
            "vision_config": TOWERS[family] and dict(TOWERS[family]),
            "tie_word_embeddings": fields.get("tie_word_embeddings", False),
        }
    return AutoConfig.for_model("deepseek_v3" if family == "kimi_k2" else family, **fields)


def save_tiny(folder, family, device="cpu", **overrides):
    """Saves a tiny random checkpoint. Qwen models with a vision tower get stacked experts, as they are published."""
    torch.manual_seed(0)
    maker = AutoModelForImageTextToText if family in TOWERS else AutoModelForCausalLM
    with torch.device(device), torch.no_grad():
        model = maker.from_config(tiny_config(family, **overrides), dtype=torch.bfloat16)
        for name, parameter in model.named_parameters():
            randomise(name, parameter)
        for name, buffer in model.named_buffers():
            if name.endswith("tid2eid"):
                buffer.copy_(torch.rand(len(buffer), model.config.n_routed_experts).topk(buffer.shape[1]).indices)
            elif name.endswith("correction_bias"):
                buffer.normal_(0, 0.1)
            elif name.endswith("layer_scalar"):
                buffer.uniform_(0.4, 0.8)
    model.save_pretrained(folder, save_original_format=family not in ("qwen3_5_moe", "qwen4_exp"))
    if family == "kimi_k2":
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"model_type": family}))
    return folder


def randomise(name, parameter):
    if name.endswith(("position_bias", "ngram_embedding.weight")):
        parameter.normal_(0, 1)
    elif parameter.ndim > 1:
        parameter.normal_(0, parameter.shape[-1] ** -0.5)
    elif name.endswith("A_log"):  # decay over a few tokens up to hundreds, so that a lost recurrent state shows
        parameter.copy_(torch.linspace(-6, 0, len(parameter)))
    elif name.endswith("sinks"):
        parameter.normal_(2, 1)
    elif "norm" in name and name.endswith("weight") and not parameter.any():  # a norm that scales by 1 + w
        parameter.normal_(0, 0.2)
    else:
        parameter.normal_(0 if name.endswith("bias") else 1, 0.2)


def plain_nvfp4(weight):
    """Returns NVFP4 tensors in ModelOpt's layout, and their dequantised values, without needing that package."""
    grid = weight.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    groups = weight.unflatten(-1, (-1, 16))
    multiplier = weight.abs().max() / (6 * 448)
    scales = (groups.abs().amax(-1, keepdim=True) / (6 * multiplier)).to(torch.float8_e4m3fn)
    steps = scales.float() * multiplier
    magnitudes = torch.bucketize(groups.abs() / steps, (grid[1:] + grid[:-1]) / 2)
    codes = (magnitudes + 8 * (groups < 0)).flatten(-2).to(torch.uint8)
    tensors = {
        "weight": codes[..., ::2] | codes[..., 1::2] << 4,
        "weight_scale": scales[..., 0],
        "weight_scale_2": multiplier,
    }
    return tensors, (grid[magnitudes] * groups.sign() * steps).flatten(-2)


def modelopt_nvfp4(weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, multiplier = NVFP4QTensor.quantize(weight, 16)
    values = packed.dequantize(torch.float32, scale=scales, double_scale=multiplier, block_sizes={-1: 16})
    return {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": multiplier}, values


def compressed_tensors_nvfp4(weight):
    from compressed_tensors.compressors import NVFP4PackedCompressor
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme, rows = preset_name_to_scheme("NVFP4A16", ["Linear"]), weight.flatten(0, -2)
    divisor = (6 * 448 / rows.abs().max()).reshape(1)
    scales = (rows.unflatten(1, (-1, 16)).abs().amax(-1) * divisor / 6).to(torch.float8_e4m3fn).float()
    tensors = NVFP4PackedCompressor.compress(
        {"weight": rows, "weight_scale": scales, "weight_global_scale": divisor}, scheme
    )
    values = NVFP4PackedCompressor.decompress(dict(tensors), scheme)["weight"].float().view(weight.shape)
    return {
        key: each.unflatten(0, weight.shape[:-1]) if each.ndim > 1 else each for key, each in tensors.items()
    }, values


def quantise(folder, quantiser, skip=("embed_tokens", "gate.weight", "router", "k_proj", "conv1d"), device="cpu"):
    """Writes two copies of a checkpoint: a quantised one for us, and its dequantised values for transformers."""
    packed, expanded = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if tensor.ndim == 1 or any(part in name for part in skip):
            packed[name] = expanded[name] = tensor
        else:
            tensors, values = quantiser(tensor.to(device).float())
            packed |= {name.removesuffix("weight") + key: each.contiguous().cpu() for key, each in tensors.items()}
            expanded[name] = values.cpu()
    for name, tensors in (("packed", packed), ("expanded", expanded)):
        (folder / name).mkdir()
        shutil.copy(folder / "config.json", folder / name)
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    return folder / "packed", folder / "expanded"
