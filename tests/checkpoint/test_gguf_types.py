from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from stoker import StokerError
from stoker.checkpoint.gguf.family import DOWN, GATE_UP, GgufFamily
from stoker.checkpoint.gguf.file import GgufFile
from stoker.checkpoint.gguf.source import GgufSource
from stoker.checkpoint.gguf.tensor_type import BLOCK_SIZES, NewerType
from stoker.checkpoint.gguf.types import MATRIX_TYPES, SCALED_TYPES, format_of, to_planes
from stoker.checkpoint.source import MatrixRef
from stoker.layers.moe import stacked_experts
from tests.support.models.gguf_files import Contents, dequantize, random_blocks
from tests.support.models.loading import decoded, load_bank, load_dense

EACH_TYPE = pytest.mark.parametrize("type_", MATRIX_TYPES, ids=lambda type_: type_.name)
LAYER = "model.layers.0"


def source_of(tmp_path, tensors, type_=Type.F32, **names):
    [path] = Contents("any", {"{arch}.expert_count": 3}, tensors).write(tmp_path / "m.gguf", lambda name: type_)
    kinds = {"gate_up": GATE_UP, "down": DOWN, "conv": "ssm_conv1d", "one": "ffn_gate_inp_shexp"} | names
    family = GgufFamily("any", dict, kinds, row_orders={"attn_q": lambda rows, _: rows.flip(0)})
    return GgufSource(GgufFile.open(path), family, SimpleNamespace(num_hidden_layers=1))


@EACH_TYPE
def test_each_type_decodes_exactly_as_the_gguf_package_does(type_):
    blocks = random_blocks(type_, 37, 768)
    found = format_of(type_).decode(to_planes(type_, torch.tensor(blocks)))
    assert torch.equal(found, torch.from_numpy(dequantize(blocks, type_)))


@EACH_TYPE
def test_a_matrix_is_as_large_in_memory_as_in_the_file(type_):
    weights, size = BLOCK_SIZES[type_]
    overall_scales = {Type.NVFP4: 64, NewerType.F8_E4M3: 256 * 4}.get(type_, 0)
    assert format_of(type_).nbytes(256, 512) == 256 * 512 // weights * size + overall_scales


@EACH_TYPE
def test_experts_and_reordered_rows_load_exactly_at_any_task_size(tmp_path, set_task_bytes, device, type_):
    shapes = {GATE_UP: (3, 1024, 256), DOWN: (3, 256, 512), "attn_q": (96, 256)}
    blocks = {kind: random_blocks(type_, *shape, seed=len(kind)) for kind, shape in shapes.items()}
    gate_up, down, query = (torch.from_numpy(dequantize(each, type_)) for each in blocks.values())
    source = source_of(tmp_path, {f"blk.0.{kind}.weight": each for kind, each in blocks.items()}, type_)
    for nbytes in (1 << 23, 100_000):
        set_task_bytes(nbytes)
        bank = load_bank(source, stacked_experts(f"{LAYER}.gate_up", f"{LAYER}.down", 3, 256, 512), device=device)
        assert all(map(torch.equal, decoded(bank), (*gate_up.chunk(2, 1), down)))
    set_task_bytes(3000)
    _, found = load_dense(source, MatrixRef(f"{LAYER}.self_attn.q_proj", 96, 256), device=device)
    assert torch.equal(found, query.flip(0))


@pytest.mark.parametrize("type_", SCALED_TYPES, ids=lambda type_: type_.name)
@pytest.mark.parametrize("router_scales_down", [False, True])
def test_overall_scales_multiply_each_expert_and_dense_matrix(tmp_path, set_task_bytes, type_, router_scales_down):
    """Gemma's router reads the down matrices' scales as its own, so they must not be applied twice."""
    shapes = {GATE_UP: (3, 256, 128), DOWN: (3, 128, 128), "attn_q": (40, 128)}
    blocks = {kind: random_blocks(type_, *shape, seed=len(kind)) for kind, shape in shapes.items()}
    scales = {GATE_UP: torch.tensor([0.5, 0.003, 7]), DOWN: torch.tensor([3, 0.01, 0.2]), "attn_q": torch.tensor([0.3])}
    tensors = {f"blk.0.{kind}.weight": each for kind, each in blocks.items()}
    tensors |= {f"blk.0.{kind}.scale": each for kind, each in scales.items()}
    source = source_of(tmp_path, tensors, type_, **({"by_expert": f"{DOWN}.scale"} if router_scales_down else {}))
    if router_scales_down:
        scales[DOWN] = torch.ones(3)
    gate_up, down, [query] = (torch.tensor(dequantize(blocks[k], type_)) * scales[k][:, None, None] for k in shapes)
    for nbytes in (1 << 23, 3000):
        set_task_bytes(nbytes)
        bank = load_bank(source, stacked_experts(f"{LAYER}.gate_up", f"{LAYER}.down", 3, 128, 128))
        torch.testing.assert_close(tuple(decoded(bank)), (*gate_up.chunk(2, 1), down), rtol=1e-6, atol=0)
        ref = MatrixRef(f"{LAYER}.self_attn.q_proj", 40, 128)
        torch.testing.assert_close(load_dense(source, ref)[1], query.flip(0), rtol=1e-6, atol=0)
    rows = source.format_of(ref).decode(source.rows(ref).read(np.array([39, 2])))
    torch.testing.assert_close(rows, query[[39, 2]], rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("scale", "message"), [([1.0, 2.0], r"attn_q.scale is \[2\], but"), ([torch.inf], "attn_q.scale holds impossible")]
)
def test_a_bad_overall_scale_is_refused(tmp_path, scale, message):
    tensors = {"blk.0.attn_q.weight": random_blocks(Type.NVFP4, 16, 64), "blk.0.attn_q.scale": torch.tensor(scale)}
    with pytest.raises(StokerError, match=message):
        load_dense(source_of(tmp_path, tensors, Type.NVFP4), MatrixRef(f"{LAYER}.self_attn.q_proj", 16, 64))


@pytest.mark.parametrize("fused", [False, True])
def test_expert_biases_load_fused_or_separate(tmp_path, fused):
    gate, up, down = torch.randn(3, 8), torch.randn(3, 8), torch.randn(3, 16)
    tensors = {f"blk.0.ffn_{name}_exps.bias": each for name, each in {"gate": gate, "up": up, "down": down}.items()}
    if fused:
        tensors[f"blk.0.{GATE_UP}.weight"] = torch.ones(3, 16, 16)
        tensors[f"blk.0.{GATE_UP}.bias"] = torch.cat([gate, up], 1)
    refs = stacked_experts(f"{LAYER}.gate_up", f"{LAYER}.down", 3, 16, 8, alternating=True)[2]
    assert all(map(torch.equal, map(source_of(tmp_path, tensors).bias, refs), (gate[2], up[2], down[2])))


def test_a_file_may_drop_dimensions_of_size_one(tmp_path):
    conv, row = torch.randn(6, 4), torch.randn(16)
    source = source_of(tmp_path, {"blk.0.ssm_conv1d.weight": conv, "blk.0.ffn_gate_inp_shexp.weight": row})
    assert torch.equal(source.vector(f"{LAYER}.conv.weight", 6, 1, 4), conv[:, None])
    assert torch.equal(load_dense(source, MatrixRef(f"{LAYER}.one", 1, 16))[1], row[None])


def test_a_source_has_only_modules_that_are_both_known_and_stored(tmp_path):
    source = source_of(tmp_path, {"blk.0.ffn_gate_exps.weight": torch.ones(3, 8, 16)})
    assert source.has(f"{LAYER}.gate_up") and source.has(f"{LAYER}.mlp.experts.1.gate_proj")
    assert not any(map(source.has, [f"{LAYER}.down", "model.layers.1.gate_up", "model.language_model"]))
