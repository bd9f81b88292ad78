"""Compiles the expert kernels for given tiles ahead of time, without weights or device memory."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import triton

from stoker.hardware.device import Device
from stoker.kernels.gpu import launch, matmul
from stoker.kernels.ops import Routed, Slots
from stoker.kernels.tables import Choice, Shape, Table, Tile, is_gemv


def current_target() -> Any:
    return triton.runtime.driver.active.get_current_target()


def shared_bytes(device: Device) -> int:
    """Returns the most shared memory that one program may use."""
    return triton.runtime.driver.active.utils.get_device_properties(device.torch.index)["max_shared_mem"]


def aim_at(target: Any) -> None:
    """Makes this process compile for the `target` GPU without opening it. No kernel can be launched afterwards."""
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)


def compile_tile(shape: Shape, product: int, tile: Tile) -> int:
    """Compiles a tile into Triton's disk cache, and returns the shared memory that it needs.

    `product` is 0 for the gate and up matmul, and 1 for the down matmul.
    """
    launches = launch.rehearse(partial(_call_experts, shape, [(tile, tile)]))
    return max(variant.compile().metadata.shared for variant in (launches[1:] if product else launches[:1]))


def check_table(device: Device, shape: Shape, table: Table) -> None:
    try:
        with launch.compiling(device, partial(_call_experts, shape, table.entries.values())):
            pass
    except Exception as error:  # each stage of the compiler raises its own types
        raise ValueError(f"a tile does not compile for this device ({last_line(error)})") from None


def last_line(error: BaseException) -> str:
    """Returns the end of an error's message, because the compiler's messages start with the source code."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1][:200]


def _call_experts(shape: Shape, choices: Iterable[Choice]) -> None:
    layout, empty = shape.layout, partial(torch.empty, device="meta")
    routes, out = empty(1, shape.top_k, dtype=torch.int32), empty(1, shape.top_k, layout.hidden, dtype=torch.bfloat16)
    routed = Routed(out[:, 0], routes, empty(1, shape.top_k, dtype=torch.float32))
    slots = Slots(empty(shape.experts * layout.record_bytes, dtype=torch.uint8), empty(1, dtype=torch.int64))
    for choice in choices:
        groups = None if is_gemv(choice) else empty(2 * shape.experts, dtype=torch.int32)
        matmul.experts(routed, layout, slots, groups, out, choice)
        if groups is None:
            matmul.experts(replace(routed, share=empty(3, dtype=torch.int32)), layout, slots, None, out, choice)
