"""Converts a transformers config and its tensors to llama.cpp's keys and layouts, using the `gguf` package's names."""

import re
from collections import defaultdict

import gguf
import torch
from gguf import Keys

ARCHITECTURES = {
    "gpt_oss": gguf.MODEL_ARCH.GPT_OSS,
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mixtral": gguf.MODEL_ARCH.LLAMA,
    "olmoe": gguf.MODEL_ARCH.OLMOE,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "qwen3_next": gguf.MODEL_ARCH.QWEN3NEXT,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
    "qwen3_5_moe_text": gguf.MODEL_ARCH.QWEN35MOE,
}
_TILED = "qwen3_5_text", "qwen3_5_moe_text", "qwen4_exp_text"


def values_of(config, rope=None):
    rope = rope or config.rope_parameters
    experts = getattr(config, "num_experts", None) or getattr(config, "num_local_experts", None)
    width = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
    values = {
        Keys.LLM.BLOCK_COUNT: config.num_hidden_layers,
        Keys.LLM.CONTEXT_LENGTH: config.max_position_embeddings,
        Keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
        Keys.Attention.HEAD_COUNT: config.num_attention_heads,
        Keys.Attention.HEAD_COUNT_KV: config.num_key_value_heads,
        Keys.Attention.LAYERNORM_RMS_EPS: config.rms_norm_eps,
        Keys.Rope.FREQ_BASE: float(rope["rope_theta"]),
    }
    if experts:
        values |= {Keys.LLM.EXPERT_COUNT: experts, Keys.LLM.EXPERT_USED_COUNT: config.num_experts_per_tok}
    if hasattr(config, "intermediate_size"):
        values[Keys.LLM.FEED_FORWARD_LENGTH] = config.intermediate_size
    if rope["rope_type"] != "default":
        values |= {Keys.Rope.SCALING_TYPE: rope["rope_type"], Keys.Rope.SCALING_FACTOR: rope["factor"]}
    if rope["rope_type"] == "yarn":
        values[Keys.Rope.SCALING_ORIG_CTX_LEN] = rope["original_max_position_embeddings"]
    if config.model_type.startswith(("qwen", "gpt_oss")):
        values[Keys.LLM.EXPERT_FEED_FORWARD_LENGTH] = width
        values[Keys.Attention.KEY_LENGTH] = values[Keys.Attention.VALUE_LENGTH] = config.head_dim
    if config.model_type == "gpt_oss":
        values[Keys.Attention.SLIDING_WINDOW] = config.sliding_window
    if config.model_type == "granitemoe":
        values[Keys.Attention.SCALE] = config.attention_multiplier
        values[Keys.LLM.EMBEDDING_SCALE] = config.embedding_multiplier
        values[Keys.LLM.RESIDUAL_SCALE] = config.residual_multiplier
        values[Keys.LLM.LOGIT_SCALE] = config.logits_scaling
    if _is_hybrid(config) and experts:
        values[Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH] = config.shared_expert_intermediate_size
    if _is_hybrid(config):
        values |= {
            Keys.LLM.FULL_ATTENTION_INTERVAL: [kind == "linear_attention" for kind in config.layer_types].index(False)
            + 1,
            Keys.Rope.DIMENSION_COUNT: int(config.head_dim * rope["partial_rotary_factor"]),
            Keys.SSM.CONV_KERNEL: config.linear_conv_kernel_dim,
            Keys.SSM.STATE_SIZE: config.linear_key_head_dim,
            Keys.SSM.GROUP_COUNT: config.linear_num_key_heads,
            Keys.SSM.TIME_STEP_RANK: config.linear_num_value_heads,
            Keys.SSM.INNER_SIZE: config.linear_num_value_heads * config.linear_value_head_dim,
        }
    if config.model_type in _TILED:
        values[Keys.Rope.DIMENSION_SECTIONS] = [11, 11, 10, 0]
    return values


def tensors_of(config, published):
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    convert = hybrid_tensor if _is_hybrid(config) else _gpt_oss if config.model_type == "gpt_oss" else _plain
    tensors, experts = {}, defaultdict(dict)
    for name, tensor in published.items():
        if match := re.fullmatch(r"(.+\.experts)\.(\d+)(\..+)", name):
            stack = (match[1] + match[3]).replace("model.layers", "layers").replace("block_sparse_moe", "feed_forward")
            experts[stack if config.model_type == "mixtral" else match[1] + match[3]][int(match[2])] = tensor
        else:
            tensors |= convert(name, tensor, config)
    tensors |= {name: torch.stack([each[index] for index in sorted(each)]) for name, each in experts.items()}
    return {names.get_name(name, (".weight", ".bias")): tensor for name, tensor in tensors.items()}


def _is_hybrid(config):
    return hasattr(config, "linear_num_key_heads")


def _plain(name, tensor, config):
    if "input_linear" in name:
        names = (name.replace("block_sparse_moe.input_linear", f"mlp.experts.{each}_proj") for each in ("gate", "up"))
        return dict(zip(names, tensor.chunk(2, dim=1), strict=True))
    if config.model_type in ("granitemoe", "llama", "mixtral") and re.search(r"\.[qk]_proj", name):
        head = config.hidden_size // config.num_attention_heads
        tensor = tensor[[row - row % head + row % head // 2 + row % 2 * head // 2 for row in range(len(tensor))]]
    return {name: tensor}


def _gpt_oss(name, tensor, config):
    if ".experts." not in name:
        return {name + ".weight" * name.endswith("sinks"): tensor}
    name, tensor = (name.replace("_bias", ".bias"), tensor) if tensor.ndim == 2 else (f"{name}.weight", tensor.mT)
    if "down_proj" in name:
        return {name: tensor}
    return {name.replace("gate_up", "gate"): tensor[:, ::2], name.replace("gate_up", "up"): tensor[:, 1::2]}


def hybrid_tensor(name, tensor, config):
    if ".linear_attn." not in name:
        return {name: tensor.float() + 1 if name.endswith("norm.weight") else tensor.squeeze()}
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    keys, values = key_heads * config.linear_key_head_dim, value_heads * config.linear_value_head_dim
    if "qkvz" in name:
        shares = tensor.unflatten(0, (key_heads, -1)).split([n // key_heads for n in (keys, keys, values, values)], 1)
        *qkv, z = (share.flatten(0, 1) for share in shares)
        return {name.replace("qkvz", "qkv"): torch.cat(qkv), name.replace("qkvz", "z"): z}

    def tiled(rows):
        return rows.unflatten(0, (key_heads, value_heads // key_heads, -1)).transpose(0, 1).flatten(0, 2)

    if config.model_type in _TILED and ".norm." not in name:
        if "qkv" in name or "conv1d" in name:
            tensor = torch.cat([tensor[: 2 * keys], tiled(tensor[2 * keys :])])
        else:
            tensor = tiled(tensor.T).T if "out_proj" in name else tiled(tensor)
    tensor = -tensor.float().exp() if name.endswith("A_log") else tensor.squeeze()
    return {name.replace("dt_bias", "dt_proj.bias"): tensor}
