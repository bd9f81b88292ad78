import pytest
import torch

from stoker.formats import FORMATS, ExpertLayout, noise
from stoker.formats.field import Kind
from stoker.formats.integer import int4
from tests.support.backends import random_planes

EACH_FORMAT = pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)


def packed(layout, *planes):
    record = torch.zeros(layout.record_bytes, dtype=torch.uint8)
    layout.pack(record, *planes)
    return record


@EACH_FORMAT
def test_a_record_holds_its_expert_without_loss(fmt):
    layout = ExpertLayout(256, 768, fmt, fmt, fmt)
    matrices = random_planes(fmt, 768, 256), random_planes(fmt, 768, 256), random_planes(fmt, 256, 768)
    assert layout.slices > 1
    for found, planes in zip(layout.decode(packed(layout, *matrices)), matrices, strict=True):
        assert torch.equal(found, fmt.decode(planes))


@pytest.mark.parametrize(
    ("name", "width", "slices"),
    [("nvfp4", 96, 1), ("nvfp4", 192, 3), ("bf16", 768, 6), ("mxfp4", 2880, 5), ("bf16", 14336, 8), ("q4_k", 512, 2)],
)
def test_slices_are_cut_on_whole_blocks(name, width, slices):
    assert ExpertLayout(256, width, *[FORMATS[name]] * 3).slices == slices


@pytest.mark.parametrize("name", ["bf16", "nvfp4", "fp8", "q5_1"])
def test_each_slice_is_an_expert_of_its_own(name):
    fmt = FORMATS[name]
    whole, part = ExpertLayout(64, 192, fmt, fmt, fmt), ExpertLayout(64, 64, fmt, fmt, fmt)
    record = packed(whole, random_planes(fmt, 192, 64), random_planes(fmt, 192, 64), random_planes(fmt, 64, 192))
    gate, up, down = whole.decode(record)
    found = part.decode(record[whole.slice_bytes :])
    assert all(map(torch.equal, found, (gate[64:128], up[64:128], down[:, 64:128])))


def test_a_permuted_down_matrix_gives_the_same_output():
    fmt = int4(32, Kind.F16, zero_point=True, ordered=True)
    layout = ExpertLayout(64, 256, fmt, fmt, fmt)
    matrices = random_planes(fmt, 256, 64), random_planes(fmt, 256, 64), random_planes(fmt, 64, 256)

    def run(gate, up, down):
        return down @ (gate.sum(1).relu() * up.sum(1))

    torch.testing.assert_close(run(*layout.decode(packed(layout, *matrices))), run(*map(fmt.decode, matrices)))


@EACH_FORMAT
def test_random_weights_have_the_requested_deviation_and_differ_by_seed(fmt):
    first, second = (fmt.decode(noise.random_planes(fmt, 256, 512, 0.02, seed)) for seed in (10, 999_999))
    # MXFP4's scales are powers of 2
    assert first.std() == pytest.approx(0.02, rel=0.42 if fmt.name == "mxfp4" else 0.15)
    assert abs((first * second).mean()) < 0.1 * first.var()
