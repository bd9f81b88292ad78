"""Refuses a GGUF file that has an unread key which might change the arithmetic.

Forks of llama.cpp extend an architecture with keys of their own, and keep its name and tensors. Such a file would load
and answer wrongly, so an unknown key is refused unless it can only be descriptive.
"""

import math
import re
from collections.abc import Mapping, Sequence

from gguf import MODEL_ARCH_NAMES, ExpertGatingFuncType

from stoker.checkpoint.config import Config
from stoker.checkpoint.gguf.metadata import Metadata
from stoker.checkpoint.quantisation import WEIGHT_TRANSFORM
from stoker.errors import StokerError

# Prefixes that describe the file and its origin. Keys of another architecture are ignored, as llama.cpp does.
_DESCRIPTIVE = {"general", "tokenizer", "split", "quantize", "imatrix", "training", *MODEL_ARCH_NAMES.values()}
# Keys that are safe to ignore, without the architecture's prefix.
_HARMLESS = re.compile(
    r"""
    # Sizes and layouts that the tensors' names and shapes are checked for.
    vocab_size | embedding_length_(out|per_layer_input) | (expert_|expert_shared_)?feed_forward_length
    | expert_(shared|used)_count | leading_dense_block_count | full_attention_interval | moe_every_n_layers
    | interleave_moe_layer_step | attention\.(head_count_kv|(key|value)_length(_mla|_swa)?|(q|kv)_lora_rank)
    # How an n-gram table was made. The file also lists the results, which we read.
    | ple\.(seed|vocab_base|vocab_divisor|row_count|row_dimension)
    # For images, audio, embeddings and drafted tokens. For text, every section of M-RoPE has the same position.
    | (vision|audio|mm|mtp|nextn|dspark)[._].+ | .+_token_id | rope\.dimension_sections | rope\.mrope_\w+
    | n_deepstack_layers | pooling_type
    # Without effect unless another key asks for it. `rope_scaling` checks those of a scaling that is in use.
    | attention\.(layer_norm_epsilon|temperature_length) | rope\.scaling\.(original_context_length|finetuned|yarn_\w+)
    """,
    re.VERBOSE,
)
_SOFTMAX_OF_CHOSEN = 3  # an expert_gating_func that equals a softmax over all experts, renormalised


def refuse_unused_keys(metadata: Metadata, config: Config) -> None:
    """Call this once the model is built, when every key that it needs has been read."""
    neutral, architecture = _neutral_values(config), metadata.architecture
    for key, value in metadata.values.items():
        prefix, _, name = key.partition(".")
        if key in metadata.read_keys:
            continue
        if prefix == architecture:
            is_harmless = _HARMLESS.fullmatch(name) or _is_among(value, neutral.get(name, ()))
        else:
            is_harmless = (prefix in _DESCRIPTIVE or isinstance(value, str)) and not WEIGHT_TRANSFORM.search(key)
        if not is_harmless:
            raise StokerError(
                f"{metadata.path} sets {key} to {value!r:.40}, which Stoker does not apply, so the answers could be "
                "wrong. Pick another GGUF file. If the key is only a note, `gguf-new-metadata` can remove it."
            )


def _neutral_values(config: Config) -> Mapping[str, Sequence[object]]:
    """Returns the values at which each key changes nothing for this family. For most keys, 0 means unset."""
    renormalises = bool(getattr(config, "norm_topk_prob", True))
    is_gemma = config.model_type == "gemma4_text"
    attention = "max_alibi_bias", "clamp_kqv", "shared_kv_layers", "temperature_scale"
    scales = "logit_scale", "embedding_scale", "residual_scale", "expert_weights_scale"
    return {
        **{f"attention.{name}": [0] for name in attention},
        **{f"{stage}_logit_softcapping": [0] for stage in ("attn", "router", "final")},
        **dict.fromkeys((*scales, "rope.scale_linear", "expert_group_count", "expert_group_used_count"), (0, 1)),
        **dict.fromkeys(("swiglu_clamp_exp", "swiglu_clamp_shexp"), (getattr(config, "swiglu_limit", 0),)),
        "attention.causal": [True],
        "attention.scale": [0, 1 if is_gemma else config.head_dim**-0.5],
        "attention.sliding_window": [0, config.max_position_embeddings],
        "expert_gating_func": [0, ExpertGatingFuncType.SOFTMAX, *[_SOFTMAX_OF_CHOSEN] * renormalises],
        "expert_weights_norm": [renormalises],
        "hidden_activation": ["gelu_pytorch_tanh", "geglu"] if is_gemma else ["silu", "swiglu"],
        "rope.scaling.attn_factor": [1],
        "ssm.dt_b_c_rms": [False],
        "tensor_data_layout": ["Meta AI original pth"],
        "use_parallel_residual": [False],
    }


def _is_among(value: object, allowed: Sequence[object]) -> bool:
    """Whether the value, or each layer's value in a list, is allowed. Real numbers are compared as float32."""
    if isinstance(value, list):
        return all(_is_among(item, allowed) for item in value)
    if isinstance(value, float):
        return any(isinstance(one, int | float) and math.isclose(value, one, rel_tol=1e-6) for one in allowed)
    return value in allowed
