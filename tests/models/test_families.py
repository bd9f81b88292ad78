import pytest

from stoker import LLM
from stoker.models import FAMILIES
from tests.support import checkpoints
from tests.support.checkpoints import QWEN3_30B, plain_nvfp4, quantise, save_tiny
from tests.support.oracle import assert_as_close_as_bf16, random_prompts, scored

BACKENDS = ["resident", "offload", "hybrid", "cpu"]


def check(ours, theirs, device, vocab_size=256, oracle_device="cpu", **options):
    """Prefill in chunks, mixed batches and decode, all against one pass of transformers."""
    prompts = random_prompts(150, 33, 1, vocab_size=vocab_size)
    with LLM(ours, device=device, max_step_tokens=100, max_running_requests=3, **options) as llm:
        outputs = llm.generate(prompts, scored(24))
    assert_as_close_as_bf16(theirs, prompts, outputs, oracle_device)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(tmp_path, device, family, backend):
    check(save_tiny(tmp_path, family), tmp_path, device, moe_backend=backend, moe_cache_size=6)


@pytest.mark.parametrize("dialect", ["modelopt_nvfp4", "compressed_tensors_nvfp4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_in_nvfp4_as_its_makers_write_it(tmp_path, family, dialect):
    check(*quantise(save_tiny(tmp_path, family), getattr(checkpoints, dialect)), "cpu")


@pytest.mark.parametrize("backend", BACKENDS)
def test_nvfp4_in_each_backend(tmp_path, device, backend):
    check(*quantise(save_tiny(tmp_path, "qwen3_moe"), plain_nvfp4), device, moe_backend=backend, moe_cache_size=6)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_moe", {"attention_bias": True, "norm_topk_prob": False, "tie_word_embeddings": True}),
        ("qwen3_moe", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}}),
        ("mixtral", {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 3, "num_key_value_heads": 1}),
    ],
    ids=["biases", "yarn", "odd_sizes"],
)
def test_variants(tmp_path, device, family, overrides):
    check(save_tiny(tmp_path, family, **overrides), tmp_path, device)


@pytest.mark.gpu
def test_two_layers_of_qwen3_30b_match_transformers(tmp_path):
    folder = save_tiny(tmp_path, "qwen3_moe", "cuda", **QWEN3_30B, num_hidden_layers=2)
    packed, expanded = quantise(folder, plain_nvfp4, ("embed_tokens", "lm_head", "gate.weight", "self_attn"), "cuda")
    for backend in ("offload", "hybrid"):
        check(packed, expanded, "cuda", QWEN3_30B["vocab_size"], "cuda", moe_backend=backend, moe_cache_rate=0.25)
