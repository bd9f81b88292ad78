"""Experts that are read from disk give the same answers as experts in RAM, and a damaged checkpoint is an error."""

import errno
import itertools
import os
import shutil
import threading
from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType as Type

from stoker import LLM, EngineError
from stoker.experts.host import CpuWork
from stoker.kernels.placement import SplitRule
from stoker.options import Options
from stoker.planning.preview import preview
from stoker.planning.ram_cache import ram_classes
from stoker.startup import final_plan
from tests.support.models.checkpoints import save_tiny
from tests.support.models.gguf_files import convert
from tests.support.models.quantised import SCHEMES, quantise_model
from tests.support.oracles.recording import recording
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, random_prompts, scored
from tests.support.pinned_date import chat_prompts

PROMPTS, SAMPLING = random_prompts(90, 20, 3), scored(8, temperature=1, seed=1)


@pytest.fixture
def on_disk(monkeypatch):
    """Returns a function that opens a model with only `slots` experts in RAM.

    The planner would not choose that for a tiny model, whose experts are smaller than the buffers for reading them.
    """
    agreed_plan = final_plan.agreed_plan

    def open_model(model, slots=5, **options):
        def planned(options, machine, sizes, group):
            return replace(agreed_plan(options, machine, sizes, group), ram_classes=ram_classes(sizes, slots))

        with monkeypatch.context() as patch:
            patch.setattr(final_plan, "agreed_plan", planned)
            return LLM(model, **options)

    return open_model


def answers(llm):
    with llm:
        return llm.generate(PROMPTS, SAMPLING)


def assert_disk_matches_ram(on_disk, model, device="cpu", **options):
    options |= {"device": device, "max_running_requests": 3}
    for backend, in_ram in (("cpu", "cpu"), ("offload", "resident")):
        expected = answers(LLM(model, moe_backend=in_ram, **options))
        assert answers(on_disk(model, moe_backend=backend, moe_cache_size=6, **options)) == expected


def test_host_memory_alone_puts_experts_on_disk(tmp_path, caplog):
    model = save_tiny(tmp_path, "qwen3_moe", num_experts=48)
    options = {"device": "cpu", "num_tokens": 512, "max_step_tokens": 64, "moe_cpu_threads": 2}
    needed = preview(str(model), Options(**options)).plan.host.used_bytes
    with LLM(model, host_memory=needed - 1, **options) as llm:
        assert llm.generate(PROMPTS, SAMPLING) == answers(LLM(model, host_memory=needed, **options))
        assert llm._loop._engine.model_runner.graphs
        assert "expert bank" not in llm.status()["memory"]["host"]["parts"]
    assert caplog.text.count("read from disk") == 1
    assert not [thread for thread in threading.enumerate() if thread.name == "stoker-disk"]


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss", "deepseek_v3", "gemma4_text"])
def test_disk_matches_ram_with_stacked_experts_biases_and_dense_layers(on_disk, tmp_path, device, family):
    assert_disk_matches_ram(on_disk, save_tiny(tmp_path, family), device)


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    shape = {"num_hidden_layers": 2, "num_experts": 4, "moe_intermediate_size": 256}
    return save_tiny(tmp_path_factory.mktemp("wide"), "qwen3_moe", **shape)


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_disk_matches_ram_in_each_quantisation_scheme(on_disk, wide_model, tmp_path, scheme, monkeypatch):
    monkeypatch.setattr("stoker.experts.disk.reads._PART_BYTES", 40_000)  # so that threads share an expert
    model, options = quantise_model(wide_model, tmp_path, scheme)[0], {"device": "cpu", "cuda_graph_max_bs": 0}
    assert answers(on_disk(model, 6, **options)) == answers(LLM(model, **options))


def test_disk_matches_ram_for_a_gguf_whose_types_differ_by_layer(on_disk, tmp_path, device):
    types = {"blk.0.": Type.Q4_0, "blk.1.": Type.Q8_0, "blk.2.": Type.Q5_1}
    contents = convert(save_tiny(tmp_path, "olmoe"))
    [path] = contents.write(tmp_path / "m.gguf", lambda name: types.get(name[:6], Type.Q8_0))
    assert_disk_matches_ram(lambda model, **options: on_disk(model, 9, **options), path, device)


def test_disk_matches_ram_with_random_weights(on_disk, tiny_model, device):
    assert_disk_matches_ram(on_disk, tiny_model / "config.json", device, random_weights=True, random_format="nvfp4")


@pytest.mark.parametrize("backend", ["hybrid", "offload"])
@recording()
def test_the_expert_cache_fills_and_hits_under_graphs(on_disk, tiny_model, device, monkeypatch, backend):
    slow_link = SplitRule(link_cost=100, cpu_cost=1, shares=True)
    monkeypatch.setattr("stoker.startup.backends.split_rule", lambda _: slow_link)
    with on_disk(tiny_model, device=device, moe_backend=backend, moe_cache_size=20, moe_collect_stats=True) as llm:
        engine = llm._loop._engine
        outputs = llm.generate([[1]], scored(40))
        assert engine.model_runner.graphs and (engine.backend.cache.tables.owners >= 0).sum() > 12
        assert llm.decode_miss_stats()["miss_rate"] < 0.4
        outputs += llm.generate(PROMPTS, scored(8))
        assert (engine.backend.host.work() == CpuWork()) == (backend == "offload")
    assert_as_close_as_bf16(tiny_model, [[1], *PROMPTS], outputs)


@pytest.mark.parametrize("case", ["offload", "hybrid", "plain"])
@recording()
def test_answers_are_right_if_kernels_cannot_read_the_ram_cache(on_disk, tiny_model, device, monkeypatch, case):
    options = {"device": device, "cuda_graph_max_bs": None if case == "hybrid" else 0}
    expected = answers(LLM(tiny_model, moe_backend="resident", **options))
    if case == "plain":
        monkeypatch.setenv("STOKER_PLAIN_SCHEDULE", "1")
        monkeypatch.delattr("stoker.experts.cache.ExpertCache.fetch")
    else:
        pin = "stoker.startup.disk_backends.partly_pinned_bytes"
        monkeypatch.setattr(pin, lambda count, device, *_: final_plan.partly_pinned_bytes(count, device, []))
    outputs = answers(on_disk(tiny_model, moe_backend=case.replace("plain", "hybrid"), moe_cache_size=9, **options))
    if case == "hybrid":
        assert_as_close_as_bf16(tiny_model, PROMPTS, outputs)
    else:
        assert outputs == expected


def replace_contents(path):
    data, changed = path.read_bytes(), path.stat().st_mtime + 1
    path.write_bytes(data[: len(data) // 2] + bytes(len(data) - len(data) // 2))
    os.utime(path, (changed, changed))  # as on a file system with a finer clock


@pytest.mark.parametrize("backend", ["cpu", "offload", "hybrid"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, 100_000), "has become shorter"),
        (lambda path: path.unlink(), "No such file"),
        (lambda path: (path.unlink(), path.mkdir()), "could not be read"),
        (replace_contents, "has been changed"),
    ],
    ids=["shrinks", "vanishes", "unreadable", "rewritten"],
)
def test_a_checkpoint_that_is_damaged_while_serving_is_an_error(
    on_disk, tiny_model, tmp_path, device, backend, damage, message
):
    model, delivered = shutil.copytree(tiny_model, tmp_path / "model"), []
    with on_disk(model, device=device, moe_backend=backend, moe_cache_size=4, max_running_requests=1) as llm:
        llm.generate(PROMPTS[2:], scored(2))
        damage(model / "model.safetensors")
        with pytest.raises(EngineError, match=rf"model\.safetensors.*{message}"):
            delivered.extend(llm.stream(PROMPTS[0], SAMPLING))
        with pytest.raises(EngineError, match="Start the model again"):
            llm.generate(PROMPTS, SAMPLING)
    assert delivered == []


@pytest.mark.slow
def test_granite_answers_identically_in_half_the_memory_of_its_weights(granite):
    options, outputs = {"device": "cpu", "moe_backend": "cpu"}, []
    half = preview(granite, Options(**options)).plan.weight_bytes // 2
    for host_memory in (None, half):
        with LLM(granite, host_memory=host_memory, **options) as llm:
            assert bool(llm._loop._engine.plan.ram_slots) == bool(host_memory)
            outputs.append(llm.generate(chat_prompts(llm, ["Why is the sky blue?"]), scored(32)))
    assert outputs[0] == outputs[1]
    assert "scatter" in outputs[1][0].text


def test_a_read_retries_without_file_descriptors_and_then_says_that_none_is_free(on_disk, tiny_model, monkeypatch):
    def open_unless_refused(*arguments, open_file=os.open):
        if threading.current_thread().name == "stoker-disk" and next(refusals, False):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return open_file(*arguments)

    monkeypatch.setattr("stoker.checkpoint.reads._OPEN_RETRY_SECONDS", 0)
    with on_disk(tiny_model, device="cpu", moe_backend="cpu", moe_cpu_threads=1) as llm, monkeypatch.context() as patch:
        expected, refusals = llm.generate(PROMPTS[2:], SAMPLING), itertools.repeat(True, 100)
        patch.setattr(os, "open", open_unless_refused)
        assert llm.generate(PROMPTS[2:], SAMPLING) == expected and not list(refusals)
        refusals = itertools.repeat(True)
        with pytest.raises(EngineError, match="no file descriptor is free") as raised:
            llm.generate(PROMPTS[2:], SAMPLING)
    assert "Download" not in str(raised.value)
