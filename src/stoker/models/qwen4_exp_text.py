"""Qwen3.8-Flash-Next: Qwen3.5's blocks over four residual streams, with sparse attention and a table of n-grams."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.gguf.family import NGRAM_TABLE
from stoker.checkpoint.gguf.file import GgufFile
from stoker.checkpoint.gguf.metadata import Metadata
from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.layers.attention import Attention
from stoker.layers.decoder import Decoder, Mixer, layer_kinds, require
from stoker.layers.delta_net import DeltaNet
from stoker.layers.forward_context import ForwardContext
from stoker.layers.hyper_connections import GatedMix, HyperConnectionLayer
from stoker.layers.mtp import MTP_LAYER, MtpHead, MtpInput
from stoker.layers.ngram_embedding import NgramEmbedding
from stoker.layers.ngram_table import NgramTable
from stoker.models import qwen3_5_moe_text
from stoker.models.qwen3_next import moe_with_shared

_SPARSE = "indexed_attention", "qwen_sparse_attention"  # the second is its name in transformers 5.17
_PUBLISHED_COMPRESS_RATIO = 4
_GGUF_MIXES = {
    "model.hyper_connection_mixer": "output_hc",
    "mtp.hyper_connection_mixer": "nextn.hc_head",
    "attn_hyper_connection": "hc_attn",
    "mlp_hyper_connection": "hc_ffn",
}
_GGUF_PARTS = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
_GGUF_TENSORS = {
    **{f"{mix}.{part}": f"{stem}_{end}" for mix, stem in _GGUF_MIXES.items() for part, end in _GGUF_PARTS.items()},
    **{f"ple.{part}": f"ple_{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    "ple.key_proj": "ple_key",
    "ple.value_proj": "ple_value",
    "ple.ple_embedding.ngram_embedding": NGRAM_TABLE,
    "self_attn.indexer.q_proj": "indexer.q_proj",
    "self_attn.indexer.k_proj": "indexer.k_proj",
    "self_attn.indexer.q_layernorm": "indexer.q_norm",
    "self_attn.indexer.k_layernorm": "indexer.k_norm",
}


def _gguf_fields(metadata: Metadata) -> dict[str, Any]:
    fields = qwen3_5_moe_text.GGUF.fields(metadata)
    ratios = metadata.listed("attention.compress_ratios", int, metadata.layers)
    blocks = {ratio for ratio, kind in zip(ratios, fields["layer_types"], strict=True) if kind == "full_attention"}
    if not any(ratios):  # llama.cpp's converter writes zeros where a config has transformers' name for these layers
        blocks = {_PUBLISHED_COMPRESS_RATIO}
    if len(blocks) != 1 or min(blocks) < 1:
        raise metadata.invalid("attention.compress_ratios must give one size of block to all attention layers")
    return fields | {
        "output_gate_type": "sigmoid",  # the file has no key for it: the architecture decides
        "hc_count": metadata.size("hyper_connection.count"),
        "hc_lowrank": metadata.size("hyper_connection.low_rank"),
        "indexer_n_heads": metadata.size("attention.indexer.head_count"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": metadata.size("attention.indexer.key_length"),
        "indexer_budget": metadata.size("attention.indexer.top_k"),
        "indexer_compress_ratio": blocks.pop(),
    }


def _gguf_table_fields(file: GgufFile) -> dict[str, Any]:
    metadata, prefix = file.metadata, f"{file.metadata.architecture}.ple"
    if not (layers := metadata.array(f"{prefix}.layers", int, [])):
        return {}
    table = file.tensors.get(f"{NGRAM_TABLE}.weight")
    if table is None:
        raise metadata.invalid(f"it has no {NGRAM_TABLE}.weight, and we cannot take the n-gram table from another file")
    if len(layers) > 1:
        raise metadata.invalid(f"ple.layers must name one layer, whose table is the tensor {NGRAM_TABLE}.weight")
    length, heads = metadata.size("ple.ngram_size"), metadata.size("ple.heads_per_ngram")
    sizes, offsets = (metadata.array(f"{prefix}.head_{key}", int) for key in ("vocab_sizes", "offsets"))
    if offsets != [0, *accumulate(sizes[:-1])] or len(sizes) != (length - 1) * heads or min(sizes, default=0) < 1:
        raise metadata.invalid("ple.head_vocab_sizes and ple.head_offsets must lay every head's rows end to end")
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": len(sizes) * table.shape[-1],
        "ple_conv_kernel_size": metadata.size("ple.conv_kernel"),
        "eos_token_id": metadata.get(f"{prefix}.eos_token_id", int),
        "ngram_size": length,
        "heads_per_ngram": heads,
        "ngram_head_rows": sizes,
        "ngram_vocab_size_base": max(sizes),
        "make_ngram_vocab_size_divisible_by": max(1, table.shape[0]),  # however the file pads it
        "split_ngram_parts": 128,
    }


GGUF = replace(
    qwen3_5_moe_text.GGUF,
    architecture="qwen4exp",
    fields=_gguf_fields,
    tensor_fields=_gguf_table_fields,
    tensors={**qwen3_5_moe_text.GGUF.tensors, **_GGUF_TENSORS},
    conversions={
        **qwen3_5_moe_text.GGUF.conversions,
        **{kind: lambda stored: stored - 1 for kind in _GGUF_TENSORS.values() if "norm" in kind},
    },
    constants={"ple.ple_embedding.layer_multipliers": "ple.layer_multipliers"},
    merged={
        **qwen3_5_moe_text.GGUF.merged,
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        **{f"{mix}_down_inject": (f"{mix}_down", f"{mix}_inject") for mix in ("hc_attn", "hc_ffn")},
    },
)


def rename(name: str, config: Config) -> list[str]:
    """In FP8 checkpoints the n-gram table's shards share one scale, so it is given each shard's name too."""
    table, _, key = name.rpartition(".")
    if table.endswith(".ngram_embedding") and key == "weight_scale":
        return [name, *(f"{table}.shard_{index}.{key}" for index in range(config.split_ngram_parts))]
    return [name]


def build(config: Config, weights: Weights) -> Decoder:
    require(config, hidden_act="silu")
    kinds = layer_kinds(config, "linear_attention", *_SPARSE)
    if set(kinds) & set(_SPARSE) and not config.indexer_budget:
        raise StokerError("The config has attention layers but no indexer_budget.")
    root = "model.language_model" if weights.source.has("model.language_model.embed_tokens") else "model"
    tables: list[NgramTable] = []

    def mixer(module: str, index: int) -> Mixer:
        if kinds[index] == "linear_attention":
            return DeltaNet(weights, f"{module}.linear_attn", config)
        return _attention(config, weights, module)

    def layer(module: str, index: int) -> HyperConnectionLayer:
        ngrams = None
        if index + 1 in config.ple_layer_ids:
            ngrams = NgramEmbedding(weights, f"{module}.ple", config, len(tables))
            tables.append(ngrams.table)
        return _layer(config, weights, module, mixer(module, index), ngrams)

    last = GatedMix(weights, f"{root}.hyper_connection_mixer", config, writes_back=False)
    model = Decoder(weights, config, layer, lambda kernels, x: last(kernels, x)[0], root=root, streams=config.hc_count)
    model.ngram_tables = tables
    return model


def build_mtp(config: Config, weights: Weights, model: Decoder) -> MtpHead:
    attention = _attention(config, weights, MTP_LAYER, drafts=True)
    layer = _layer(config, weights, MTP_LAYER, attention, None)
    last = GatedMix(weights, "mtp.hyper_connection_mixer", config, writes_back=False)

    def store(ctx: ForwardContext, residual: Tensor, state: Sequence[Any]) -> None:
        attention.store(ctx, layer.mixer_mix(ctx.kernels, residual)[0], state)

    read_input = MtpInput(weights, config, norm_offset=1, streams=config.hc_count)
    return MtpHead(model, read_input, layer, store, lambda kernels, x: last(kernels, x)[0])


def _attention(config: Config, weights: Weights, layer: str, drafts: bool = False) -> Attention:
    module = f"{layer}.self_attn"
    return Attention(weights, module, config, qk_norm="head", norm_offset=1, gated=True, indexed=True, drafts=drafts)


def _layer(
    config: Config, weights: Weights, module: str, mixer: Mixer, ngrams: NgramEmbedding | None
) -> HyperConnectionLayer:
    return HyperConnectionLayer(
        GatedMix(weights, f"{module}.attn_hyper_connection", config),
        mixer,
        GatedMix(weights, f"{module}.mlp_hyper_connection", config),
        moe_with_shared(weights, f"{module}.mlp", config, config.norm_topk_prob),
        ngrams,
    )
