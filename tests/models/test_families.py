import functools
import json

import pytest

from stoker import LLM, StokerError
from stoker.hardware.device import Device
from stoker.models import FAMILIES
from stoker.options import Options
from stoker.planning.describe import describe
from tests.support.models import checkpoints
from tests.support.models.checkpoints import (
    DENSE_FAMILIES,
    GPT_OSS_20B,
    LARGE_FAMILIES,
    LLAMA_3_ROPE,
    LLAMA_8B,
    QWEN3_5_35B,
    QWEN3_30B,
    plain_nvfp4,
    quantise,
    save_tiny,
    tiny_config,
)
from tests.support.oracles.recording import recording
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, random_prompts, scored

BACKENDS = ["resident", "offload", "hybrid", "cpu"]


@recording()
def check(model, reference_model, device, vocab_size=256, oracle_device="cpu", times=2, **options):
    """Compares chunked prefill, mixed batches and decode with one forward pass of transformers."""
    prompts = random_prompts(150, 33, 1, vocab_size=vocab_size)
    with LLM(model, device=device, max_step_tokens=100, max_running_requests=3, **options) as llm:
        outputs = llm.generate(prompts, scored(24))
    assert_as_close_as_bf16(reference_model, prompts, outputs, oracle_device, times=times)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Saves one checkpoint per family, so that the backends share it and the oracle loads it once."""
    return functools.cache(lambda family: save_tiny(tmp_path_factory.mktemp(family), family))


@pytest.mark.parametrize(
    ("family", "backend"),
    [(family, backend) for family in FAMILIES for backend in (["auto"] if family in DENSE_FAMILIES else BACKENDS)],
)
def test_each_family_matches_transformers(saved, device, family, backend):
    check(saved(family), saved(family), device, moe_backend=backend, moe_cache_size=6)


@pytest.mark.parametrize("scheme", ["modelopt_nvfp4", "compressed_tensors_nvfp4"])
@pytest.mark.parametrize(
    "family", ["granitemoe", "mixtral", "olmoe", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "glm4_moe", "llama"]
)
def test_each_family_matches_transformers_in_published_nvfp4_schemes(tmp_path, family, scheme):
    check(*quantise(save_tiny(tmp_path, family), getattr(checkpoints, scheme)), "cpu")


@pytest.mark.parametrize("backend", BACKENDS)
def test_nvfp4_in_each_backend(tmp_path, device, backend):
    check(*quantise(save_tiny(tmp_path, "qwen3_moe"), plain_nvfp4), device, moe_backend=backend, moe_cache_size=6)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_moe", {"attention_bias": True, "norm_topk_prob": False, "tie_word_embeddings": True}),
        ("qwen3_moe", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}}),
        ("mixtral", {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 3, "num_key_value_heads": 1}),
        ("mixtral", {"sliding_window": 20}),
        ("llama", {"rope_scaling": LLAMA_3_ROPE, "tie_word_embeddings": True, "attention_bias": True, "head_dim": 64}),
        ("qwen3_next", {"attention_bias": True, "norm_topk_prob": False, "linear_conv_kernel_dim": 2}),
        ("qwen3_5_moe", {"tie_word_embeddings": True, "linear_num_value_heads": 6}),
        (
            "deepseek_v3",
            {"q_lora_rank": None, "rope_interleave": False, "n_shared_experts": 2, "norm_topk_prob": False},
        ),
        ("gemma4_text", {"attention_k_eq_v": False, "final_logit_softcapping": None}),
        ("qwen4_exp_text", {"ple_layer_ids": [1, 3], "ngram_size": 2, "hc_count": 3, "output_gate_type": "silu"}),
    ],
    ids=[
        "biases",
        "yarn",
        "odd_sizes",
        "only_windows",
        "llama_3",
        "gates_with_biases",
        "tied_with_vision",
        "plain_latent",
        "own_values",
        "two_tables",
    ],
)
def test_config_variants_match_transformers(tmp_path, device, family, overrides):
    check(save_tiny(tmp_path, family, **overrides), tmp_path, device)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("deepseek_v4", {"n_routed_experts": 2, "sliding_window": 4, "index_topk": 3, "compress_rate_hca": 16}),
        ("qwen4_exp_text", {"num_experts": 2, "indexer_budget": 8}),
        ("gemma4_text", {"num_experts": 2}),
    ],
    ids=["compressed", "sparse", "scaled"],
)
def test_no_worse_than_bf16_with_narrow_windows_and_selections(tmp_path, device, family, overrides):
    """With wide windows, one key too many or too few would hide in the rounding."""
    check(save_tiny(tmp_path, family, **overrides), tmp_path, device, times=1)


def test_gpt_oss_clamps_its_activations(tmp_path):
    check(save_tiny(tmp_path, "gpt_oss", swiglu_limit=0.7), tmp_path, "cpu")


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("qwen3_next", {"linear_key_head_dim": 48}, "key heads of 48"),
        ("qwen3_5_moe", {"linear_num_value_heads": 3}, "3 value heads"),
        ("qwen3_5_moe", {"vocab_size": 0}, "vocab_size is 0"),
        ("qwen3_next", {"layer_types": ["sliding_attention"] * 3}, "layer_types must be"),
        ("qwen3_next", {"partial_rotary_factor": 0.02}, "rotates 1 of"),
        ("gpt_oss", {"sliding_window": 0}, "sliding_window is 0"),
        ("gpt_oss", {"sliding_window": None}, "no sliding_window"),
        ("deepseek_v3", {"n_group": 3}, "of 3 groups"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("qwen3", {"use_sliding_window": True}, "sliding_window"),
        ("idefics3", {"model_type": "mistral"}, "model_type to 'mistral'"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("glm4_moe_lite", {"kv_lora_rank": 1024}, "keeps 1024"),
        ("deepseek_v4", {"compress_rate_csa": 3}, "compresses by 3"),
        ("gemma4", {"hidden_size_per_layer_input": 16}, "hidden_size_per_layer_input"),
    ],
)
def test_unsupported_variants_are_refused(tmp_path, family, overrides, message):
    tiny_config(family, **overrides).save_pretrained(tmp_path)
    with pytest.raises(StokerError, match=message):
        LLM(tmp_path, device="cpu", random_weights=True)


def test_end_tokens_come_from_the_outer_config_and_the_text_config(tmp_path):
    config = tiny_config("qwen3_5_moe", eos_token_id=7).to_dict() | {"eos_token_id": 9}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert describe(str(tmp_path), Options(random_weights=True), Device("cpu")).tokenizer.end_ids == {7, 9}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("qwen3_5_moe_text", QWEN3_5_35B | {"layer_types": ["linear_attention", "full_attention"], "num_experts": 32}),
        ("gpt_oss", GPT_OSS_20B | {"num_local_experts": 8}),
        ("llama", LLAMA_8B),
        *LARGE_FAMILIES.items(),
    ],
    ids=["qwen3_5", "gpt_oss", "llama", *LARGE_FAMILIES],
)
def test_both_kinds_of_layer_match_transformers_at_real_shapes(tmp_path, family, shape):
    folder = save_tiny(tmp_path, family, "cuda", **shape | {"num_hidden_layers": 2, "vocab_size": 4096})
    check(folder, folder, "cuda", 4096, "cuda", moe_backend="offload", moe_cache_rate=0.5)


@pytest.mark.gpu
def test_two_layers_of_qwen3_30b_match_transformers(tmp_path):
    folder = save_tiny(tmp_path, "qwen3_moe", "cuda", **QWEN3_30B, num_hidden_layers=2)
    packed, expanded = quantise(folder, plain_nvfp4, ("embed_tokens", "lm_head", "gate.weight", "self_attn"), "cuda")
    for backend in ("offload", "hybrid"):
        check(packed, expanded, "cuda", QWEN3_30B["vocab_size"], "cuda", moe_backend=backend, moe_cache_rate=0.25)
