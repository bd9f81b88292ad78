"""Converts DeepSeek, Kimi, GLM, Gemma 4 and Flash-Next to llama.cpp's keys and layouts.

Each converter takes a config and the published tensors, and returns a file's keys and tensors. The `gguf` package does
not know qwen4exp or deepseek4, so their names are spelt out here.
"""

import re

import gguf
import torch
from gguf import MODEL_ARCH, Keys

from tests.support.models.gguf_conversion import hybrid_tensor, values_of

_EXPERT = re.compile(r"(.+\.experts)\.(\d+)(\..+)")


def _stacked(published):
    tensors = {name: each for name, each in published.items() if not _EXPERT.fullmatch(name)}
    stacks = {}
    for match in sorted(filter(None, map(_EXPERT.fullmatch, published)), key=lambda match: int(match[2])):
        stacks.setdefault(match[1] + match[3], []).append(published[match[0]])
    return tensors | {name: torch.stack(each) for name, each in stacks.items()}


def _named(architecture, config, tensors):
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    return {
        names.get_name(name.replace("correction_bias", "correction.bias"), (".weight", ".bias")) or name: tensor
        for name, tensor in tensors.items()
    }


def _biased_values(config):
    values = values_of(config) | {
        Keys.LLM.LEADING_DENSE_BLOCK_COUNT: getattr(config, "first_k_dense_replace", 1),
        Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: config.moe_intermediate_size,
        Keys.LLM.EXPERT_SHARED_COUNT: config.n_shared_experts,
        Keys.LLM.EXPERT_GROUP_COUNT: config.n_group,
        Keys.LLM.EXPERT_GROUP_USED_COUNT: config.topk_group,
        Keys.LLM.EXPERT_WEIGHTS_SCALE: config.routed_scaling_factor,
        Keys.LLM.EXPERT_GATING_FUNC: int(gguf.ExpertGatingFuncType.SIGMOID),
    }
    return values | ({Keys.LLM.EXPERT_WEIGHTS_NORM: True} if config.norm_topk_prob else {})


def deepseek2(config, published, early=False):
    """With `early`, kv_b_proj stays whole and the keys describe the expanded heads, as in early files."""
    nope_dim, rope_dim, rank = config.qk_nope_head_dim, config.qk_rope_head_dim, config.kv_lora_rank
    values = _biased_values(config) | {
        Keys.Attention.KV_LORA_RANK: rank,
        Keys.Rope.DIMENSION_COUNT: rope_dim,
        Keys.Attention.KEY_LENGTH: nope_dim + rope_dim,
        Keys.Attention.VALUE_LENGTH: config.v_head_dim,
    }
    if config.q_lora_rank:
        values[Keys.Attention.Q_LORA_RANK] = config.q_lora_rank
    if magnitude := config.rope_parameters.get("mscale_all_dim"):
        values[Keys.Rope.SCALING_YARN_LOG_MUL] = 0.1 * magnitude
    tensors = _stacked(published)
    if not early:
        values |= {
            Keys.Attention.HEAD_COUNT_KV: 1,
            Keys.Attention.KEY_LENGTH: rank + rope_dim,
            Keys.Attention.VALUE_LENGTH: rank,
            Keys.Attention.KEY_LENGTH_MLA: nope_dim + rope_dim,
            Keys.Attention.VALUE_LENGTH_MLA: config.v_head_dim,
        }
        for name in [name for name in tensors if "kv_b_proj" in name]:
            heads = tensors.pop(name).view(config.num_attention_heads, -1, rank)
            tensors[name.replace("kv_b", "k_b")] = heads[:, :nope_dim].mT
            tensors[name.replace("kv_b", "v_b")] = heads[:, nope_dim:]
    return values, _named(MODEL_ARCH.DEEPSEEK2, config, tensors)


def glm4moe(config, published):
    values = _biased_values(config) | {
        Keys.Attention.KEY_LENGTH: config.head_dim,
        Keys.Attention.VALUE_LENGTH: config.head_dim,
        Keys.Rope.DIMENSION_COUNT: int(config.head_dim * config.rope_parameters["partial_rotary_factor"]),
    }
    return values, _named(MODEL_ARCH.GLM4_MOE, config, _stacked(published))


def gemma4(config, published):
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    slides, rope = [kind == "sliding_attention" for kind in config.layer_types], config.rope_parameters
    full, sliding = layers[-1].head_dim, layers[slides.index(True)].head_dim
    values = {
        Keys.LLM.BLOCK_COUNT: len(layers),
        Keys.LLM.CONTEXT_LENGTH: config.max_position_embeddings,
        Keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
        Keys.LLM.EMBD_LENGTH_PER_LAYER_INP: 0,
        Keys.LLM.FEED_FORWARD_LENGTH: config.intermediate_size,
        Keys.LLM.EXPERT_COUNT: config.num_experts,
        Keys.LLM.EXPERT_USED_COUNT: config.top_k_experts,
        Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: config.moe_intermediate_size,
        Keys.LLM.FINAL_LOGIT_SOFTCAPPING: config.final_logit_softcapping,
        Keys.Attention.HEAD_COUNT: config.num_attention_heads,
        Keys.Attention.HEAD_COUNT_KV: [layer.num_key_value_heads for layer in layers],
        Keys.Attention.LAYERNORM_RMS_EPS: config.rms_norm_eps,
        Keys.Attention.SHARED_KV_LAYERS: 0,
        Keys.Attention.SLIDING_WINDOW: config.sliding_window,
        Keys.Attention.SLIDING_WINDOW_PATTERN: slides,
        **dict.fromkeys((Keys.Attention.KEY_LENGTH, Keys.Attention.VALUE_LENGTH, Keys.Rope.DIMENSION_COUNT), full),
        **dict.fromkeys((Keys.Attention.KEY_LENGTH_SWA, Keys.Attention.VALUE_LENGTH_SWA), sliding),
        Keys.Rope.DIMENSION_COUNT_SWA: sliding,
        Keys.Rope.FREQ_BASE: rope["full_attention"]["rope_theta"],
        Keys.Rope.FREQ_BASE_SWA: rope["sliding_attention"]["rope_theta"],
    }
    rotates = torch.arange(full // 2) < full // 2 * rope["full_attention"]["partial_rotary_factor"]
    tensors = {"rope_freqs.weight": torch.where(rotates, 1.0, 1e30)}
    for name, tensor in published.items():
        name = re.sub(r"model\.layers(\.\d+)\.router\.scale", r"blk\1.ffn_gate_inp.scale", name)
        name = re.sub(r"model\.layers(\.\d+)\.router\.per_expert_scale", r"blk\1.ffn_down_exps.scale", name)
        tensors[name if name.endswith((".weight", ".scale")) else f"{name}.weight"] = tensor
    return values, _named(MODEL_ARCH.GEMMA4, config, tensors)


def _renamed(name, rules):
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


_QWEN4EXP = (
    (r"^model\.hyper_connection_mixer\.", "output_hc_"),
    (r"^model\.layers(\.\d+)\.attn_hyper_connection\.", r"blk\1.hc_attn_"),
    (r"^model\.layers(\.\d+)\.mlp_hyper_connection\.", r"blk\1.hc_ffn_"),
    (r"(output_hc|hc_attn|hc_ffn)_hc_norm", r"\1_norm"),
    (r"input_mix_weight_", ""),
    (r"block_inject_weight", "inject"),
    (r"^model\.layers(\.\d+)\.ple\.(\w+?)(_proj)?\.", r"blk\1.ple_\2."),
    (r"^model\.layers(\.\d+)\.self_attn\.indexer\.([qk])_(?:layer)?", r"blk\1.indexer.\2_"),
)


_MERGED = (
    ("attn_qkv", "attn_gate", "attn_qkv_gate"),
    ("ssm_beta", "ssm_alpha", "ssm_beta_alpha"),
    ("hc_attn_down", "hc_attn_inject", "hc_attn_down_inject"),
    ("hc_ffn_down", "hc_ffn_inject", "hc_ffn_down_inject"),
)


def merge_projections(tensors):
    """Concatenates projections that read the same input, as later qwen4exp files do."""
    for first, second, both in _MERGED:
        for name in [name for name in tensors if f".{first}." in name]:
            tensors[name.replace(first, both)] = torch.cat(
                [tensors.pop(name), tensors.pop(name.replace(first, second))]
            )


def qwen4exp(config, published):
    ratios = [config.indexer_compress_ratio * (kind != "linear_attention") for kind in config.layer_types]
    values = values_of(config) | {
        "{arch}.hyper_connection.count": config.hc_count,
        "{arch}.hyper_connection.low_rank": config.hc_lowrank,
        "{arch}.attention.indexer.head_count": config.indexer_n_heads,
        "{arch}.attention.indexer.key_length": config.indexer_head_dim,
        "{arch}.attention.indexer.top_k": config.indexer_budget,
        "{arch}.attention.compress_ratios": ratios,
    }
    tensors, shards = {}, {}
    for name, tensor in _stacked(published).items():
        if ".shard_" in name:
            shards[int(name.split("_")[-1].removesuffix(".weight"))] = tensor
        elif ".ple_embedding." in name:
            values["{arch}.ple." + name.split(".")[-1].replace("ngram_heads", "head")] = tensor.numpy().astype("uint64")
        elif "index_qk" in name:
            tensors[name.replace("index_qk", "q")] = tensor[: -config.indexer_head_dim]
            tensors[name.replace("index_qk", "k")] = tensor[-config.indexer_head_dim :]
        else:
            tensors |= {name: tensor.float() + 1} if ".ple.norm_" in name else hybrid_tensor(name, tensor, config)
    if shards:
        tensors["per_layer_token_embd.weight"] = torch.cat([shards[index] for index in sorted(shards)])
        values |= {
            "{arch}.ple.layers": [layer - 1 for layer in config.ple_layer_ids],
            "{arch}.ple.ngram_size": config.ngram_size,
            "{arch}.ple.heads_per_ngram": config.heads_per_ngram,
            "{arch}.ple.conv_kernel": config.ple_conv_kernel_size,
            "{arch}.ple.eos_token_id": config.eos_token_id,
            Keys.LLM.EMBD_LENGTH_PER_LAYER_INP: shards[0].shape[1],
        }
    tensors = {_renamed(name, _QWEN4EXP): tensor for name, tensor in tensors.items()}
    return values, _named(MODEL_ARCH.QWEN35MOE, config, tensors)


_DEEPSEEK4 = (
    (r"^model\.layers", "blk"),
    (r"^model\.embed_tokens", "token_embd"),
    (r"^model\.norm", "output_norm"),
    (r"^model\.hc_head\.", "output_"),
    (r"^head", "output"),
    (r"attn\.indexer\.compressor\.w?", "indexer_compressor_"),
    (r"attn\.compressor\.w?", "attn_compressor_"),
    (r"attn\.indexer\.wq_b", "indexer.attn_q_b"),
    (r"attn\.indexer\.weights_proj", "indexer.proj"),
    (r"attn\.attn_sink", "attn_sinks"),
    (r"attn\.q_norm", "attn_q_a_norm"),
    (r"attn\.norm", "attn_kv_a_norm"),
    (r"attn\.wo", "attn_output"),
    (r"attn\.w", "attn_"),
    (r"ffn\.gate\.bias", "exp_probs_b.bias"),
    (r"ffn\.gate\.tid2eid", "ffn_gate_tid2eid"),
    (r"ffn\.gate", "ffn_gate_inp"),
    *((rf"ffn\.experts\.w{n}", f"ffn_{part}_exps") for n, part in enumerate(("gate", "down", "up"), 1)),
    *((rf"ffn\.shared_experts\.w{n}", f"ffn_{part}_shexp") for n, part in enumerate(("gate", "down", "up"), 1)),
    (r"(?<!\.weight)(?<!\.bias)$", ".weight"),
)


def deepseek4(config, published):
    rope, layers = config.rope_parameters["compress"], config.num_hidden_layers
    values = values_of(config, rope | {"rope_theta": config.rope_theta}) | {
        Keys.Attention.KEY_LENGTH: config.head_dim,
        Keys.Attention.VALUE_LENGTH: config.head_dim,
        Keys.Attention.Q_LORA_RANK: config.q_lora_rank,
        Keys.Attention.SLIDING_WINDOW: config.sliding_window,
        Keys.Rope.DIMENSION_COUNT: config.qk_rope_head_dim,
        Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: config.moe_intermediate_size,
        Keys.LLM.EXPERT_SHARED_COUNT: 1,
        Keys.LLM.EXPERT_WEIGHTS_SCALE: config.routed_scaling_factor,
        Keys.LLM.EXPERT_WEIGHTS_NORM: True,
        Keys.LLM.EXPERT_GATING_FUNC: 4,
        Keys.LLM.SWIGLU_CLAMP_EXP: [config.swiglu_limit] * layers,
        Keys.LLM.SWIGLU_CLAMP_SHEXP: [config.swiglu_limit] * layers,
        Keys.Attention.Indexer.HEAD_COUNT: config.index_n_heads,
        Keys.Attention.Indexer.KEY_LENGTH: config.index_head_dim,
        Keys.Attention.Indexer.TOP_K: config.index_topk,
        "{arch}.attention.output_group_count": config.o_groups,
        "{arch}.attention.output_lora_rank": config.o_lora_rank,
        # As in the published config, the list has an entry for an MTP block that the file may not have.
        "{arch}.attention.compress_ratios": [*(config.compress_rates.get(kind, 0) for kind in config.layer_types), 0],
        "{arch}.attention.compress_rope_freq_base": float(config.compress_rope_theta),
        "{arch}.hyper_connection.count": config.hc_mult,
        "{arch}.hyper_connection.sinkhorn_iterations": config.hc_sinkhorn_iters,
        "{arch}.hyper_connection.epsilon": config.hc_eps,
        "{arch}.hash_layer_count": config.mlp_layer_types.count("hash_moe"),
    }
    return values, {_renamed(name, _DEEPSEEK4): tensor for name, tensor in _stacked(published).items()}


CONVERTERS = {  # each function is named after its GGUF architecture
    "deepseek_v3": deepseek2,
    "glm4_moe_lite": deepseek2,
    "glm4_moe": glm4moe,
    "gemma4_text": gemma4,
    "qwen4_exp_text": qwen4exp,
    "deepseek_v4": deepseek4,
}
