"""Saved context is found by the bytes that were loaded, whatever happens to the model's files meanwhile."""

import json
import logging
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from stoker import LLM, EngineError, StokerError
from stoker.checkpoint import identity
from stoker.hardware.device import Device
from stoker.options import Options
from stoker.parallel.leader import Leader
from stoker.planning.describe import describe
from stoker.startup import load
from stoker.startup.build import build_engine
from tests.parallel.conftest import forked  # noqa: F401 (a fixture)
from tests.support.context import ask, start
from tests.support.models.gguf_files import convert
from tests.support.oracles.transformers_oracle import random_prompts

[PROMPT] = random_prompts(140)
WEIGHTS = "model.safetensors"


@pytest.fixture
def old(models, tmp_path):
    return shutil.copytree(models("qwen3_moe"), tmp_path / "old")


def negated(folder, copy):
    """Copies a model with its weights negated. The new file has the same header, size and mtime."""
    shutil.copytree(folder, copy)
    tensors = {name: -each if each.is_floating_point() else each for name, each in load_file(copy / WEIGHTS).items()}
    save_file(tensors, copy / WEIGHTS, {"format": "pt"})
    shutil.copystat(folder / WEIGHTS, copy / WEIGHTS)
    assert (copy / WEIGHTS).stat().st_size == (folder / WEIGHTS).stat().st_size
    return copy


@pytest.fixture
def new(old, tmp_path):
    return negated(old, tmp_path / "new")


def before_calling(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def once(*arguments, **keywords):
        monkeypatch.setattr(owner, name, original)
        action()
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, once)


def cached_tokens(model, store):
    with start(model, kv_store=store) as llm:
        return ask(llm, PROMPT).cached_tokens


def digested(model):
    return describe(str(model), Options(), Device("cpu")).identity.digested()


@pytest.mark.parametrize("replace", [os.replace, shutil.copy2], ids=["renamed", "rewritten"])
@pytest.mark.parametrize("moment", ["finalise_plan", "_progress_bar"], ids=["before_the_digest", "after_the_digest"])
def test_weights_that_change_before_they_are_read_stop_the_start(old, new, tmp_path, monkeypatch, replace, moment):
    before_calling(monkeypatch, load, moment, lambda: replace(new / WEIGHTS, old / WEIGHTS))
    with pytest.raises(StokerError, match=r"model\.safetensors has been changed or replaced"):
        start(old, kv_store=tmp_path / "store")


def test_a_link_that_is_switched_to_another_gguf_stops_the_start(old, new, tmp_path, monkeypatch):
    first, second = (convert(each).write(each / "m.gguf")[0] for each in (old, new))
    (link := tmp_path / "current.gguf").symlink_to(first)
    before_calling(monkeypatch, load, "finalise_plan", lambda: (link.unlink(), link.symlink_to(second)))
    with pytest.raises(StokerError, match=r"current\.gguf has been changed or replaced"):
        start(link)


def test_context_is_saved_under_the_loaded_weights_if_the_files_are_replaced_after_loading(
    models, old, new, tmp_path, monkeypatch
):
    def deploy():
        shutil.copy(new / WEIGHTS, old / "draft")
        (old / "draft").replace(old / WEIGHTS)

    before_calling(monkeypatch, load, "release_heap", deploy)
    assert [cached_tokens(model, tmp_path) for model in (old, new, models("qwen3_moe"))] == [0, 0, 128]


def test_context_is_named_by_the_config_that_the_model_was_built_from(models, old, tmp_path, monkeypatch):
    config = json.loads((old / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 123.0
    before_calling(monkeypatch, load, "finalise_plan", lambda: (old / "config.json").write_text(json.dumps(config)))
    assert [cached_tokens(model, tmp_path) for model in (old, old, models("qwen3_moe"))] == [0, 0, 128]


def test_chmod_or_a_new_hard_link_does_not_count_as_a_changed_file(old, tmp_path, monkeypatch):
    before_calling(monkeypatch, load, "finalise_plan", lambda: (old / WEIGHTS).chmod(0o400))
    before_calling(monkeypatch, load, "_progress_bar", lambda: os.link(old / WEIGHTS, tmp_path / "backup"))
    assert [cached_tokens(old, tmp_path) for _ in range(2)] == [0, 128]


@pytest.mark.usefixtures("forked")
def test_ranks_that_opened_different_configs_do_not_start(old, monkeypatch):
    config = json.loads((old / "config.json").read_text()) | {"rms_norm_eps": 0.5}
    before_calling(
        monkeypatch, Leader, "accept_followers", lambda: (old / "config.json").write_text(json.dumps(config))
    )
    with pytest.raises(StokerError, match="changed while the ranks were opening them"):
        start(old, tp_size=2)


def test_an_ngram_table_on_disk_is_never_read_from_other_weights(models, tmp_path):
    old = shutil.copytree(models("qwen4_exp"), tmp_path / "old")
    new = negated(old, tmp_path / "new")
    with LLM(old, device="cpu", ple_backend="disk") as llm:
        ask(llm, PROMPT[:5])
        shutil.copy2(new / WEIGHTS, old / WEIGHTS)
        with pytest.raises(EngineError, match=r"model\.safetensors has been changed or replaced"):
            ask(llm, PROMPT)


@pytest.mark.usefixtures("cache_folder")
def test_a_digest_is_cached_until_the_file_changes(old, new, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "stoker")
    monkeypatch.setattr(identity, "_CLOCK_TICK_NS", 0)
    first = digested(old)
    assert digested(old) == first and caplog.text.count("for its digest") == 1
    shutil.copy2(new / WEIGHTS, old / WEIGHTS)
    assert digested(old) == digested(new) != first


def test_the_digest_of_a_file_that_was_just_written_is_not_cached(old, cache_folder, monkeypatch):
    """A second write within the same tick of the file system's clock would not show."""
    monkeypatch.setattr(identity, "_CLOCK_TICK_NS", 3600 * 10**9)
    assert digested(old)["files"] and not list(cache_folder.glob("digests/*"))


def test_context_under_replayed_routes_is_kept_apart(old, tmp_path):
    def fingerprint(trace):
        engine = build_engine(str(old), Options(device="cpu", kv_store=str(tmp_path)), trace=trace)
        engine.close()
        return engine.scheduler.offloading.connector.tiers.codec.fingerprint

    routes = torch.tensor([0, 1]).expand(4, 3, 2)
    assert fingerprint(routes) != fingerprint(None)
