"""The ops in Triton. Each module holds private kernels and their public launchers; `ops.py` says what they compute."""

from functools import partial

from stoker.hardware.device import Device
from stoker.kernels.gpu import (
    attention,
    cache,
    clock,
    copies,
    delta_net,
    launch,
    mailbox,
    matmul,
    rotary,
    routing,
    rows,
)


class GpuKernels:
    def __init__(self, device: Device) -> None:
        self.capture = device.capture
        self.compiling = partial(launch.compiling, device)
        self.address_of = lambda host: copies.address_of(host, device.torch)

    embed = staticmethod(rows.embed)
    rms_norm = staticmethod(rows.rms_norm)
    linear = staticmethod(matmul.linear)
    gated = staticmethod(matmul.gated)
    rope_store = staticmethod(rotary.rope_store)
    attention = staticmethod(attention.attention)
    delta_net = staticmethod(delta_net.delta_net)
    route = staticmethod(routing.route)
    group_routes = staticmethod(routing.group_routes)
    experts = staticmethod(matmul.experts)
    combine = staticmethod(routing.combine)
    assign = staticmethod(cache.assign)
    fetch = staticmethod(copies.fetch)
    promote = staticmethod(copies.promote)
    gather = staticmethod(copies.gather)
    scatter = staticmethod(copies.scatter)
    add_clock = staticmethod(clock.add_clock)
    post = staticmethod(mailbox.post)
    await_answer = staticmethod(mailbox.await_answer)
