"""Towers of the published widths as they run on a GPU: their embeddings, their ops and their memory."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stoker.hardware.device import Device
from stoker.vision.find import random_tower
from stoker.vision.loading import load_modules
from stoker.vision.on_gpu import embed_on_gpu, stream_weights
from tests.support.models.seeing import picture

_WIDTHS = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
_GEMMA_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 72}
_SMOLVLM = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "patch_size": 16}
CONFIGS = {
    "qwen3_5_moe": {"vision_config": _WIDTHS | {"depth": 2, "num_heads": 16, "out_hidden_size": 256}},
    "gemma4": {"vision_config": _WIDTHS | _GEMMA_HEADS | {"num_hidden_layers": 2, "standardize": True}},
    "idefics3": {
        "vision_config": _SMOLVLM | {"num_hidden_layers": 2, "image_size": 256},
        "text_config": {"model_type": "llama", "hidden_size": 256},
    },
}
TEXT = SimpleNamespace(hidden_size=256)


def tower_and_inputs(family, folder, max_tokens, size=(640, 360)):
    tower = random_tower(folder, CONFIGS[family] | {"model_type": family}, TEXT, max_tokens)
    return tower, *tower.prepare(tower.processor(), picture(*size))


def streamed_modules(tower, gpu):
    stream_weights(modules := load_modules(tower, torch.float16, gpu), gpu)
    return modules


class Watcher(TorchDispatchMode):
    """Notes the ops that run, those of them that read the stored weights, and the peak of the tensors they make."""

    def __init__(self, modules):
        super().__init__()
        self._weights = {each.untyped_storage().data_ptr() for each in (*modules.parameters(), *modules.buffers())}
        self.ops, self.ops_on_weights, self.alive, self.peak_bytes = set(), set(), {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        read = {storage.data_ptr() for storage in storages_in((args, kwargs))}
        self.ops.add(op.__name__)
        if read & self._weights:
            self.ops_on_weights.add(op.__name__)
        for storage in storages_in(result):
            if storage.data_ptr() not in read:
                self.alive[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, storage.data_ptr(), None)
        self.peak_bytes = max(self.peak_bytes, sum(self.alive.values()))
        return result


def storages_in(values):
    return [each.untyped_storage() for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


@pytest.mark.slow
@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("family", CONFIGS)
@torch.no_grad()
def test_it_matches_float32_within_its_memory_and_leaves_nothing(family, is_fused, device, tmp_path, monkeypatch):
    if not is_fused:
        monkeypatch.setattr("stoker.vision.on_gpu._ATTENTION_BACKENDS", [torch.nn.attention.SDPBackend.MATH])
    (tower, layout, inputs), gpu = tower_and_inputs(family, tmp_path, 140), Device(device)
    expected, modules = tower.embed(load_modules(tower, torch.float32, None), inputs), streamed_modules(tower, gpu)
    with Watcher(modules) as watcher:
        error = float((embed_on_gpu(tower, modules, inputs, gpu).cpu() - expected).norm() / expected.norm())
    print(f"error {error:.4f}, peak {watcher.peak_bytes >> 20} MiB of {tower.gpu_bytes(sum(layout.runs)) >> 20}")
    assert error < (0.02 if family == "gemma4" else 0.003)  # Gemma does not scale its scores, so they are sharp
    assert watcher.ops_on_weights == {"_to_copy.default"}
    assert not any("conv" in op or "cudnn" in op for op in watcher.ops)
    assert any("scaled_dot_product" in op for op in watcher.ops) is is_fused
    assert watcher.peak_bytes < tower.gpu_bytes(sum(layout.runs)) <= tower.gpu_bytes() and not watcher.alive


@pytest.mark.gpu
@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize(
    ("family", "max_tokens"), [("qwen3_5_moe", 2040), ("qwen3_5_moe", None), ("gemma4", 1120), ("idefics3", None)]
)
@torch.no_grad()
def test_the_largest_image_fits_in_the_block_that_is_lent(family, max_tokens, is_fused, tmp_path, monkeypatch):
    if not is_fused:
        monkeypatch.setattr("stoker.vision.on_gpu._ATTENTION_BACKENDS", [torch.nn.attention.SDPBackend.MATH])
    (tower, layout, inputs), gpu = tower_and_inputs(family, tmp_path, max_tokens, (2560, 2560)), Device("cuda")
    modules, nbytes = streamed_modules(tower, gpu), tower.gpu_bytes(sum(layout.runs))
    gpu.release_matmul_workspace()
    gpu.release_unused()
    torch.empty(nbytes, dtype=torch.uint8, device=gpu.torch)
    allocated, reserved = torch.accelerator.memory_allocated(), torch.accelerator.memory_reserved()
    assert embed_on_gpu(tower, modules, inputs, gpu).isfinite().all()
    gpu.release_matmul_workspace()
    assert torch.accelerator.memory_allocated() <= allocated
    assert torch.accelerator.memory_reserved() <= reserved + (32 << 20)  # tensors under 1 MiB have blocks of their own
    assert all(weight.is_pinned() for weight in modules.parameters())
