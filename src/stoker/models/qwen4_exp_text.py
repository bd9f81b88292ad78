"""Qwen3.8-Flash-Next: Qwen3.5's blocks over four residual streams, with sparse attention and a table of n-grams."""

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.layers.attention import Attention
from stoker.layers.decoder import Decoder, Mixer, layer_kinds, require
from stoker.layers.delta_net import DeltaNet
from stoker.layers.ngram_embedding import NgramEmbedding
from stoker.layers.ngram_table import NgramTable
from stoker.layers.streams import GatedMix, StreamsLayer
from stoker.models.qwen3_next import moe_with_shared


def rename(name: str, config: Config) -> list[str]:
    """In FP8, the table's shards have one scale between them."""
    table, _, key = name.rpartition(".")
    if table.endswith(".ngram_embedding") and key == "weight_scale":
        return [name, *(f"{table}.shard_{index}.{key}" for index in range(config.split_ngram_parts))]
    return [name]


def build(config: Config, weights: Weights) -> Decoder:
    require(config, hidden_act="silu")
    kinds = layer_kinds(config, "linear_attention", "indexed_attention")
    if "indexed_attention" in kinds and not config.indexer_budget:
        raise StokerError("The config has attention layers but no indexer_budget.")
    root = "model.language_model" if weights.source.has("model.language_model.embed_tokens") else "model"
    tables: list[NgramTable] = []

    def mixer(module: str, index: int) -> Mixer:
        if kinds[index] == "linear_attention":
            return DeltaNet(weights, f"{module}.linear_attn", config)
        return Attention(
            weights, f"{module}.self_attn", config, qk_norm="head", norm_offset=1, gated=True, indexed=True
        )

    def layer(module: str, index: int) -> StreamsLayer:
        ngrams = None
        if index + 1 in config.ple_layer_ids:
            ngrams = NgramEmbedding(weights, f"{module}.ple", config, len(tables))
            tables.append(ngrams.table)
        return StreamsLayer(
            GatedMix(weights, f"{module}.attn_hyper_connection", config),
            mixer(module, index),
            GatedMix(weights, f"{module}.mlp_hyper_connection", config),
            moe_with_shared(weights, f"{module}.mlp", config, config.norm_topk_prob),
            ngrams,
        )

    last = GatedMix(weights, f"{root}.hyper_connection_mixer", config, writes=False)
    model = Decoder(weights, config, layer, lambda kernels, x: last(kernels, x)[0], root=root, streams=config.hc_count)
    model.ngram_tables = tables
    return model
