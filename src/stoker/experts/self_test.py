"""Tests two things that the fast schedule needs of a GPU's driver: graph replay, and the handshake with the CPU."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from stoker.experts.bank import ExpertBank
from stoker.experts.host import HostExperts
from stoker.experts.schedule import DeviceExperts, HostSchedule
from stoker.formats import BF16, ExpertLayout
from stoker.hardware.device import Device
from stoker.kernels import _native, reference
from stoker.kernels.cpu import start_worker
from stoker.kernels.interface import Kernels
from stoker.kernels.mailbox import TRIAL_WAIT_SECONDS
from stoker.kernels.ops import Routed

_LAYOUT = ExpertLayout(64, 64, BF16, BF16, BF16)
_TOLERANCE = 0.05  # a stale or missing answer is off by about 1
_LATE_ANSWER_SECONDS = 0.05


def self_test(device: Device, kernels: Kernels, *, graphs: bool, handshake: bool) -> str | None:
    """Runs the tests that are asked for, and describes the first failure. Returns None if they pass."""
    for name, asked, test in (
        ("graph replay", graphs, _test_replay),
        ("the handshake with the CPU", handshake, partial(_test_handshake, graphs=graphs)),
    ):
        try:
            if asked and not test(device, kernels):
                return f"{name} gave a wrong result"
        except Exception as error:  # whatever a driver or a compiler raises
            return f"{name} failed ({(str(error).strip() or repr(error)).splitlines()[0]})"
    return None


def _captured(device: Device, kernels: Kernels, work: Callable[[], None]) -> Callable[[], None]:
    work()  # kernels cannot compile during a capture
    return device.capture(work, alone=True) if device.is_gpu else kernels.capture(work)


def _test_replay(device: Device, kernels: Kernels) -> bool:
    rows = torch.ones(1, 1, _LAYOUT.hidden, dtype=torch.bfloat16, device=device.torch)
    routes, total = rows.new_zeros(1, 1, dtype=torch.int32), rows.new_zeros(1, _LAYOUT.hidden, dtype=torch.float32)
    replay = _captured(device, kernels, lambda: kernels.combine(rows, routes, None, total, 1.0))
    for value in (2, 4):
        rows.fill_(value)
        replay()
    return bool((total.cpu() == 1 + 2 + 4).all())


def _test_handshake(device: Device, kernels: Kernels, graphs: bool) -> bool:
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(_LAYOUT.record_bytes // 2, generator=generator) / _LAYOUT.hidden**0.5
    bank = ExpertBank([_LAYOUT], 1, weights.bfloat16().view(torch.uint8))
    inputs = torch.randn(3, 1, _LAYOUT.hidden, generator=generator).bfloat16()
    routes, ones = torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1)
    routed = Routed(inputs[0].to(device.torch, copy=True), routes.to(device.torch), ones.to(device.torch))
    total = routed.weights.new_zeros(1, _LAYOUT.hidden)
    host = HostExperts(device, bank, 1, 1, 1, longest_wait_seconds=TRIAL_WAIT_SECONDS)
    try:
        schedule = HostSchedule(kernels, host, device)
        work = partial(schedule.run, 0, routed, DeviceExperts(lambda *_: None), total, 1.0)
        step = _captured(device, kernels, work) if graphs else work

        def is_right(x: Tensor) -> bool:
            routed.x.copy_(x)
            total.zero_()
            step()
            expected = reference.experts(Routed(x, routes, ones), _LAYOUT, bank.layer(0))[0]
            return bool((total.cpu() - expected).norm() <= _TOLERANCE * expected.norm()) and not host.mailbox.failed

        host.wake()
        if not is_right(inputs[1]):
            return False
        with _answering_late(host, bank):
            return is_right(inputs[2])
    finally:
        host.stop()


@contextmanager
def _answering_late(host: HostExperts, bank: ExpertBank) -> Iterator[None]:
    """Replaces the host's worker by one that starts only when the device is already waiting.

    A toy expert is answered within microseconds, so a wait that read its flag only once would otherwise pass.
    """

    def start_late() -> _native.Worker:
        time.sleep(_LATE_ANSWER_SECONDS)
        return start_worker(host.mailbox, bank.records, bank.layouts, 1)

    host.stop()
    with ThreadPoolExecutor(1) as thread:
        worker = thread.submit(start_late)
        try:
            yield
        finally:
            worker.result().stop()
