"""`--dense-format q8_0`, with the `gguf` package's quantiser as the oracle."""

import json
import logging
import re

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from stoker import LLM
from stoker.checkpoint import quantising
from stoker.checkpoint.dense_format import with_q8_0_dense
from stoker.checkpoint.safetensors import SafetensorsSource
from stoker.checkpoint.source import MatrixRef
from stoker.formats.integer import Q8_0
from stoker.hardware.device import Device
from stoker.options import Options
from stoker.planning.describe import describe
from stoker.planning.preview import preview
from stoker.planning.sizes import ModelSizes
from tests.parallel.conftest import forked  # noqa: F401 (a fixture)
from tests.support.backends import without_amx
from tests.support.models.checkpoints import FAMILIES, QWEN3_8_FLASH_NEXT, save_tiny, tiny_config
from tests.support.models.gguf_files import convert
from tests.support.models.loading import load_dense
from tests.support.models.quantised import save
from tests.support.oracles.recording import recording
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, random_prompts, scored

PROMPTS = random_prompts(70)
KEPT = re.compile(
    r"\.(gate|router(\.\w+)?|shared_expert_gate)$"  # routers
    r"|in_proj_(a|b|ba)$|indexer|compressor|kv_b_proj"
    r"|hyper_connection|hc_\w+|\.ple\."  # the mixers of residual streams, and the n-grams' projections
)


def rounded(weight):
    return torch.from_numpy(gguf.dequantize(gguf.quantize(weight.float().numpy(), Type.Q8_0), Type.Q8_0))


def described(model, **options):
    return describe(str(model), Options(**options), Device("cpu"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_weights_are_rounded_as_llama_cpp_rounds_them(tmp_path, set_task_bytes, monkeypatch, dtype):
    weight = (torch.randn(200, 96) * torch.logspace(-7, 3, 200)[:, None]).to(dtype)
    weight[0], weight[1] = 0, torch.tensor([127, 0.5, -0.5, 2.5]).repeat(24)  # a scale of zero, and ties
    save(tmp_path, {"o_proj.weight": weight}, {})
    set_task_bytes(5000)
    monkeypatch.setattr(quantising, "_WEIGHTS_AT_ONCE", 50 * 32)
    source = with_q8_0_dense(SafetensorsSource(tmp_path / "config.json", [tmp_path / "model.safetensors"]))
    fmt, values = load_dense(source, MatrixRef("o_proj", 200, 96))
    assert fmt is Q8_0 and torch.equal(values, rounded(weight))


@pytest.mark.parametrize("family", FAMILIES)
def test_only_sensitive_matrices_stay_floats_and_the_saving_is_foreseen(tmp_path, family):
    tiny_config(family).save_pretrained(tmp_path)
    stored, quantised = (described(tmp_path, random_weights=True, dense_format=each) for each in ("auto", "q8_0"))
    formats = {ref.module: matrix.format for matrix, refs in quantised.weights._matrices for ref in refs}
    assert {name for name in formats if formats[name] is not Q8_0} == set(filter(KEPT.search, formats))
    foreseen, real = (ModelSizes.of(each.model, each.weights) for each in (stored, quantised))
    assert foreseen.with_q8_0_dense().dense_bytes == pytest.approx(real.dense_bytes, rel=0.01)
    assert (real.q8_0_saves_bytes, real.record_bytes) == (0, foreseen.record_bytes)


@recording()
def check_against_rounded_weights(tmp_path, family, **options):
    folder = save_tiny(tmp_path / "stored", family)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if (
            tensor.ndim == 2
            and not re.search(r"\.experts\.|tid2eid", name)
            and not KEPT.search(name.removesuffix(".weight"))
        ):
            tensors[name] = rounded(tensor)
    expanded = save(tmp_path / "expanded", tensors, json.loads((folder / "config.json").read_text()))
    with LLM(folder, dense_format="q8_0", **options) as llm:
        assert_as_close_as_bf16(expanded, PROMPTS, llm.generate(PROMPTS, scored(6)))


@pytest.mark.parametrize("family", ["qwen4_exp_text", "deepseek_v4"])  # V4 has a stack of dense matrices
def test_a_model_matches_transformers_on_its_rounded_weights(tmp_path, device, family):
    check_against_rounded_weights(tmp_path, family, device=device)


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_ranks_that_cut_its_blocks_match_transformers(tmp_path):
    check_against_rounded_weights(tmp_path, "qwen3_next", device="cpu", tp_size=4)


@without_amx()
def test_a_gguf_answers_as_one_that_was_stored_in_q8_0_and_keeps_its_quantised_matrices(tmp_path):
    contents, answers = convert(save_tiny(tmp_path, "granitemoe")), []
    for dense, options in ((Type.BF16, {"dense_format": "q8_0"}), (Type.Q8_0, {})):
        types = {name: Type.BF16 if "_exps" in name else dense for name in contents.tensors}
        [path] = contents.write(tmp_path / f"{dense.name}.gguf", (types | {"blk.1.attn_k.weight": Type.Q4_0}).get)
        with LLM(path, device="cpu", **options) as llm:
            answers += [(output.prompt_logprobs, output.logprobs) for output in llm.generate(PROMPTS, scored(6))]
    assert answers[0] == answers[1]


def test_it_enters_the_fingerprint_only_when_set(tiny_model):
    stored, quantised = (described(tiny_model, dense_format=each).identity.inputs for each in ("auto", "Q8_0"))
    assert "dense_format" not in stored and quantised == stored | {"dense_format": "q8_0"}


def test_the_log_says_what_it_would_buy(tiny_model, caplog):
    caplog.set_level(logging.INFO, "stoker")
    for each in ("auto", "q8_0"):
        LLM(tiny_model, device="cpu", dense_format=each).close()
    assert len(re.findall(r"--dense-format q8_0 would free .* \d+% faster", caplog.text)) == 1


def test_a_plan_names_it_if_it_buys_enough_or_makes_the_model_fit(tmp_path):
    tiny_config("qwen4_exp_text", **QWEN3_8_FLASH_NEXT | {"num_hidden_layers": 48, "num_experts": 32}).save_pretrained(
        tmp_path
    )

    def planned(memory, **options):
        return preview(str(tmp_path), Options(gpu_memory=memory, host_memory="60GiB", **options))

    stored, quantised = (planned("12GiB", random_format="mxfp4", dense_format=each) for each in ("auto", "q8_0"))
    gain = quantised.speed.short.tok_s / stored.speed.short.tok_s - 1
    assert int(re.search(r"about (\d+)% faster", stored.hint)[1]) == pytest.approx(100 * gain, abs=1)
    assert quantised.hint is None
    assert planned("16GiB", moe_backend="cpu", moe_cpu_threads=1).hint is None  # the experts take nearly all the time
    assert "--dense-format q8_0" in planned("8GiB", random_format="mxfp4").remedies
    assert planned("8GiB", random_format="mxfp4", dense_format="q8_0").plan.fits
