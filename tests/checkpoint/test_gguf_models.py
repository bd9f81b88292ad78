from pathlib import Path

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from stoker import LLM, Sampling, StokerError
from stoker.checkpoint.gguf.header import read_header
from stoker.hardware.device import Device
from stoker.options import Options
from stoker.planning.describe import describe
from tests.support.backends import without_amx
from tests.support.models.checkpoints import save_tiny
from tests.support.models.gguf_conversion import ARCHITECTURES
from tests.support.models.gguf_files import convert
from tests.support.oracles.recording import recording
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, random_prompts, scored

# copy it before use: a config modifies it
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
HYBRIDS = ("qwen3_next", "qwen3_5_moe_text")


def mixed(name):
    return (Type.F32, Type.F16, Type.BF16)[sum(name.encode()) % 3]


def outputs_of(model, prompts, **options):
    with LLM(model, device="cpu", **options) as llm:
        return llm.generate(prompts, scored(8))


@without_amx()
def answer(model, **options):
    return [(each.token_ids, each.logprobs) for each in outputs_of(model, random_prompts(20), **options)]


@recording()
def check(contents, folder):
    [path] = contents.write(folder / "model.gguf", mixed)
    prompts = random_prompts(100, 9)
    assert_as_close_as_bf16(folder, prompts, outputs_of(path, prompts))


@pytest.mark.parametrize("fused", [False, True], ids=["apart", "fused"])
@pytest.mark.parametrize("family", ARCHITECTURES)
def test_each_family_in_mixed_types_matches_transformers(tmp_path, family, fused):
    contents = convert(save_tiny(tmp_path, family))
    if fused:
        contents.fuse_gate_and_up()
    check(contents, tmp_path)


# hybrid models' decay rates are rounded again
@pytest.mark.parametrize("family", sorted(set(ARCHITECTURES) - set(HYBRIDS)))
def test_each_family_in_bf16_matches_its_safetensors_bitwise(tmp_path, family):
    [path] = convert(save_tiny(tmp_path, family)).write(tmp_path / "model.gguf")
    assert answer(path) == answer(tmp_path)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("granitemoe", {"attention_bias": True, "tie_word_embeddings": False}),
        ("qwen3_moe", {"rope_scaling": dict(YARN), "tie_word_embeddings": True}),
        ("mixtral", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("qwen3_next", {"rope_scaling": dict(YARN), "partial_rotary_factor": 0.5}),
        ("qwen3_5_moe_text", {"linear_num_value_heads": 6, "layer_types": None, "num_hidden_layers": 4}),
    ],
    ids=["biases", "yarn_tied", "linear", "partial_yarn", "three_values_to_a_key"],
)
def test_config_variants_match_transformers(tmp_path, family, overrides):
    check(convert(save_tiny(tmp_path, family, **overrides)), tmp_path)


@pytest.mark.parametrize(
    ("family", "kind", "key"),
    [
        ("qwen3_next", "linear_attention", "recurrent_layers"),
        ("gpt_oss", "sliding_attention", "sliding_window_pattern"),
    ],
)
def test_per_layer_flags_override_the_layer_period(tmp_path, family, kind, key):
    contents = convert(save_tiny(tmp_path, family, layer_types=["full_attention", kind, kind]))
    contents.values[f"{{arch}}.attention.{key}"] = [False, True, True]
    check(contents, tmp_path)


def test_the_yarn_truncate_key_is_applied(tmp_path):
    contents = convert(save_tiny(tmp_path, "gpt_oss", rope_parameters=YARN | {"truncate": True}))
    [silent] = contents.write(tmp_path / "silent.gguf")
    contents.values["{arch}.rope.scaling.yarn_truncate"] = True
    assert answer(contents.write(tmp_path / "m.gguf")[0]) == answer(tmp_path) != answer(silent)


def test_early_qwen3_next_files_with_a_fused_projection_load(tmp_path):
    contents = convert(save_tiny(tmp_path, "qwen3_next"))
    published = load_file(tmp_path / "model.safetensors")
    for layer in (0, 2):
        del contents.tensors[f"blk.{layer}.attn_qkv.weight"], contents.tensors[f"blk.{layer}.attn_gate.weight"]
        fused = published[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
        contents.tensors[f"blk.{layer}.ssm_in.weight"] = fused
    check(contents, tmp_path)


def test_an_mtp_block_is_ignored(tmp_path):
    contents = convert(save_tiny(tmp_path, "qwen3_5_moe_text"))
    [plain] = contents.write(tmp_path / "plain.gguf")
    contents.add_drafting_block()
    assert answer(contents.write(tmp_path / "m.gguf")[0]) == answer(plain)


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_model_opens_from_any_of_its_parts(tiny_model, tmp_path, small_first_shard):
    parts = convert(tiny_model).write(tmp_path / "m.gguf", split_max_tensors=15, small_first_shard=small_first_shard)
    assert len(parts) == 3 + small_first_shard
    assert answer(parts[0]) == answer(parts[-1]) == answer(tiny_model)


def test_split_parts_may_be_upper_case_symlinks(tiny_model, tmp_path):
    for index, part in enumerate(convert(tiny_model).write(tmp_path / "m.gguf", split_max_tensors=20)):
        link = tmp_path / f"My {part.name.upper()}"
        link.symlink_to(part.rename(tmp_path / f"blob{index}"))
    assert answer(link) == answer(tiny_model)


def test_norms_keep_their_float32_values(tiny_model, tmp_path):
    contents = convert(tiny_model)
    contents.tensors["output_norm.weight"] = norm = torch.rand(128)
    [path] = contents.write(tmp_path / "m.gguf")
    source = describe(str(path), Options(), Device("cpu")).weights.source
    assert torch.equal(source.vector("model.norm.weight", 128), norm)


def test_the_file_is_not_mapped(tiny_model, tmp_path):
    [path] = convert(tiny_model).write(tmp_path / "m.gguf")
    with LLM(path, device="cpu"):
        assert str(path) not in Path("/proc/self/maps").read_text()


def test_random_weights_take_the_types_of_a_file_and_not_its_values(tiny_model, tmp_path):
    [path] = convert(tiny_model).write(tmp_path / "m.gguf", lambda name: Type.Q4_0 if "down" in name else Type.Q8_0)
    real, random = (describe(str(path), Options(random_weights=each), Device("cpu")).weights for each in (False, True))
    assert (random.dense_bytes, random.expert_bytes) == (real.dense_bytes, real.expert_bytes)
    assert answer(path, random_weights=True) != answer(path)


def test_a_file_without_a_vocabulary_takes_token_ids(tiny_model, tmp_path):
    contents = convert(tiny_model)
    contents.values = {key: value for key, value in contents.values.items() if not key.startswith("tokenizer")}
    contents.values["{arch}.vocab_size"] = 256
    with LLM(contents.write(tmp_path / "m.gguf")[0], device="cpu") as llm:
        assert len(llm.generate([[1, 2]], Sampling(max_tokens=3))[0].token_ids) == 3
        with pytest.raises(StokerError, match=r"m\.gguf has no vocabulary"):
            llm.generate(["Hello"])


@pytest.mark.parametrize("alignment", [None, 256])
def test_the_header_matches_the_gguf_packages_reader(tmp_path, alignment):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "any")
    if alignment:
        writer.add_custom_alignment(alignment)
    samples = {"UINT": 200, "INT": -100, "FLOAT": 0.1, "BOOL": True, "STRING": "größe\n\0"}
    for kind in set(gguf.GGUFValueType) - {gguf.GGUFValueType.ARRAY}:
        value = samples[kind.name.rstrip("0123456789")]
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"many.{kind.name}", [value] * 3, gguf.GGUFValueType.ARRAY, kind)
    for type_, (_, block_bytes) in gguf.GGML_QUANT_SIZES.items():
        writer.add_tensor(type_.name, torch.zeros(3, 5, 7 * block_bytes, dtype=torch.uint8).numpy(), raw_dtype=type_)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    ours, theirs = read_header(tmp_path / "m.gguf"), gguf.GGUFReader(tmp_path / "m.gguf")
    assert ours.values == {key: each.contents() for key, each in theirs.fields.items() if not key.startswith("GGUF.")}
    assert [(each.name, each.type, each.shape, each.offset, each.end) for each in ours.tensors] == [
        (each.name, each.tensor_type, tuple(each.shape[::-1]), each.data_offset, each.data_offset + each.n_bytes)
        for each in theirs.tensors
    ]


def test_an_ollama_blob_is_told_by_its_first_bytes(tiny_model, tmp_path):
    [path] = convert(tiny_model).write(tmp_path / "model.gguf")
    assert answer(path.rename(tmp_path / f"sha256-{64 * 'a'}")) == answer(tiny_model)


def test_fused_queries_keys_and_values_match_their_safetensors_bitwise(tmp_path):
    """Granite's rows are also reordered for RoPE."""
    contents = convert(save_tiny(tmp_path, "granitemoe", attention_bias=True))
    for name in [name for name in contents.tensors if ".attn_q." in name]:
        parts = [contents.tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        contents.tensors[name.replace("attn_q", "attn_qkv")] = torch.cat(parts)
    assert answer(contents.write(tmp_path / "model.gguf")[0]) == answer(tmp_path)
