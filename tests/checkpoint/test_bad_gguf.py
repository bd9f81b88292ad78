import random
import struct

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from stoker import LLM, StokerError
from stoker.hardware.device import Device
from stoker.options import Options
from stoker.planning.describe import describe
from tests.support.models.checkpoints import save_tiny
from tests.support.models.gguf_files import convert

DOWN = "blk.1.ffn_down_exps.weight"


@pytest.fixture
def contents(tiny_model):
    return convert(tiny_model)


@pytest.fixture
def path(contents, tmp_path):
    return contents.write(tmp_path / "model.gguf")[0]


def refused(path, message, named=None):
    with pytest.raises(StokerError, match=message) as error:
        LLM(path, device="cpu")
    assert str(named or path) in str(error.value)
    assert "\n" not in str(error.value)


def overwrite(path, after, skip, code, value):
    data = bytearray(path.read_bytes())
    struct.pack_into(code, data, data.index(after.encode()) + len(after) + skip, value)
    path.write_bytes(data)


def test_a_missing_file_is_named(tmp_path):
    refused(tmp_path / "nowhere.gguf", "is missing")


def test_a_folder_of_gguf_files_suggests_one(path):
    refused(path.parent, "name the file", path)


@pytest.mark.parametrize(
    ("keep", "message"),
    [(0, "its header"), (20, "its header"), (2000, "tokenizer.ggml.tokens"), (-1, r"blk\.\d\.\w+\.weight ends at")],
)
def test_a_truncated_file_is_refused_with_where_it_ends(path, keep, message):
    path.write_bytes(path.read_bytes()[:keep])
    refused(path, f"truncated or damaged.*{message}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<!DOCTYPE html>", "is a web page"),
        ("tjgg", "not a GGUF file"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_file_that_is_not_gguf_is_refused(path, text, message):
    path.write_text(text)
    refused(path, message)


@pytest.mark.parametrize(
    ("after", "skip", "code", "value", "message"),
    [
        ("GGUF", 0, "<I", 1, "version 1"),
        ("GGUF", 4, "<Q", 2**60, "entries"),
        ("general.architecture", 0, "<I", 77, "general.architecture has the value type 77"),
        ("general.architecture", 4, "<Q", 2**60, "past general.architecture"),
        ("tokenizer.ggml.tokens", 8, "<Q", 2**40, "tokenizer.ggml.tokens claims"),
        (DOWN, 0, "<I", 9, f"{DOWN} has 9 dimensions"),
        (DOWN, 4, "<Q", 2**50, f"{DOWN} ends at"),
        (DOWN, 28, "<I", 99, f"{DOWN} has the tensor type 99, .* a fork of llama.cpp.* or upgrade Stoker.$"),
        (DOWN, 28, "<I", 31, f"{DOWN} has the tensor type Q4_0_4_4, which llama.cpp has removed"),
        (DOWN, 28, "<I", Type.Q4_K, f"{DOWN} are not whole Q4_K blocks"),
        (DOWN, 32, "<Q", 64, f"{DOWN} does not start"),
        (DOWN, 28, "<I", Type.Q8_0, f"where the Q8_0 tensor {DOWN} ends. .* fork of llama.cpp"),
    ],
)
def test_a_damaged_header_is_refused_with_the_field(path, after, skip, code, value, message):
    overwrite(path, after, skip, code, value)
    refused(path, message)


def test_random_damage_to_a_header_raises_only_stoker_errors(path):
    data, generator, refusals = path.read_bytes(), random.Random(0), 0
    with path.open("r+b", buffering=0) as file:
        for at in generator.sample(range(data.rindex(b".weight", 0, 10_000)), 300):
            file.seek(at)
            file.write(bytes([data[at] ^ generator.randrange(1, 256)]))
            try:
                describe(str(path), Options(), Device("cpu"))
            except StokerError:
                refusals += 1
            file.seek(at)
            file.write(data[at : at + 1])
    assert refusals > 150


@pytest.mark.parametrize("type_", [Type.TQ1_0, Type.TQ2_0], ids=lambda type_: type_.name)
@pytest.mark.parametrize("name", [DOWN, "token_embd.weight"])
def test_a_tensor_type_without_kernels_is_refused(contents, tmp_path, name, type_):
    contents.tensors[name] = torch.ones(*contents.tensors[name].shape[:-1], 256)
    [path] = contents.write(tmp_path / "m.gguf", lambda each: type_ if each == name else Type.F16)
    refused(path, f"{name} is {type_.name}")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"{arch}.expert_feed_forward_length": 64}, r"exps.weight is \[8, 128, 128\], but .* needs \[8, 64, 128\]"),
        ({"{arch}.expert_count": 2**31}, "ffn_down_exps.weight holds 8 experts"),
        ({"{arch}.expert_count": None}, "a qwen3moe model without experts, .* only llama, qwen3, qwen35"),
        ({"{arch}.vocab_size": 300}, r"token_embd.weight is \[256, 128\]"),
        ({"{arch}.block_count": 2**31}, r"no tensor blk\.3\."),
        ({"{arch}.block_count": 2}, r"blk\.2\.\S+ has no place"),
        ({"{arch}.block_count": None}, "no qwen3moe.block_count"),
        ({"general.type": "imatrix"}, "it is an importance matrix"),
        ({"{arch}.nextn_predict_layers": 3}, "nextn_predict_layers is 3"),
        ({"{arch}.rope.freq_base_swa": 5.0}, "freq_base_swa"),
        ({"{arch}.attention.head_count": 0}, "head_count is 0"),
        ({"{arch}.attention.head_count_kv": [2, 2, 1]}, "head_count_kv is list"),
        ({"{arch}.rope.freq_base": float("nan")}, "freq_base is nan"),
        ({"{arch}.rope.dimension_count": 32}, "dimension_count is 32"),
        ({"{arch}.rope.scaling.type": "longrope"}, "'longrope'"),
        ({"{arch}.rope.scaling.type": "yarn", "{arch}.rope.scaling.attn_factor": 2.0}, "attn_factor"),
        ({"tokenizer.ggml.pre": "tekken"}, "pre-tokenizer is 'tekken'"),
        ({"tokenizer.ggml.pre": None}, "no tokenizer.ggml.pre"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer model is 't5'"),
        ({"tokenizer.ggml.merges": ["x y"]}, "merges 'x' and 'y'"),
        ({"tokenizer.ggml.token_type": [1]}, "256 tokens but 1 token types"),
        ({"tokenizer.ggml.eos_token_id": 256}, "eos_token_id is 256"),
    ],
)
def test_invalid_or_unsupported_metadata_is_refused(contents, tmp_path, changes, message):
    contents.values = {key: value for key, value in (contents.values | changes).items() if value is not None}
    refused(contents.write(tmp_path / "m.gguf")[0], message)


@pytest.mark.parametrize(
    ("values", "tensors", "message"),
    [
        ({"{arch}.block_count": 2**31}, {}, r"no tensor blk\.3\."),
        ({"{arch}.attention.recurrent_layers": [True]}, {}, "recurrent_layers has 1 entries for 3 layers"),
        ({"{arch}.full_attention_interval": 3}, {}, r"no tensor blk\.1\.attn_qkv"),
        ({"{arch}.rope.dimension_count": 128}, {}, "dimension_count is 128"),
        ({"{arch}.ssm.inner_size": 128}, {}, r"attn_qkv.weight is \[192, 128\]"),
        ({}, {"blk.0.ssm_a": torch.ones(4)}, "blk.0.ssm_a holds impossible values"),
        ({}, {"blk.3.nextn.enorm.weight": torch.ones(128)}, "enorm.weight has no place"),
    ],
)
def test_a_hybrid_model_whose_keys_and_tensors_disagree_is_refused(tmp_path, values, tensors, message):
    contents = convert(save_tiny(tmp_path, "qwen3_5_moe_text"))
    contents.values |= values
    contents.tensors |= tensors
    refused(contents.write(tmp_path / "m.gguf")[0], message)


def test_an_unknown_architecture_is_refused_with_the_known_ones(contents, tmp_path):
    contents.architecture = "clip"
    refused(contents.write(tmp_path / "m.gguf")[0], "'clip', and we have .*llama, olmoe")


def test_a_file_of_only_an_mtp_head_is_told_so(contents, tmp_path):
    contents.add_drafting_block()
    contents.tensors = {name: each for name, each in contents.tensors.items() if name.startswith("blk.3.")}
    refused(contents.write(tmp_path / "m.gguf")[0], "holds only an MTP head")


def test_a_missing_tensor_is_named(contents, tmp_path):
    del contents.tensors[DOWN]
    refused(contents.write(tmp_path / "m.gguf")[0], f"no tensor {DOWN}")


def test_a_tensor_that_the_family_does_not_use_is_refused(contents, tmp_path):
    contents.tensors["rope_freqs.weight"] = torch.ones(32)
    refused(contents.write(tmp_path / "m.gguf")[0], "rope_freqs.weight has no place")


def test_the_faulty_part_of_a_split_model_is_named(contents, tmp_path):
    first, second, third = contents.write(tmp_path / "m.gguf", split_max_tensors=15)
    third.write_bytes(third.read_bytes()[:-100])
    refused(first, "truncated", third)
    second.replace(third)
    refused(first, "is missing", second)
    refused(first.rename(tmp_path / "renamed.gguf"), "part 1 of 3")


def test_a_file_that_shrinks_while_loading_is_reported(path):
    weights = describe(str(path), Options(), Device("cpu")).weights
    path.write_bytes(b"")
    with pytest.raises(StokerError, match=r"model\.gguf: token_embd\.weight could not be read"):
        weights.allocate_dense()
        weights.load_dense(lambda nbytes: None)
