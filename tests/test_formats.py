import pytest
import torch

from stoker.formats import BF16, FORMATS, NVFP4, ExpertLayout
from tests.support.backends import random_planes
from tests.support.checkpoints import compressed_tensors_nvfp4, modelopt_nvfp4


def test_nvfp4_decodes_as_modelopt_does():
    tensors, values = modelopt_nvfp4(torch.randn(40, 96) * torch.logspace(-4, 0, 96))
    planes = NVFP4.from_tensors(tensors["weight"], tensors["weight_scale"], float(tensors["weight_scale_2"]))
    torch.testing.assert_close(NVFP4.decode(planes), values, rtol=1e-6, atol=0)


def test_nvfp4_decodes_as_compressed_tensors_does():
    tensors, values = compressed_tensors_nvfp4(torch.randn(40, 96))
    planes = NVFP4.from_tensors(
        tensors["weight_packed"], tensors["weight_scale"], 1 / float(tensors["weight_global_scale"])
    )
    torch.testing.assert_close(NVFP4.decode(planes), values, rtol=2**-7, atol=0)  # it decodes to BF16


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize(("width", "slices"), [(96, 1), (192, 3), (768, 6), (2880, 5), (14336, 8)])
def test_a_record_holds_its_expert_without_loss(fmt, width, slices):
    layout = ExpertLayout(64, width, fmt, fmt)
    gate, up = random_planes(fmt, width, 64), random_planes(fmt, width, 64)
    down, record = random_planes(fmt, 64, width), torch.zeros(layout.record_bytes, dtype=torch.uint8)
    layout.pack(record, gate, up, down)
    assert layout.slices == slices
    for found, planes in zip(layout.decode(record), (gate, up, down), strict=True):
        assert torch.equal(found, fmt.decode(planes))


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
def test_each_slice_is_an_expert_of_its_own(fmt):
    whole, part = ExpertLayout(64, 192, fmt, fmt), ExpertLayout(64, 64, fmt, fmt)
    record = torch.zeros(whole.record_bytes, dtype=torch.uint8)
    whole.pack(record, random_planes(fmt, 192, 64), random_planes(fmt, 192, 64), random_planes(fmt, 64, 192))
    gate, up, down = whole.decode(record)
    found = part.decode(record[whole.slice_bytes :])
    assert all(map(torch.equal, found, (gate[64:128], up[64:128], down[:, 64:128])))


@pytest.mark.parametrize(("fmt", "bits"), [(BF16, 16), (NVFP4, 4.5)])
def test_a_record_is_hardly_larger_than_the_checkpoints_bytes(fmt, bits):
    assert 1 <= ExpertLayout(2048, 768, fmt, fmt).record_bytes / (3 * 2048 * 768 * bits / 8) < 1.003
