"""A GGUF key that changes the arithmetic is applied or refused, and a missing one never gets a made-up value."""

import copy
import functools
import json
import re
import shutil

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import Keys

from stoker import LLM, StokerError
from stoker.checkpoint import identity
from stoker.hardware.device import Device
from stoker.options import Options
from stoker.planning.describe import describe
from stoker.state.offload.codec import fingerprint
from tests.support.backends import without_amx
from tests.support.models.checkpoints import save_tiny
from tests.support.models.gguf_files import convert
from tests.support.oracles.transformers_oracle import random_prompts, scored

GROUPS = {"{arch}.expert_group_count": None, "{arch}.expert_group_used_count": None}
# The fingerprints that Stoker 0.1.0 gave each family's tiny GGUF file, with "ab" in place of the file's digest.
FIRST_FINGERPRINTS = {
    "gpt_oss": "d60b02261f6ede2586cfb65ade6db12a",
    "granitemoe": "177ef2332091ea6a0c40c8dbb6bbda84",
    "mixtral": "177ef2332091ea6a0c40c8dbb6bbda84",
    "olmoe": "177ef2332091ea6a0c40c8dbb6bbda84",
    "qwen3_moe": "46d8176121dac3860c9201b33c522df7",
    "qwen3_next": "abaedeb0676a940cd12e8ec7a7856179",
    "qwen3_5_moe_text": "abaedeb0676a940cd12e8ec7a7856179",
    "deepseek_v3": "24c5e1335ea2459dcab55204619cce13",
    "glm4_moe_lite": "24c5e1335ea2459dcab55204619cce13",
    "glm4_moe": "46d8176121dac3860c9201b33c522df7",
    "gemma4_text": "b81ff1d32f9dd5cc99beeeeec124c94f",
    "qwen4_exp_text": "32aaeb355187d0639ff3c2806b3040ef",
    "deepseek_v4": "4a1167832589ab9cdc31e29967f5efec",
}


def published(theta, scale, factor, beta_fast, **sizes):
    yarn = {"rope_type": "yarn", "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
    rope = yarn | {"rope_theta": theta, "factor": factor, "beta_fast": beta_fast}
    return {"rope_scaling": rope, "routed_scaling_factor": scale, "norm_topk_prob": True} | sizes


# Tiny models with the constants of the published configs.
DEEPSEEK_V3 = published(1e4, 2.5, 40.0, 32.0, n_routed_experts=256, n_group=8, topk_group=4, num_experts_per_tok=8)
KIMI_K2 = published(5e4, 2.827, 32.0, 1.0, n_group=1, topk_group=1)
KIMI_K25 = {"{arch}.expert_weights_scale": 2.827, "{arch}.rope.freq_base": 5e4, "{arch}.rope.scaling.factor": 64.0}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return functools.cache(lambda family: convert(save_tiny(tmp_path_factory.mktemp(family), family)))


@pytest.fixture
def written(converted, tmp_path):
    """Writes a family's GGUF file with some keys changed. A value of None removes the key."""

    def write(family, changes):
        contents = copy.copy(converted(family) if isinstance(family, str) else family)
        contents.values = {key: value for key, value in (contents.values | changes).items() if value is not None}
        wide = {name for name, tensor in contents.tensors.items() if tensor.dtype == torch.float32}
        return contents.write(tmp_path / "m.gguf", lambda name: Type.F32 if name in wide else Type.BF16)[0]

    return write


@pytest.fixture
def fingerprint_of(monkeypatch):
    monkeypatch.setattr(identity, "_file_digest", lambda version: "ab")

    def find(path, **options):
        model = described(path, **options)
        return fingerprint(model.identity.digested(), model.model.state_layout).hex()

    return find


def described(path, **options):
    return describe(str(path), Options(**options), Device("cpu"))


@without_amx()
def answer(model):
    with LLM(model, device="cpu") as llm:
        [output] = llm.generate(random_prompts(60), scored(2))
    return output.prompt_logprobs, output.logprobs


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3_5_moe_text", "prism.hadamard.version", 1),
        ("qwen3_moe", "prism.hadamard.transform", "normalized-sylvester-walsh-hadamard"),
        ("qwen3_moe", "prism.hadamard.weight_names", ["output.weight"]),
        ("qwen3_moe", "quantize.rotation", "quarot"),
        ("qwen3_moe", "acme.channel_scales", [0.5, 2.0]),
        ("qwen3_moe", "{arch}.attention.something_new", 3),
        ("qwen3_moe", Keys.Attention.CAUSAL, False),
        ("qwen3_moe", Keys.Attention.MAX_ALIBI_BIAS, 8.0),
        ("qwen3_moe", Keys.Attention.SCALE, 0.5),
        ("qwen3_moe", Keys.LLM.ATTN_LOGIT_SOFTCAPPING, 50.0),
        ("qwen3_moe", Keys.LLM.FINAL_LOGIT_SOFTCAPPING, 30.0),
        ("qwen3_moe", Keys.LLM.EMBEDDING_SCALE, 12.0),
        ("qwen3_moe", Keys.LLM.EXPERT_WEIGHTS_SCALE, 2.5),
        ("qwen3_moe", Keys.LLM.EXPERT_WEIGHTS_NORM, False),
        ("qwen3_moe", Keys.LLM.EXPERT_GATING_FUNC, 2),
        ("qwen3_moe", Keys.LLM.EXPERT_GROUP_COUNT, 4),
        ("qwen3_moe", Keys.LLM.SWIGLU_CLAMP_EXP, [0.0, 7.0, 0.0]),
        ("qwen3_moe", Keys.Rope.SCALING_ATTN_FACTOR, 1.2),
        ("qwen3_moe", Keys.Rope.SCALING_ALPHA, 1000.0),
        ("qwen3_moe", "{arch}.rope.scale_linear", 4.0),
        ("qwen3_moe", "{arch}.hidden_activation", "gelu"),
        ("olmoe", Keys.Attention.CLAMP_KQV, 8.0),
        ("mixtral", Keys.Attention.SLIDING_WINDOW, 16),
        ("deepseek_v4", "{arch}.attention.kv_source_layers", [0, 0, 1]),
    ],
)
def test_a_key_that_we_do_not_apply_is_refused(written, family, key, value):
    with pytest.raises(StokerError, match=rf"m\.gguf sets \S*{re.escape(key.removeprefix('{arch}'))} to "):
        described(written(family, {key: value}))


def test_descriptive_keys_and_neutral_values_change_nothing(written):
    expected = answer(written("qwen3_moe", {}))
    notes = {
        "general.quantized_by": "Unsloth",
        "general.tags": ["transformers", "moe"],
        "general.sampling.top_k": 20,
        "general.base_model.count": 1,
        "quantize.imatrix.file": "imatrix_unsloth.gguf",
        "quantize.imatrix.entries_count": 384,
        "imatrix.chunk_count": 80,
        "split.tensors.count": 30,
        "mradermacher.quantize_version": "2",
        "tokenizer.ggml.padding_token_id": 0,
        "{arch}.vision.block_count": 27,
        Keys.Attention.CAUSAL: True,
        Keys.Attention.SCALE: 64**-0.5,
        Keys.Attention.SLIDING_WINDOW: 0,
        Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH: 0,
        Keys.LLM.EXPERT_GROUP_COUNT: 1,
        Keys.LLM.EXPERT_GATING_FUNC: 1,
        Keys.LLM.EXPERT_WEIGHTS_NORM: True,
        Keys.LLM.EXPERT_WEIGHTS_SCALE: 1.0,
        Keys.Rope.SCALING_FINETUNED: False,
        Keys.Rope.SCALING_ORIG_CTX_LEN: 32768,
    }
    assert answer(written("qwen3_moe", notes)) == expected


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gpt_oss", Keys.LLM.SWIGLU_CLAMP_EXP, [7.0] * 3),
        ("gemma4_text", Keys.Attention.SCALE, 1.0),
        ("qwen4_exp_text", "{arch}.ple.image_token_id", 9),
        ("deepseek_v4", Keys.LLM.EXPERT_GROUP_COUNT, 0),
    ],
)
def test_a_key_that_restates_the_familys_behaviour_is_accepted(written, family, key, value):
    assert described(written(family, {key: value})).weights.expert_layers


@pytest.mark.parametrize(
    ("family", "overrides", "missing"),
    [
        ("deepseek_v3", DEEPSEEK_V3 | {"moe_intermediate_size": 32}, GROUPS),
        ("deepseek_v3", KIMI_K2, GROUPS),  # the converter writes no yarn_beta_fast
        ("deepseek_v4", {}, {Keys.Rope.SCALING_TYPE: None}),
    ],
    ids=["deepseek_v3", "kimi_k2", "deepseek_v4"],
)
def test_implied_keys_match_safetensors_and_change_the_fingerprint(
    written, fingerprint_of, tmp_path, family, overrides, missing
):
    path = written(convert(save_tiny(tmp_path, family, **overrides)), missing)
    assert answer(path) == answer(tmp_path)
    assert fingerprint_of(path) != FIRST_FINGERPRINTS[family]


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("deepseek_v3", GROUPS, "expert_group_count"),
        ("deepseek_v3", {Keys.LLM.EXPERT_GROUP_USED_COUNT: None}, "expert_group_used_count"),
        ("deepseek_v3", KIMI_K25, "rope.scaling.yarn_beta_fast"),
        ("glm4_moe", {Keys.LLM.EXPERT_WEIGHTS_SCALE: None}, "expert_weights_scale"),
        ("glm4_moe", {Keys.Rope.DIMENSION_COUNT: None}, "rope.dimension_count"),
        ("qwen3_next", {Keys.Rope.DIMENSION_COUNT: None}, "rope.dimension_count"),
        ("mixtral", {Keys.Rope.FREQ_BASE: None}, "rope.freq_base"),
        ("gpt_oss", {Keys.Rope.SCALING_ORIG_CTX_LEN: None}, "rope.scaling.original_context_length"),
    ],
)
def test_a_missing_key_whose_value_we_cannot_know_is_refused(written, family, changes, named):
    with pytest.raises(StokerError, match=rf"it has no \S+\.{named}"):
        described(written(family, changes))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in FIRST_FINGERPRINTS),
        ("glm4_moe", GROUPS),
        ("olmoe", {Keys.Rope.FREQ_BASE: None}),
        ("deepseek_v3", KIMI_K25 | GROUPS | {Keys.Rope.SCALING_YARN_BETA_FAST: 32.0}),
    ],
)
def test_a_file_whose_arithmetic_is_unchanged_keeps_its_fingerprint(written, fingerprint_of, family, changes):
    assert fingerprint_of(written(family, changes)) == FIRST_FINGERPRINTS[family]


def test_random_weights_keep_their_fingerprint(written, fingerprint_of):
    assert fingerprint_of(written("qwen3_moe", {}), random_weights=True) == "2df91b69cfd2e9b1155aa6f82cc5b756"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hadamard_block_size": 128}, "hadamard_block_size"),
        ({"quantization_config": {"quant_method": "fp8", "online_rotations": ["down_proj"]}}, "online_rotations"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"dual_chunk_attention_config": {"chunk_size": 131072}}, "dual_chunk_attention_config"),
        ({"is_causal": False}, "is_causal"),
    ],
)
def test_an_unapplied_key_in_config_json_is_refused(tiny_model, tmp_path, changes, named):
    path = shutil.copytree(tiny_model, tmp_path / "model") / "config.json"
    harmless = json.loads(path.read_text()) | {"unsloth_fixed": True, "attn_logit_softcapping": None}
    path.write_text(json.dumps(harmless))
    described(path.parent)
    path.write_text(json.dumps(harmless | changes))
    with pytest.raises(StokerError, match=rf"config\.json .*{named}"):
        described(path.parent)
