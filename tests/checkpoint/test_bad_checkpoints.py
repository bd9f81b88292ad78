import json
import shutil
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from stoker import LLM, Sampling, StokerError
from stoker.chat.tokenizer import Tokenizer

EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def answer(model):
    with LLM(model, device="cpu") as llm:
        return llm.generate([[1, 2, 3]], Sampling(max_tokens=5, temperature=0, logprobs=0))


def refused(model, message):
    with pytest.raises(StokerError, match=message) as error:
        LLM(model, device="cpu")
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    refused(folder, f"{name} is missing")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("keep", [0, 40, -2])
def test_a_truncated_file_is_named(folder, name, keep):
    (folder / name).write_bytes((folder / name).read_bytes()[:keep])
    refused(folder, f"{name} (is truncated|cannot be read)")


def test_a_truncated_tokenizer_is_refused(tiny_chat_model, tmp_path):
    folder = shutil.copytree(tiny_chat_model, tmp_path / "model")
    (folder / "tokenizer.json").write_bytes((folder / "tokenizer.json").read_bytes()[:5000])
    refused(folder, "tokenizer")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"])
def test_a_git_lfs_pointer_is_recognised(tiny_chat_model, tmp_path, name):
    folder = shutil.copytree(tiny_chat_model, tmp_path / "model")
    (folder / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n")
    refused(folder, f"{name} is a git-lfs pointer")


def test_shards_load_through_their_index_and_a_missing_one_is_named(tiny_model, tmp_path):
    AutoModelForCausalLM.from_pretrained(tiny_model).save_pretrained(tmp_path, max_shard_size="1MB")
    assert answer(tmp_path) == answer(tiny_model)
    shard = sorted(tmp_path.glob("model-*"))[1]
    shard.unlink()
    refused(tmp_path, f"{shard.name} is missing")
    (tmp_path / INDEX).unlink()
    refused(tmp_path, f"{INDEX} is missing")


@pytest.mark.parametrize("shards", [None, {}, {"a": None}, {"a": "pytorch_model.bin"}, {"a": "a\0.safetensors"}])
def test_a_damaged_shard_index_is_refused(folder, shards):
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}))
    refused(folder, f"{INDEX} has no weight_map")


def test_a_pickle_is_not_opened(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    refused(folder, r"pytorch_model\.bin is a pickle")


@pytest.mark.parametrize("ids", ["</s>", [[1]]])
def test_end_tokens_that_are_not_ids_are_refused(folder, ids):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    refused(folder, r"generation_config\.json .* eos_token_id")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba'. Stoker runs .*granitemoe, .*qwen3_moe"),
        ({"model_type": None}, "model_type is None"),
        ({"moe_intermediate_size": 64}, r"gate_proj.weight is \[128, 128\], but the config needs \[64, 128\]"),
        ({"hidden_size": "wide"}, "not a valid config"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_hidden_layers": 2}, r"model.safetensors: model\.layers\.2\.\S+ has no place"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps is -1.0"),
        ({"num_attention_heads": 2**30, "num_key_value_heads": 2**30}, "heads is 1073741824, and the limit is 1024"),
        ({"head_dim": 2**30}, "limit is 4096"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": "1e4"}}, "rope_theta is '1e4'"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "config.json asks for .*bitsandbytes"),
        ({"quantization_config": {"quant_method": "auto-round", "data_type": "mx_fp"}}, "AutoRound's mx_fp weights"),
        ({"num_experts_per_tok": 9}, "9 of 8 experts"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "'dynamic' RoPE"),
    ],
)
def test_an_invalid_or_unsupported_config_is_refused(folder, changes, message):
    edit_config(folder, **changes)
    refused(folder, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": "F3_E1M1"}, "is F3_E1M1"),
        ({"dtype": "F32"}, "do not agree"),
        ({"dtype": ["BF16"]}, "do not agree"),
        ({"shape": [128.0, 128]}, "do not agree"),
        ({"shape": None}, "do not agree"),
        ({"data_offsets": [2, 2 + 2 * 128 * 128]}, "does not start"),
    ],
)
def test_a_damaged_header_entry_is_named(folder, changes, message):
    data = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    text = json.dumps(header | {EXPERT: header[EXPERT] | changes}).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
    refused(folder, f"model.safetensors.*{EXPERT}.* {message}")


def test_a_truncated_file_names_the_tensor(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-2])
    refused(folder, r"model\.norm\.weight ends at byte")


@pytest.mark.parametrize("model_type", ["qwen3_moe", "shipped"])
def test_code_in_a_checkpoint_is_never_run(tiny_chat_model, tmp_path, monkeypatch, model_type):
    folder = shutil.copytree(tiny_chat_model, tmp_path / "model")
    (folder / "shipped.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    classes = {"AutoConfig": "shipped.A", "AutoModelForCausalLM": "shipped.B", "AutoTokenizer": ["shipped.C"] * 2}
    edit_config(folder, model_type=model_type, auto_map=classes, trust_remote_code=True)
    tokenizer = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer | {"auto_map": classes, "tokenizer_class": "C"}))
    # transformers asks before it runs code, unless told not to
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    with suppress(StokerError):
        answer(folder)
    assert not (tmp_path / "ran").exists()


def test_a_missing_tensor_is_named(folder):
    edit_tensors(folder, lambda tensors: tensors.pop(EXPERT))
    refused(folder, f"no tensor {EXPERT}")


def test_weights_in_an_unknown_layout_are_named(folder):
    edit_tensors(folder, lambda tensors: tensors.update({EXPERT.replace("weight", "trellis"): tensors.pop(EXPERT)}))
    refused(folder, r"It has \S+up_proj\.trellis\. The config .* that we cannot read\.$")


def test_a_module_of_8_bits_among_others_of_4_is_named(folder):
    edit_config(folder, quantization_config={"quant_method": "auto-round", "bits": 4})
    words = torch.zeros(32, 128, dtype=torch.int32)
    edit_tensors(folder, lambda tensors: tensors.update({EXPERT.replace("weight", "qweight"): words}))
    refused(folder, r"up_proj\.qweight holds 8-bit integers")


def test_a_file_without_a_suffix_is_told_by_its_first_bytes(folder):
    refused((folder / "model.safetensors").rename(folder / "weights"), "neither a GGUF file nor a config")
    (folder / "settings").write_text("\n" + (folder / "config.json").read_text(), "utf-8-sig")
    refused(folder / "settings", "is only a config")


def test_a_matrix_that_the_config_does_not_use_is_refused(folder):
    name = "model.layers.0.mlp.shared_expert.up_proj.weight"
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(128, 128)}))
    refused(folder, f"{name} has no place")


def test_a_norm_with_nans_is_refused(folder):
    edit_tensors(folder, lambda tensors: tensors["model.norm.weight"][5:].fill_(torch.nan))
    refused(folder, r"model\.safetensors: model\.norm\.weight holds impossible values")


def test_an_fp8_tensor_without_scales_is_refused(folder):
    edit_tensors(folder, lambda tensors: tensors.update({EXPERT: tensors[EXPERT].to(torch.float8_e4m3fn)}))
    refused(folder, f"{EXPERT} is F8_E4M3")


@pytest.mark.parametrize(
    ("name", "message"),
    [("./nowhere", "no folder or file"), ("", "no folder or file"), ("a/b.safetensors", "weight file")],
)
def test_a_name_that_is_not_a_model_is_refused(name, message):
    refused(name, message)


def test_a_bare_config_needs_random_weights(folder):
    refused((folder / "config.json").rename(folder / "other.json"), "--random-weights")


def test_text_needs_a_tokenizer(tiny_model):
    with LLM(tiny_model, device="cpu") as llm, pytest.raises(StokerError, match=r"no tokenizer\.json"):
        llm.generate(["Hello"])


def test_tokenizer_files_may_have_a_bom_and_crlf(tiny_chat_model, tmp_path):
    original, messages = AutoTokenizer.from_pretrained(tiny_chat_model), [{"role": "user", "content": "Hello"}]
    original.save_pretrained(shutil.copytree(tiny_chat_model, tmp_path / "model"))
    for name in ("config.json", "tokenizer_config.json", "chat_template.jinja"):
        path = tmp_path / "model" / name
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    expected = original.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert Tokenizer(tmp_path / "model", len(original), set(), False).encode_chat(messages, 1000) == expected


def test_a_checkpoint_loads_despite_a_bom_unused_tensors_and_other_spellings_of_its_path(folder, tiny_model):
    config = (folder / "config.json").read_text()
    (folder / "config.json").write_text(config.replace("\n", "\r\n"), encoding="utf-8-sig")
    edit_tensors(folder, lambda tensors: tensors.update({"model.norm.weight": tensors["model.norm.weight"].float()}))
    spare = [f"model.layers.0.self_attn.{end}" for end in ("rotary_emb.inv_freq", "k_proj.k_scale", "input_scale")]
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(1) for name in spare}))
    assert answer(f"{folder}/") == answer(folder / "config.json") == answer(tiny_model)
