"""What candidates are timed on: one layer of random experts, routing for it, and the reference result."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from stoker.formats.field import Kind
from stoker.hardware.device import Device
from stoker.hardware.memory import device_bytes
from stoker.kernels import reference
from stoker.kernels.check.inputs import random_record
from stoker.kernels.ops import Routed, Slots
from stoker.kernels.tables import Shape

_DISTINCT_EXPERTS = 7  # the others are copies, so that the reference has few experts to decode
_SKEW = 0.8  # the standard deviation of the logarithm of an expert's popularity
_BF16_TOLERANCE, _TOLERANCE = 5e-3, 1e-2  # tensor cores round the weights of formats other than BF16
_ROW_SLACK = 4  # a single row may be this many times as wrong; it would hardly show in the overall error


def draw_routes(shape: Shape, tokens: int, draw: int, trace: np.ndarray | None = None) -> Tensor:
    """Returns routes of [tokens, top_k]. Fewer tokens get a prefix of the same draw, so that times rise smoothly."""
    rng = np.random.default_rng(draw)
    if trace is not None:
        first, layer = rng.integers(len(trace)), rng.integers(trace.shape[1])
        return torch.from_numpy(trace[(first + np.arange(tokens)) % len(trace), layer]).int()
    scores = _SKEW * rng.standard_normal(shape.experts) + rng.gumbel(size=(tokens, shape.experts))
    return torch.from_numpy(scores).topk(shape.top_k).indices.int()


def random_experts(shape: Shape, device: Device) -> Slots:
    layout = shape.layout
    memory = device_bytes(shape.experts * layout.record_bytes, device)
    records = memory.view(shape.experts, -1)
    for expert in range(min(shape.experts, _DISTINCT_EXPERTS)):
        records[expert::_DISTINCT_EXPERTS] = random_record(layout, expert).to(device.torch)
    return Slots(memory, torch.arange(shape.experts, device=device.torch) * layout.record_bytes)


@dataclass(frozen=True)
class Workload:
    """The layer's inputs and expected output for one token count."""

    routed: Routed  # a CUDA graph holds these tensors, so each draw is copied into their routes
    draws: list[Tensor]  # alternative routings
    out: Tensor
    expected: Tensor  # in float32, for the first draw
    tolerance: float

    @classmethod
    def make(cls, shape: Shape, slots: Slots, tokens: int, draws: int, trace: np.ndarray | None) -> "Workload":
        device, layout, generator = slots.memory.device, shape.layout, torch.Generator().manual_seed(0)
        x = torch.randn(tokens, layout.hidden, generator=generator).bfloat16().to(device)
        weights = (0.5 + torch.rand(tokens, shape.top_k, generator=generator)).to(device)
        routes = [draw_routes(shape, tokens, draw, trace).to(device) for draw in range(draws)]
        routed = Routed(x, routes[0].clone(), weights)
        expected = reference.experts(replace(routed, routes=routes[0] % _DISTINCT_EXPERTS), layout, slots)
        is_bf16 = all(fmt.codes.kind == Kind.BF16 for fmt in (layout.gate, layout.up, layout.down))
        out = torch.empty_like(expected, dtype=torch.bfloat16)
        return cls(routed, routes, out, expected, _BF16_TOLERANCE if is_bf16 else _TOLERANCE)

    def reset(self) -> None:
        self.routed.routes.copy_(self.draws[0])
        self.out.fill_(torch.nan)

    def error(self) -> float:
        """Returns the relative L2 error of `out`, or its worst row's over `_ROW_SLACK` if larger. NaN if a row is
        unset.
        """
        errors, sizes = (self.expected - self.out).norm(dim=-1), self.expected.norm(dim=-1)
        worst = (errors / sizes.clamp(min=sizes.mean())).max()
        return float(torch.maximum(errors.norm() / sizes.norm(), worst / _ROW_SLACK))
