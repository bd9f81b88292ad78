import gc

import pytest
import torch

from stoker.hardware.device import Device
from stoker.hardware.memory import host_bytes


@pytest.mark.gpu
def test_a_capture_survives_garbage_that_holds_pinned_memory():
    device = Device("cuda")
    total, held = torch.zeros(1, device=device.torch), [host_bytes(1 << 20, device)]

    def work():
        cycle = [held.pop()]
        cycle.append(cycle)
        del cycle
        containers = [[] for _ in range(100_000)]  # more than enough to start a collection
        total.add_(len(containers))

    device.capture(work)()
    assert total.item() == 100_000 and gc.isenabled()
