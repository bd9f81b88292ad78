"""Which MTP head loads, from which file, and in which format."""

import json
import logging
import shutil
from unittest.mock import Mock

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

from stoker import StokerError
from stoker.checkpoint.gguf.mtp_file import find_mtp_file
from stoker.checkpoint.quantising import QuantisingSource
from stoker.checkpoint.safetensors import SafetensorsSource
from stoker.checkpoint.shard import Shard
from stoker.checkpoint.source import MatrixRef
from stoker.formats.integer import Q4_0, Q5_0
from stoker.hardware.device import Device
from stoker.options import Options
from stoker.planning.describe import describe
from stoker.startup.download import describe_downloaded
from tests.support.models.checkpoints import QWEN3_5_35B, plain_nvfp4, quantise, tiny_config
from tests.support.models.gguf_files import Contents
from tests.support.models.heads import convert_with_head, save_tiny_with_head, split_off_head
from tests.support.models.loading import decoded, load_dense
from tests.support.models.quantised import save
from tests.support.oracles.mtp_oracle import OneSequence

CPU = Device("cpu")


def described(model, **options):
    return describe(str(model), Options(**options), CPU)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return save_tiny_with_head(tmp_path_factory.mktemp("whole"), "qwen3_next")


@pytest.fixture(scope="module")
def apart(whole, tmp_path_factory):
    """A folder with the model alone, in safetensors and in GGUF, and a folder with the head alone, in both."""
    model, head = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("head")
    shutil.copy(whole / "config.json", model)
    tensors = load_file(whole / "model.safetensors")
    for folder, contents in zip((model, head), split_off_head(convert_with_head(whole)), strict=True):
        own = {name: each for name, each in tensors.items() if name.startswith("mtp.") == (folder is head)}
        save_file(own, folder / "model.safetensors")
        contents.write(folder / "model.gguf")
    return model, head


@pytest.mark.parametrize(
    ("options", "has_head"),
    [
        ({}, True),
        ({"speculate": "mtp"}, True),
        ({"speculate": "off"}, False),
        ({"speculate": "lookup", "draft_model": "absent.gguf"}, False),
        ({"draft_tokens": 0}, False),
        ({"random_weights": True}, False),
        ({"random_weights": True, "speculate": "mtp"}, True),
    ],
)
def test_the_options_decide_whether_a_head_loads(whole, options, has_head):
    found = described(whole, **options)
    assert (found.model.mtp is not None, found.model.state_layout.mtp_specs) == (has_head, has_head)
    assert (found.weights.model_layers, len(found.weights.expert_layers)) == (3, 3 + has_head)


def test_a_missing_head_is_refused_only_if_it_is_required(apart, tiny_model):
    for model in (apart[0], apart[0] / "model.gguf"):
        assert described(model).model.mtp is None
        assert described(model, speculate="mtp", random_weights=True).model.mtp
        with pytest.raises(StokerError, match=r"have no MTP head\. Name one with --draft-model"):
            described(model, speculate="mtp")
    with pytest.raises(StokerError, match="no MTP head for qwen3_moe models"):
        described(tiny_model, speculate="mtp")


def test_a_broken_head_is_a_notice_unless_it_is_required(whole, apart, tmp_path, caplog):
    shutil.copy(whole / "config.json", tmp_path)
    tensors = load_file(whole / "model.safetensors")
    save_file(tensors | {"mtp.fc.weight": torch.ones(3, 3)}, tmp_path / "model.safetensors")
    with caplog.at_level(logging.INFO, "stoker"):
        found, plain = described(tmp_path), described(apart[0])
    assert found.model.mtp is None and "MTP head is left out" in caplog.text and "mtp.fc.weight" in caplog.text
    for size in ("dense_bytes", "expert_bytes"):
        assert getattr(found.weights, size) == getattr(plain.weights, size)
    with pytest.raises(StokerError, match=r"mtp.fc.weight is \[3, 3\]"):
        described(tmp_path, speculate="mtp")


@pytest.mark.parametrize("model", ["", "model.gguf"])
@pytest.mark.parametrize("head", ["model.safetensors", "model.gguf"])
def test_a_named_head_may_be_in_either_kind_of_file(whole, apart, model, head):
    def logits(description):
        return OneSequence(description).draft(5, 0, torch.ones(128, dtype=torch.bfloat16)).logits

    found = described(apart[0] / model, draft_model=apart[1] / head)
    assert [file.path for file in found.mtp_files] == [str(apart[1] / head)]
    assert torch.equal(logits(found), logits(described(whole)))


def test_a_named_file_that_is_no_head_of_the_model_is_refused(whole, apart, tmp_path):
    Contents("glm4moe", {"glm4moe.expert_count": 8}, {}).write(tmp_path / "other.gguf")
    for path, message in (
        (tmp_path / "absent.gguf", "absent.gguf is missing"),
        (tmp_path / "other.gguf", "of the glm4_moe family"),
        (tmp_path, "cannot be read"),
        (apart[0] / "model.gguf", "holds no MTP head"),
        (apart[0] / "model.safetensors", "holds no MTP head"),
    ):
        with pytest.raises(StokerError, match=message):
            described(whole, draft_model=path)


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        ("Qwen3.6-UD-Q4_K_XL.gguf", ["mtp-Qwen3.6-Q8_0.gguf", "mtp-Qwen3.6-Q4_0.gguf", "mtp-Qwen3.6-BF16.gguf"], 1),
        ("Qwen3.6-Q6_K.gguf", ["mtp-Qwen3.6-Q8_0.gguf", "mtp-Qwen3.6-shared-Q8_0.gguf"], 1),
        ("Q4/Qwen3.6-tuned-Q4_0-00001-of-00002.gguf", ["MTP/Qwen3.6-MTP-Q8_0.GGUF"], 0),
        ("Qwen3.6-tuned.gguf", ["mtp-Qwen3.6-BF16.gguf", "MTP-qwen3.6-tuned-Q8_0.gguf"], 1),
        ("Qwen3.6-Q4_0.gguf", ["mtp-Qwen3.5-Q4_0.gguf", "dflash-Qwen3.6-Q4_0.gguf", "Qwen3.6-MTP-Q8_0.gguf"], None),
        ("Qwen3.6-Q4_0.gguf", ["mtp-Qwen3.6-Q4_0.gguf.part", "old/mtp-Qwen3.6-Q4_0.gguf"], None),
    ],
)
def test_the_head_beside_a_model_is_told_by_its_name(tmp_path, model, others, expected):
    for name in (model, *others):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_mtp_file(tmp_path / model, None) == (None if expected is None else tmp_path / others[expected])


def test_the_hub_gives_a_heads_file_only_if_it_is_loaded(apart, hub, monkeypatch):
    (hub.folder / "MTP").mkdir()
    shutil.copy(apart[0] / "model.gguf", hub.folder / "Tiny-Q4_0.gguf")
    for quant in ("Q4_K_M", "Q8_0"):
        shutil.copy(apart[1] / "model.gguf", hub.folder / f"MTP/mtp-Tiny-{quant}.gguf")

    def downloaded(**options):
        return describe_downloaded("owner/model:Q4_0", Options(**options), CPU)

    assert downloaded(speculate="lookup").model.mtp is None and list(hub.sent) == ["Tiny-Q4_0.gguf"]
    with monkeypatch.context() as patch:
        patch.setattr("stoker.startup.download.download", Mock(side_effect=StokerError("The disk is full.")))
        assert downloaded().model.mtp is None
    assert downloaded().model.mtp and hub.downloads == ["Tiny-Q4_0.gguf", "MTP/mtp-Tiny-Q4_K_M.gguf"]
    hub.is_down = True
    assert (offline := downloaded()).model.mtp and not offline.needs_download


@pytest.mark.parametrize(("fmt", "type_"), [(Q4_0, Type.Q4_0), (Q5_0, Type.Q5_0)])
def test_experts_are_rounded_as_llama_cpp_rounds_them(tmp_path, fmt, type_):
    weight = torch.randn(64, 96, generator=torch.Generator().manual_seed(0)) * torch.logspace(-4, 3, 64)[:, None]
    weight[0] = 0
    save(tmp_path, {"o_proj.weight": weight}, {})
    stored = SafetensorsSource(tmp_path / "config.json", [tmp_path / "model.safetensors"])
    _, values = load_dense(QuantisingSource(stored, lambda ref, _: fmt), MatrixRef("o_proj", 64, 96))
    assert torch.equal(values, torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), type_), type_)))


def test_a_float_head_of_a_quantised_model_needs_no_larger_slots(whole, tmp_path):
    shutil.copytree(whole, tmp_path, dirs_exist_ok=True)
    packed, _ = quantise(tmp_path, plain_nvfp4, skip=("mtp.", "embed_tokens", "gate.weight", "conv1d"))
    bank = OneSequence(described(packed)).bank
    assert bank.layouts[3].gate is Q4_0 and bank.layouts[3].record_bytes <= bank.layouts[0].record_bytes
    stored = load_file(whole / "model.safetensors")
    for part, found in zip(("gate", "up", "down"), decoded(bank, 3), strict=True):
        weight = torch.stack([stored[f"mtp.layers.0.mlp.experts.{index}.{part}_proj.weight"] for index in range(8)])
        assert (found - weight).norm() < 0.1 * weight.norm()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "bf16"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "q5_0"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "q4_0"),
        ({"quant_method": "awq"}, "int4_g128_f16"),
    ],
)
def test_a_float_head_takes_the_most_exact_format_that_fits(tmp_path, settings, expected):
    """With eight ranks, the smaller blocks of the head's format must not change how experts are dealt out."""
    shapes = QWEN3_5_35B | {"num_hidden_layers": 1, "layer_types": ["full_attention"], "num_experts": 8}
    fields = tiny_config("qwen3_5_moe_text", **shapes).to_dict()
    fields |= {"quantization_config": settings | {"ignore": ["mtp*"]}} if settings else {}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    options = Options(random_weights=True, speculate="mtp")
    for shard in (Shard(), Shard(5, 8)):
        own, head = describe(str(tmp_path), options, CPU, shard).weights.expert_layers
        assert head.layout.gate.name == expected and head.layout.record_bytes <= own.layout.record_bytes
        assert len(head.experts) == len(own.experts)
