import torch

from stoker.hardware.device import Device
from stoker.hardware.memory import host_bytes


def test_gather_and_scatter_move_their_extents_and_nothing_else(target):
    kernels, torch_device = target
    device = Device(torch_device.type)
    parts = [(70_000, 16, 16), (160, 32, 69_008), (100_000, 80_000, 0), (110_000, 70_000, 8208)]
    extents = host_bytes(len(parts) * 24, device).view(torch.int64).view(-1, 3).copy_(torch.tensor(parts))
    source, staging = torch.randint(1, 256, (120_000,), dtype=torch.uint8), host_bytes(90_000, device)
    memory, target = source.to(torch_device), torch.zeros_like(source, device=torch_device)
    kernels.gather(memory, extents, staging)
    kernels.scatter(target, extents, staging)
    device.synchronize()
    staged, scattered = torch.zeros_like(staging), torch.zeros_like(source)
    for offset, at, nbytes in parts:
        staged[at:][:nbytes] = scattered[offset:][:nbytes] = source[offset:][:nbytes]
    assert torch.equal(staging, staged)
    assert torch.equal(target.cpu(), scattered)
