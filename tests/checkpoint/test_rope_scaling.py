"""RoPE scaling by flag, against transformers with the same scaling written into the config."""

import json
import shutil

import pytest

from stoker import LLM, StokerError
from stoker.hardware.device import Device
from stoker.options import Options
from stoker.planning.describe import describe
from tests.support.models.checkpoints import QWEN3_30B, YARN, save_tiny, tiny_config
from tests.support.models.gguf_files import convert
from tests.support.oracles.recording import recording
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, random_prompts, scored

QWEN_FLAGS = {"rope_scaling": "yarn", "rope_scale": 4, "yarn_orig_ctx": 32768}


def described(folder, family, overrides, **options):
    tiny_config(family, **overrides).save_pretrained(folder)
    return describe(str(folder), Options(random_weights=True, **options), Device("cpu"))


@pytest.mark.parametrize(
    ("family", "as_gguf", "options", "rope"),
    [
        ("qwen3_moe", False, QWEN_FLAGS | {"yarn_orig_ctx": 48}, YARN | {"original_max_position_embeddings": 48}),
        ("qwen3_moe", True, {"rope_scaling": "linear", "rope_scale": 2.5}, {"rope_type": "linear", "factor": 2.5}),
        (
            "qwen3_next",
            True,
            {"rope_scaling": "yarn", "rope_scale": 4},
            YARN | {"original_max_position_embeddings": 64},
        ),
        ("deepseek_v3", False, {"rope_scale": 16}, {"factor": 16.0}),
    ],
    ids=["yarn", "linear", "part_of_a_head", "a_larger_factor"],
)
@recording()
def test_a_prompt_beyond_the_models_context_matches_transformers(tmp_path, family, as_gguf, options, rope):
    folder = save_tiny(tmp_path / "stored", family, max_position_embeddings=64)
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"] |= rope
    edited = shutil.copytree(folder, tmp_path / "edited")
    (edited / "config.json").write_text(json.dumps(config))
    prompts = random_prompts(140)
    with LLM(convert(folder).write(tmp_path / "m.gguf")[0] if as_gguf else folder, device="cpu", **options) as llm:
        assert_as_close_as_bf16(edited, prompts, llm.generate(prompts, scored(4)))


def test_qwens_published_flags_give_its_published_context_and_another_fingerprint(tmp_path):
    plain, scaled = (described(tmp_path, "qwen3_moe", QWEN3_30B, **options) for options in ({}, QWEN_FLAGS))
    assert (plain.model.max_positions, scaled.model.max_positions) == (40960, 131072)
    other = described(tmp_path, "qwen3_moe", QWEN3_30B, **QWEN_FLAGS | {"yarn_orig_ctx": "40k"})
    assert "rope" not in plain.identity.inputs and scaled.identity.inputs["rope"] != other.identity.inputs["rope"]


def test_flags_that_repeat_the_config_keep_its_fingerprint_and_none_removes_its_scaling(tmp_path):
    own, repeated, removed = (
        described(tmp_path, "qwen3_moe", {"rope_scaling": YARN}, **options)
        for options in ({}, QWEN_FLAGS | {"yarn_orig_ctx": 128}, {"rope_scaling": "none"})
    )
    assert repeated.identity == own.identity
    assert (removed.identity.inputs["rope"]["rope_type"], removed.model.max_positions) == ("default", 128)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("qwen3_moe", {"rope_scale": 4}, "need --rope-scaling yarn or linear"),
        ("qwen3_moe", {"rope_scaling": "yarn"}, "needs --rope-scale"),
        ("qwen3_moe", QWEN_FLAGS | {"rope_scaling": "linear"}, "is for --rope-scaling yarn"),
        ("qwen3_moe", QWEN_FLAGS | {"rope_scale": 0.25}, "from 1 to 128"),
        ("qwen3_moe", QWEN_FLAGS | {"rope_scale": float("nan")}, "from 1 to 128"),
        ("gemma4_text", QWEN_FLAGS, "differ in their RoPE"),
        ("deepseek_v4", QWEN_FLAGS, "differ in their RoPE"),
    ],
)
def test_flags_that_cannot_be_followed_are_refused(tmp_path, family, options, message):
    with pytest.raises(StokerError, match=message):
        described(tmp_path, family, {}, **options)
