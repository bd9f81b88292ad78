"""Sharded models against transformers, and against one rank."""

import pytest
from gguf import GGMLQuantizationType as Type
from transformers import AutoTokenizer

from stoker import LLM, Sampling
from stoker.models import FAMILIES
from tests.support.models.checkpoints import plain_nvfp4, quantise, save_tiny
from tests.support.models.gguf_files import convert
from tests.support.models.quantised import SCHEMES, quantise_model
from tests.support.oracles.recording import recording
from tests.support.oracles.transformers_oracle import (
    assert_as_close_as_bf16,
    assert_within_rounding,
    random_prompts,
    scored,
)

pytestmark = pytest.mark.usefixtures("forked")
slow = pytest.mark.slow

PROMPTS = random_prompts(150, 33, 1)
EVERY_EXPERT = {"num_experts_per_tok": 8}
OVERRIDES = {"deepseek_v4": {"o_groups": 4}}  # so that four ranks can share the model
# Other families have the layers of these.
SAME_LAYERS = {"gemma4", "kimi_k2", "kimi_k25", "qwen3_5_moe_text", "qwen4_exp"}
SAME_LAYERS |= {"idefics3", "qwen3", "qwen3_5", "qwen3_5_text"}
ON_A_GPU = "qwen3_5_moe", "gpt_oss", "deepseek_v3", "deepseek_v4"


@recording()
def answers(model, prompts=PROMPTS, tokens=12, **options):
    """Returns answers whose steps include chunked prefill, mixed batches and decode."""
    with LLM(model, **{"device": "cpu", "max_step_tokens": 100, "max_running_requests": 3} | options) as llm:
        return llm.generate(prompts, scored(tokens))


def check_against_one_rank(model, ranks, limit, **options):
    """Checks a model that transformers cannot read. Tokens must use every expert and key, so no choice can flip."""
    for alone, sharded in zip(answers(model, **options), answers(model, tp_size=ranks, **options), strict=True):
        assert_within_rounding(alone, sharded, limit)


@slow
@pytest.mark.parametrize(
    ("device", "family", "ranks"),
    [("cpu", family, ranks) for family in FAMILIES if family not in SAME_LAYERS for ranks in (2, 4)]
    + [pytest.param("cuda", family, 2, marks=pytest.mark.gpu) for family in ON_A_GPU],
)
def test_each_family_matches_transformers(tmp_path, device, family, ranks):
    model = save_tiny(tmp_path, family, **OVERRIDES.get(family, {}))
    options = {"device": device, "moe_backend": "offload" if ranks == 2 else "hybrid", "moe_cache_size": 6}
    assert_as_close_as_bf16(model, PROMPTS, answers(model, tp_size=ranks, **options))


@pytest.mark.parametrize(("ranks", "table"), [(2, "pinned"), pytest.param(4, "disk", marks=slow)])
def test_flash_next_with_fp8_kv_matches_transformers(tmp_path, device, ranks, table):
    """FP8 rounds keys and values more coarsely than BF16 does."""
    options = {"device": device, "kv_cache_dtype": "fp8", "ple_backend": table}
    model = save_tiny(tmp_path, "qwen4_exp_text")
    assert_as_close_as_bf16(model, PROMPTS, answers(model, tp_size=ranks, **options), times=3)


@slow
@pytest.mark.parametrize(
    ("family", "ranks", "overrides"),
    [
        ("qwen3_next", 2, {"attention_bias": True, "tie_word_embeddings": True, "vocab_size": 300}),
        ("deepseek_v3", 4, {"q_lora_rank": None}),
        (
            "mixtral",
            3,
            {"hidden_size": 24, "intermediate_size": 56, "num_attention_heads": 3, "num_key_value_heads": 1},
        ),
    ],
    ids=["biases", "plain_latent", "odd_sizes"],
)
def test_biases_plain_latents_and_odd_sizes_match_transformers(tmp_path, family, ranks, overrides):
    model = save_tiny(tmp_path, family, **overrides)
    assert_as_close_as_bf16(model, PROMPTS, answers(model, tp_size=ranks))


@slow
@pytest.mark.parametrize("backend", ["resident", "offload", "hybrid", "cpu"])
def test_experts_with_fewer_blocks_than_ranks_are_divided_between_expert_groups(tmp_path, device, backend):
    """An expert's width of 64 is two NVFP4 blocks. A rank's one head of 16 is half a block of the output projection."""
    packed, expanded = quantise(save_tiny(tmp_path, "qwen3_5_moe_text"), plain_nvfp4)
    outputs = answers(packed, device=device, tp_size=4, moe_backend=backend, moe_cache_size=5)
    assert_as_close_as_bf16(expanded, PROMPTS, outputs)


@pytest.fixture(scope="module")
def without_ties(tmp_path_factory):
    """Tokens use every expert. An expert's width is three blocks of 128, which two ranks cannot split evenly."""
    shape = {"num_hidden_layers": 2, "num_experts": 2, "moe_intermediate_size": 384}
    return save_tiny(tmp_path_factory.mktemp("model"), "qwen3_moe", **shape)


@slow
@pytest.mark.parametrize("name", ["fp8_block", "ct_fp8_channel", "ds_fp4", "ct_int4", "awq", "gptq", "gptq_ordered"])
def test_each_safetensors_scheme_matches_transformers(without_ties, tmp_path, name):
    packed, expanded = quantise_model(without_ties, tmp_path, SCHEMES[name])
    assert_as_close_as_bf16(expanded, PROMPTS[1:], answers(packed, PROMPTS[1:], tp_size=2))


@slow
@pytest.mark.parametrize(
    ("family", "ranks", "limit"), [("qwen3_5_moe_text", 2, 0.4), ("qwen3_5_moe_text", 4, 0.4), ("granitemoe", 4, 0.03)]
)
def test_a_gguf_with_its_own_order_of_heads_matches_one_rank(tmp_path, family, ranks, limit):
    """A DeltaNet magnifies rounding at a few positions, in transformers too."""
    [path] = convert(save_tiny(tmp_path, family, **EVERY_EXPERT)).write(tmp_path / "m.gguf", lambda name: Type.Q8_0)
    check_against_one_rank(path, ranks, limit)


@slow
@pytest.mark.parametrize("fmt", ["q4_k", "q6_k", "iq3_s"])
def test_formats_with_blocks_of_256_match_one_rank(tmp_path, fmt):
    shape = {"hidden_size": 256, "moe_intermediate_size": 768, "num_hidden_layers": 2}
    model = save_tiny(tmp_path, "qwen3_moe", **shape | EVERY_EXPERT)
    check_against_one_rank(model, 2, 0.06, random_weights=True, random_format=fmt)


@slow
def test_granite_matches_transformers(granite):
    prompt = "The Eiffel Tower, which was finished in 1889, stands beside the Seine. The capital of France is"
    outputs = [output for ranks in (2, 4) for output in answers(granite, [prompt], 3, tp_size=ranks)]
    assert all("Paris" in output.text for output in outputs) and outputs[0].token_ids[0] == outputs[1].token_ids[0]
    assert_as_close_as_bf16(granite, [AutoTokenizer.from_pretrained(granite).encode(prompt)] * 2, outputs)


def test_followers_continue_from_the_token_that_rank_0_sampled(without_ties):
    with LLM(without_ties, device="cpu", tp_size=2) as llm:
        sampling = scored(20, temperature=2, seed=1, logit_bias={5: 4})
        outputs = llm.generate(PROMPTS[1:], sampling)
        assert llm.generate(PROMPTS[1:2], Sampling(max_tokens=20, temperature=0))[0].token_ids != outputs[0].token_ids
    assert_as_close_as_bf16(without_ties, PROMPTS[1:], outputs)


def test_every_rank_resizes_its_cache_and_no_bit_changes(tmp_path, device):
    shape = {"num_experts": 16, "num_hidden_layers": 6, "moe_intermediate_size": 64, "max_position_embeddings": 2048}
    model = save_tiny(tmp_path, "qwen3_moe", **shape)
    options = {"device": device, "tp_size": 2, "num_tokens": 2048, "max_running_requests": 1, "kv_host_memory": 0}
    prompts = random_prompts(5, 2000, 6)
    with LLM(model, moe_backend="resident", **options) as llm:
        expected = [llm.generate([prompt], scored(12)) for prompt in prompts]
    fixed = {"moe_cache_rate": 0.6} if device == "cuda" else {}  # or a GPU's cache would hold every expert
    with LLM(model, moe_backend="offload", **options | fixed) as llm:
        outputs, slots = [], []
        for prompt in prompts[:2]:
            outputs.append(llm.generate([prompt], scored(12)))
            slots.append(llm.gpu_memory()["expert_slots"])
        lowered = llm.set_gpu_memory(llm.gpu_memory()["used_bytes"] - 1)
        assert [*outputs, llm.generate(prompts[2:], scored(12))] == expected
    assert lowered["expert_slots"] < slots[1] and (fixed or slots[1] < slots[0])
