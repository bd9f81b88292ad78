"""GGUF files of the large families. tests/llama_cpp checks our test converters, except for qwen4exp and deepseek4,
which llama.cpp cannot load.
"""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from stoker import LLM, StokerError
from stoker.hardware.device import Device
from stoker.options import Options
from stoker.planning.describe import describe
from tests.support.backends import without_amx
from tests.support.models.checkpoints import YARN, save_tiny
from tests.support.models.gguf_files import convert, random_blocks
from tests.support.models.gguf_large_families import CONVERTERS, merge_projections
from tests.support.oracles.recording import recording
from tests.support.oracles.transformers_oracle import (
    assert_as_close_as_bf16,
    assert_within_rounding,
    random_prompts,
    scored,
)

PROMPTS = random_prompts(140)  # longer than every sliding window, sparse budget and compressed block
TABLE = "per_layer_token_embd.weight"
GEMMA_ROPE = {
    "full_attention": {"rope_type": "proportional", "rope_theta": 5e4, "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}

    def folder_of(family):
        if family not in folders:
            folders[family] = save_tiny(tmp_path_factory.mktemp(family), family)
        return folders[family]

    return folder_of


def outputs_of(model, **options):
    with LLM(model, device="cpu", **options) as llm:
        return llm.generate(PROMPTS, scored(3))


@without_amx()
def answer(model, **options):
    [output] = outputs_of(model, **options)
    return output.prompt_logprobs, output.logprobs


def described(path, **options):
    return describe(str(path), Options(**options), Device("cpu"))


@pytest.mark.parametrize("family", CONVERTERS)
@recording()
def test_each_family_in_mixed_types_matches_transformers(saved, tmp_path, family):
    types = Type.F32, Type.F16, Type.BF16
    [path] = convert(saved(family)).write(tmp_path / "m.gguf", lambda name: types[sum(name.encode()) % 3])
    assert_as_close_as_bf16(saved(family), PROMPTS, outputs_of(path))


@pytest.mark.parametrize(
    ("family", "overrides", "variant"),
    [
        ("deepseek_v3", {"rope_scaling": YARN | {"mscale": 0.5, "mscale_all_dim": 0.5}}, {"early": True}),
        ("deepseek_v3", {"q_lora_rank": None, "n_shared_experts": 2, "norm_topk_prob": False}, {}),
        ("glm4_moe", {"use_qk_norm": False, "partial_rotary_factor": 1.0, "first_k_dense_replace": 0}, {}),
        ("gemma4_text", {"attention_k_eq_v": False, "rope_parameters": GEMMA_ROPE}, {}),
        ("deepseek_v4", {"rope_theta": 500.0, "compress_rope_theta": 7e3, "hc_sinkhorn_iters": 2}, {}),
    ],
    ids=["early_kv_b", "whole_queries", "plain_glm", "gemma_with_values", "other_v4_constants"],
)
def test_variants_match_their_safetensors_bitwise(tmp_path, family, overrides, variant):
    contents = convert(save_tiny(tmp_path, family, **overrides), **variant)
    wide = {name for name, tensor in contents.tensors.items() if tensor.dtype == torch.float32}
    [path] = contents.write(tmp_path / "m.gguf", lambda name: Type.F32 if name in wide else Type.BF16)
    assert answer(path) == answer(tmp_path)


def test_a_quantised_table_gives_the_same_rows_pinned_and_on_disk(tmp_path):
    contents = convert(save_tiny(tmp_path, "qwen4_exp_text", ple_embed_dim=640))  # rows of 160, as published
    blocks = random_blocks(Type.IQ4_NL, *contents.tensors[TABLE].shape)
    contents.tensors[TABLE] = torch.from_numpy(gguf.dequantize(blocks, Type.IQ4_NL))
    expected = answer(contents.write(tmp_path / "expanded.gguf")[0])
    contents.tensors[TABLE] = blocks
    [path] = contents.write(tmp_path / "m.gguf", lambda name: Type.IQ4_NL if name == TABLE else Type.BF16)
    assert answer(path, ple_backend="pinned") == expected
    assert answer(path, ple_backend="disk") == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "expert_type", "every_key"),
    [("qwen4_exp_text", Type.Q5_1, {"indexer_budget": 256}), ("deepseek_v4", Type.MXFP4, {"index_topk": 64})],
    ids=["qwen4_exp_text", "deepseek_v4"],
)
def test_a_quantised_file_matches_its_dequantised_copy(tmp_path, family, expert_type, every_key):
    """Every token uses every expert and every key, so rounding cannot flip a choice between the two runs."""

    def type_of(name):
        return expert_type if "_exps" in name else Type.Q8_0

    contents = convert(save_tiny(tmp_path, family, num_experts_per_tok=8, **every_key))
    [packed] = contents.write(tmp_path / "packed.gguf", type_of)
    for tensor in gguf.GGUFReader(packed).tensors:
        if tensor.tensor_type != Type.I32:
            contents.tensors[tensor.name] = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
    [expanded] = contents.write(tmp_path / "expanded.gguf", lambda name: Type.F32)
    assert_within_rounding(*outputs_of(packed), *outputs_of(expanded), 0.1)


def test_flash_next_loads_merged_projections(saved, tmp_path):
    contents = convert(saved("qwen4_exp_text"))
    [apart] = contents.write(tmp_path / "apart.gguf")
    merge_projections(contents.tensors)
    assert answer(contents.write(tmp_path / "merged.gguf")[0]) == answer(apart)
    contents.tensors["blk.0.ssm_beta_alpha.weight"] = torch.ones(9, 128)
    with pytest.raises(StokerError, match=r"ssm_beta_alpha.weight is \[9, 128\], but the metadata needs \[8, 128\]"):
        described(contents.write(tmp_path / "long.gguf")[0])


def test_flash_next_without_compress_ratios_gets_the_published_one(saved, tmp_path):
    contents = convert(saved("qwen4_exp_text"))
    expected = answer(contents.write(tmp_path / "stated.gguf")[0])
    contents.values["{arch}.attention.compress_ratios"] = [0, 0, 0]
    assert answer(contents.write(tmp_path / "zeros.gguf")[0]) == expected


def test_ngram_head_sizes_come_from_the_file(saved, tmp_path):
    contents, sizes = convert(saved("qwen4_exp_text")), [5, 7, 6, 10]
    contents.values |= {"{arch}.ple.head_vocab_sizes": sizes, "{arch}.ple.head_offsets": [0, 5, 12, 18]}
    [table] = described(contents.write(tmp_path / "m.gguf")[0]).model.ngram_tables
    rows = table.rows_for(torch.randint(256, (500,)).tolist())
    assert [len(set(head)) for head in rows.T] == sizes


def test_a_compressors_position_biases_may_be_quantised(saved, tmp_path):
    contents = convert(saved("deepseek_v4"))
    blocks = contents.tensors["blk.1.attn_compressor_ape.weight"] = random_blocks(Type.Q8_0, 4, 128)
    [path] = contents.write(tmp_path / "m.gguf", lambda name: Type.Q8_0 if "ape" in name else Type.BF16)
    found = described(path).weights.source.vector("model.layers.1.attn.compressor.ape", 4, 128)
    assert torch.equal(found, torch.from_numpy(gguf.dequantize(blocks, Type.Q8_0)))


@pytest.mark.parametrize("family", ["glm4_moe_lite", "glm4_moe", "qwen4_exp_text", "deepseek_v4"])
def test_an_mtp_block_is_ignored(saved, tmp_path, family):
    contents = convert(saved(family))
    contents.add_drafting_block()
    with_block, without = described(contents.write(tmp_path / "m.gguf")[0]), described(saved(family))
    assert len(with_block.weights.expert_layers) == len(without.weights.expert_layers)


def test_deepseek_v4_keeps_its_last_layer_if_the_announced_mtp_block_is_absent(saved, tmp_path):
    contents = convert(saved("deepseek_v4"))
    contents.values["{arch}.nextn_predict_layers"] = 1
    assert len(described(contents.write(tmp_path / "m.gguf")[0]).weights.expert_layers) == 3


def test_glm_flash_loads_without_a_gating_function_key(saved, tmp_path):
    contents = convert(saved("glm4_moe_lite"))
    del contents.values["{arch}.expert_gating_func"]
    assert len(described(contents.write(tmp_path / "m.gguf")[0]).weights.expert_layers) == 2


@pytest.mark.parametrize("family", CONVERTERS)
def test_a_file_on_the_hub_is_sized_from_its_header(saved, hub, family):
    [path] = convert(saved(family)).write(hub.folder / "m-BF16.gguf")
    remote, local = described("owner/model:BF16"), described(path)
    assert remote.needs_download
    assert remote.weights.shapes == local.weights.shapes == described(path, random_weights=True).weights.shapes


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("deepseek_v3", {"expert_gating_func": 1}, "expert_gating_func is 1"),
        ("deepseek_v3", {"blk.1.exp_probs_b.bias": None, "blk.2.exp_probs_b.bias": None}, "as in DeepSeek-V2"),
        ("deepseek_v3", {"attention.temperature_scale": 0.5}, "temperature_scale is 0.5"),
        ("deepseek_v3", {"blk.0.attn_k_b.weight": torch.ones(4, 32, 64)}, r"attn_k_b.weight is \[4, 32, 64\]"),
        ("glm4_moe", {"rope.scaling.factor": 2.0, "rope.scaling.yarn_log_multiplier": 0.1}, "yarn_log_multiplier"),
        ("gemma4_text", {"attention.shared_kv_layers": 1}, "shared_kv_layers is 1"),
        ("gemma4_text", {"embedding_length_per_layer_input": 32}, "per_layer_input is 32"),
        ("gemma4_text", {"attention.head_count_kv": [2, 0, 1]}, "a layer of 0"),
        ("gemma4_text", {"attention.sliding_window_pattern": [True] * 3}, "the last layer slides"),
        ("gemma4_text", {"rope.dimension_count_swa": 16}, "dimension_count_swa is 16"),
        ("gemma4_text", {"rope.scaling.factor": 8.0}, "'linear' RoPE scaling"),
        ("gemma4_text", {"rope_freqs.weight": None}, "no tensor rope_freqs"),
        ("gemma4_text", {"rope_freqs.weight": torch.linspace(1, 8, 32)}, "rope_freqs.weight does more"),
        ("qwen4_exp_text", {"attention.compress_ratios": [4, 0, 4]}, "one size of block"),
        ("qwen4_exp_text", {TABLE: None}, "from another file"),
        ("qwen4_exp_text", {"ple.layers": [0, 2]}, "must name one layer"),
        ("qwen4_exp_text", {"ple.head_offsets": [0, 1, 2, 3]}, "end to end"),
        ("qwen4_exp_text", {"ple.layer_multipliers": np.full(3, 2**63, np.uint64)}, "must be 3 integers below"),
        ("qwen4_exp_text", {TABLE: torch.ones(500, 32)}, r"per_layer_token_embd.weight is \[500, 32\]"),
        ("deepseek_v4", {"expert_gating_func": 1}, "expert_gating_func is 1"),
        ("deepseek_v4", {"attention.compress_ratios": [0, 4, 64]}, "compress_ratios has 64"),
        ("deepseek_v4", {"swiglu_clamp_shexp": [7.0] * 3}, "one positive limit"),
        ("deepseek_v4", {"blk.0.ffn_gate_tid2eid.weight": torch.full((256, 2), 8)}, "impossible values"),
    ],
)
def test_unsupported_variants_are_refused(saved, tmp_path, family, changes, message):
    contents = convert(saved(family))
    for key, value in changes.items():
        if value is None:
            del contents.tensors[key]
        elif key in contents.tensors:
            contents.tensors[key] = value
        else:
            contents.values[f"{{arch}}.{key}"] = value
    [path] = contents.write(tmp_path / "m.gguf")
    with pytest.raises(StokerError, match=message) as error:
        LLM(path, device="cpu")
    assert str(path) in str(error.value)
