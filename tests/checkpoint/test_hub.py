"""A model on the hub is planned and refused from its headers, and downloaded only if it will run."""

import json
import shutil

import pytest
from huggingface_hub import constants
from transformers import AutoModelForCausalLM

from stoker import LLM, Sampling, StokerError
from stoker.checkpoint.gguf import header
from stoker.checkpoint.locate import Location
from stoker.checkpoint.safetensors import table
from stoker.options import Options
from stoker.planning.preview import preview
from tests.support.models.checkpoints import save_tiny
from tests.support.models.gguf_files import convert

SAFETENSORS, GGUF = "owner/model", "owner/model:BF16"
EACH_CONTAINER = pytest.mark.parametrize("name", [SAFETENSORS, GGUF])


@pytest.fixture(scope="module")
def repository(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    AutoModelForCausalLM.from_pretrained(tiny_model).save_pretrained(folder, max_shard_size="1MB")
    (folder / "BF16").mkdir()
    convert(tiny_model).write(folder / "BF16/m-BF16.gguf", split_max_tensors=20)
    return folder


@pytest.fixture(autouse=True)
def published(hub, repository, monkeypatch):
    shutil.copytree(repository, hub.folder, dirs_exist_ok=True)
    for module in (header, table):  # so that tiny headers take several requests, as large ones do
        monkeypatch.setattr(module, "_CHUNK_BYTES", 1024)


def weight_files(hub, name):
    return sorted(hub.folder.rglob("*.gguf" if name == GGUF else "*.safetensors"))


def original(hub, name):
    return str(weight_files(hub, name)[0] if name == GGUF else hub.folder)


def assert_only_headers_were_sent(hub):
    sent = sum(nbytes for name, nbytes in hub.sent.items() if name.endswith((".gguf", ".safetensors")))
    assert sent < 50_000 < min(path.stat().st_size for name in (SAFETENSORS, GGUF) for path in weight_files(hub, name))


def refused(hub, name, message, **options):
    with pytest.raises(StokerError, match=message):
        LLM(name, device="cpu", **options)
    assert_only_headers_were_sent(hub)


def replace_bytes(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


def answer(model, **options):
    with LLM(model, device="cpu", **options) as llm:
        return llm.generate([[1, 2, 3]], Sampling(max_tokens=5, temperature=0, logprobs=0, ignore_eos=True))


@EACH_CONTAINER
def test_a_plan_needs_only_headers(hub, name):
    there, here = (preview(each, Options(device="cpu")) for each in (name, original(hub, name)))
    assert (there.sized_from_config, there.sizes) == (False, here.sizes)
    assert_only_headers_were_sent(hub)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gpt_oss"])
def test_families_that_convert_small_tensors_are_planned_without_a_download(hub, tmp_path, family):
    [path] = convert(save_tiny(tmp_path / family, family)).write(hub.folder / "other.gguf")
    there, here = (preview(each, Options(device="cpu")) for each in ("owner/model:other", str(path)))
    assert (there.sizes, hub.downloads) == (here.sizes, [])


@EACH_CONTAINER
def test_random_weights_need_no_download(hub, name):
    assert answer(name, random_weights=True) == answer(original(hub, name), random_weights=True)
    assert_only_headers_were_sent(hub)


@EACH_CONTAINER
def test_a_model_is_downloaded_once_and_answers_as_its_original(hub, name):
    assert answer(name) == answer(original(hub, name))
    fetched = [hub.folder / each for each in hub.downloads if not each.endswith(".json")]
    assert sorted(fetched) == weight_files(hub, name)
    hub.sent.clear()
    assert answer(name) == answer(original(hub, name))
    assert not hub.sent


@EACH_CONTAINER
def test_an_interrupted_download_is_finished(hub, tmp_path, name):
    expected, last = answer(name), weight_files(hub, name)[-1]
    [link] = (tmp_path / "cache").rglob(last.name)
    link.resolve().unlink()
    link.unlink()
    hub.downloads.clear()
    assert answer(name) == expected
    assert [hub.folder / each for each in hub.downloads] == [last]


@EACH_CONTAINER
def test_a_downloaded_model_runs_while_the_hub_is_down_and_offline(hub, monkeypatch, name):
    expected = answer(name)
    hub.is_down = True
    assert answer(name) == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert answer(name) == expected


@pytest.mark.parametrize("address", ["hf.co/owner/model", "https://huggingface.co/owner/model/tree/main"])
def test_an_address_is_the_same_as_the_id(address):
    assert Location.find(address) == Location.find(SAFETENSORS)


@EACH_CONTAINER
def test_a_gated_model_says_how_to_log_in(hub, name):
    hub.is_gated = True
    refused(hub, name, r"^owner/model is gated\. Accept .* `hf auth login`, or set HF_TOKEN\.$")


@EACH_CONTAINER
def test_a_model_that_does_not_fit_is_not_downloaded(hub, name):
    refused(hub, name, "does not fit", host_memory="256MiB")


@EACH_CONTAINER
def test_a_missing_file_is_refused_before_the_download(hub, name):
    (last := weight_files(hub, name)[-1]).unlink()
    refused(hub, name, f"{last.name} is missing")


@EACH_CONTAINER
def test_a_truncated_file_is_refused_before_the_download(hub, name):
    last = weight_files(hub, name)[-1]
    last.write_bytes(last.read_bytes()[:-100])
    refused(hub, name, f"{last.name} is truncated")


@EACH_CONTAINER
def test_a_403_from_the_hub_is_reported(hub, name):
    hub.refuses_ranges = True
    refused(hub, name, "could not be downloaded from the hub: .*403")


def test_an_unknown_architecture_is_refused_before_the_download(hub):
    replace_bytes(weight_files(hub, GGUF)[0], b"qwen3moe", b"qwen9moe")
    refused(hub, GGUF, "architecture is 'qwen9moe'")


def test_an_unsupported_gguf_type_is_refused_before_the_download(hub):
    entry = b"token_embd.weight" + bytes([2, 0, 0, 0]) + (128).to_bytes(8, "little") + (256).to_bytes(8, "little")
    replace_bytes(weight_files(hub, GGUF)[0], entry + bytes([30]), entry + bytes([25]))
    refused(hub, GGUF, "token_embd.weight is I16")


def test_an_unsupported_safetensors_type_is_refused_before_the_download(hub):
    replace_bytes(weight_files(hub, SAFETENSORS)[-1], b'"BF16"', b'"BF17"')
    refused(hub, SAFETENSORS, "is BF17")


def test_a_wrong_shape_is_refused_before_the_download(hub):
    config = hub.folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"vocab_size": 300}))
    refused(hub, SAFETENSORS, r"but the config needs \[300, 128\]")
