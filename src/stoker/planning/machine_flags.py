"""The flags with which `stoker plan` is told of a machine. This module must not import torch."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from stoker.errors import StokerError
from stoker.hardware.specifications import CardModel, Specification, parse_card, parse_ram
from stoker.options import declare, flag, parse_size

_RATE = re.compile(r"(\d{1,6}(?:\.\d*)?|\.\d+)\s*(.*)")
_BANDWIDTH_UNITS: dict[str, float] = {"": 1, "gb/s": 1, "gbs": 1, "gb": 1, "gib/s": 2**30 / 1e9, "tb/s": 1000}
_FLOPS_UNITS: dict[str, float] = {"": 1, "tflops": 1, "tflop/s": 1}
_LEAST_RATE = 0.01


@dataclass(frozen=True, kw_only=True)
class MachineFlags:
    """Rates are the makers' peak figures. One that is given by itself overrides the card's or the RAM's."""

    HELP_SECTION: ClassVar = "The machine (unset: this one)"

    card: str | None = declare(None, 'A card, such as "RTX 3060" or "RTX 4060 Ti 16GB".', placeholder="NAME")
    ram: str | None = declare(None, "Two channels of this RAM, such as ddr4-3200 or ddr5-6000.", placeholder="KIND")
    gpu_bandwidth: str | None = declare(
        None, "The card's memory bandwidth, as its maker states it.", placeholder="GB/S"
    )
    gpu_tflops: str | None = declare(None, "The card's dense BF16 TFLOPS.", placeholder="X")
    link_bandwidth: str | None = declare(None, "PCIe's peak bandwidth, such as 16 for 3.0 x16.", placeholder="GB/S")
    ram_bandwidth: str | None = declare(None, "RAM's peak bandwidth over all channels.", placeholder="GB/S")
    pinned_memory: str | None = declare(
        None, "Most RAM that the driver pins. Unset, half of RAM under WSL2, and otherwise all.", placeholder="SIZE"
    )

    def __post_init__(self) -> None:
        _ = self.specification, self.pinnable_bytes  # refuse a bad flag before the model is looked for

    @cached_property
    def card_model(self) -> CardModel | None:
        return None if self.card is None else parse_card(self.card)

    @cached_property
    def specification(self) -> Specification:
        ram_gb_s, slot_pcie = (None, 5) if self.ram is None else parse_ram(self.ram)
        card = self.card_model.specification(slot_pcie) if self.card_model else Specification()
        return Specification(
            gpu_gb_s=self._rate("gpu_bandwidth", _BANDWIDTH_UNITS) or card.gpu_gb_s,
            gpu_tflops=self._rate("gpu_tflops", _FLOPS_UNITS) or card.gpu_tflops,
            link_gb_s=self._rate("link_bandwidth", _BANDWIDTH_UNITS) or card.link_gb_s,
            ram_gb_s=self._rate("ram_bandwidth", _BANDWIDTH_UNITS) or ram_gb_s,
        )

    @cached_property
    def pinnable_bytes(self) -> int | None:
        return None if self.pinned_memory is None else parse_size("pinned_memory", self.pinned_memory, True)

    def _rate(self, name: str, units: dict[str, float]) -> float | None:
        if (text := getattr(self, name)) is None:
            return None
        match = _RATE.fullmatch(str(text).strip().lower())
        if not match or match[2] not in units or float(match[1]) < _LEAST_RATE:
            example = "50 TFLOPS" if units is _FLOPS_UNITS else "64 GB/s"
            raise StokerError(f"{flag(name)} needs a rate above zero, such as {example}, not {text!r}.")
        return float(match[1]) * units[match[2]]
