"""The makers' figures for common cards and kinds of RAM, so that a plan can estimate speed where none was measured.

This module must not import torch, because `stoker plan --help` imports it.
"""

import re
from dataclasses import dataclass

from stoker.errors import StokerError

_LANE_GB_S = {3: 0.985, 4: 1.969, 5: 3.938}  # by PCIe generation
_BRANDS = re.compile(r"nvidia|geforce|amd|radeon|rtx|rx|gpu|[^a-z0-9]")
_SIZE = re.compile(r"(?<![\d.])(\d{1,3})\s*(?:gib|gb|g)\b")
_RAM = re.compile(r"ddr\s*([345])[\s_-]*(\d{4})\s*(?:mhz|mt/s)?")
_RAM_CHANNELS = 2


@dataclass(frozen=True)
class Specification:
    """A machine's peak rates as their makers state them. An unknown one is None."""

    gpu_gb_s: float | None = None
    gpu_tflops: float | None = None
    link_gb_s: float | None = None
    ram_gb_s: float | None = None


@dataclass(frozen=True)
class CardModel:
    name: str
    gib: int
    gb_s: float
    # Dense BF16 with float32 sums: twice the float32 figure, or four times on an RX 9000. A laptop's clock depends on
    # its power limit, and its figure is for the highest.
    tflops: float
    pcie: int  # the generation
    lanes: int = 16
    is_variant: bool = False  # the name alone means another size of this card

    @property
    def reaches_any_address(self) -> bool:
        """As `Device.reaches_any_address` would be on this card."""
        return self.name.startswith("RTX")

    def specification(self, slot_pcie: int = 5) -> Specification:
        return Specification(self.gb_s, self.tflops, _LANE_GB_S[min(self.pcie, slot_pcie)] * self.lanes)


CARDS = (
    CardModel("RTX 3060", 12, 360, 25, 4),
    CardModel("RTX 3060", 8, 240, 25, 4, is_variant=True),
    CardModel("RTX 3060 Ti", 8, 448, 32, 4),
    CardModel("RTX 3070", 8, 448, 41, 4),
    CardModel("RTX 3070 Ti", 8, 608, 44, 4),
    CardModel("RTX 3080", 10, 760, 60, 4),
    CardModel("RTX 3080", 12, 912, 61, 4, is_variant=True),
    CardModel("RTX 3080 Ti", 12, 912, 68, 4),
    CardModel("RTX 3090", 24, 936, 71, 4),
    CardModel("RTX 3090 Ti", 24, 1008, 80, 4),
    CardModel("RTX 4060", 8, 272, 30, 4, 8),
    CardModel("RTX 4060 Laptop", 8, 256, 29, 4, 8),
    CardModel("RTX 4060 Ti", 8, 288, 44, 4, 8),
    CardModel("RTX 4060 Ti", 16, 288, 44, 4, 8),
    CardModel("RTX 4070", 12, 504, 58, 4),
    CardModel("RTX 4070 Laptop", 8, 256, 40, 4, 8),
    CardModel("RTX 4070 Super", 12, 504, 71, 4),
    CardModel("RTX 4070 Ti", 12, 504, 80, 4),
    CardModel("RTX 4070 Ti Super", 16, 672, 88, 4),
    CardModel("RTX 4080", 16, 717, 97, 4),
    CardModel("RTX 4080 Super", 16, 736, 104, 4),
    CardModel("RTX 4090", 24, 1008, 165, 4),
    CardModel("RTX 5060", 8, 448, 38, 5, 8),
    CardModel("RTX 5060 Ti", 8, 448, 47, 5, 8),
    CardModel("RTX 5060 Ti", 16, 448, 47, 5, 8),
    CardModel("RTX 5070", 12, 672, 62, 5),
    CardModel("RTX 5070 Ti", 16, 896, 88, 5),
    CardModel("RTX 5080", 16, 960, 113, 5),
    CardModel("RTX 5090", 32, 1792, 210, 5),
    CardModel("RX 7800 XT", 16, 624, 75, 4),
    CardModel("RX 7900 XT", 20, 800, 103, 4),
    CardModel("RX 7900 XTX", 24, 960, 123, 4),
    CardModel("RX 9060 XT", 8, 320, 103, 5),
    CardModel("RX 9060 XT", 16, 320, 103, 5),
    CardModel("RX 9070", 16, 640, 145, 5),
    CardModel("RX 9070 XT", 16, 640, 195, 5),
)


def parse_card(text: str) -> CardModel:
    """Finds a card by a name such as `RTX 3060`, `4060ti 16gb` or `NVIDIA GeForce RTX 4070 Laptop GPU`."""
    size = _SIZE.search(text.lower())
    named = _cards_named(_SIZE.sub("", text.lower()))
    found = [card for card in named if (card.gib == int(size[1]) if size else not card.is_variant)]
    if len(found) == 1:
        return found[0]
    if named:
        choices = " or ".join(f'"{card.name} {card.gib}GB"' for card in named)
        raise StokerError(f"--card {text!r} must be {choices}.")
    raise StokerError(
        f"--card {text!r} is none of {', '.join(dict.fromkeys(card.name for card in CARDS))}. Describe it with "
        "--gpu-memory, --gpu-bandwidth, --gpu-tflops and --link-bandwidth."
    )


def specification_of(name: str, total_bytes: int) -> Specification:
    """The figures of a card that its driver has named, if it is in the table."""
    card = min(_cards_named(name.lower()), key=lambda card: abs(card.gib * 2**30 - total_bytes), default=None)
    return card.specification() if card else Specification()


def parse_ram(text: str) -> tuple[float, int]:
    """Returns the GB/s of two channels of RAM such as `ddr4-3200`, and the newest PCIe that its mainboards have."""
    if not (match := _RAM.fullmatch(text.strip().lower())) or not int(match[2]):
        raise StokerError(
            f"--ram needs a kind and a speed, such as ddr4-3200 or ddr5-6000, not {text!r}. "
            "Its size is --host-memory, and --ram-bandwidth describes any other kind."
        )
    return int(match[2]) * 8 * _RAM_CHANNELS / 1000, int(match[1])  # by and large, DDR4 came with PCIe 4 at best


def _cards_named(name: str) -> list[CardModel]:
    return [card for card in CARDS if _BRANDS.sub("", card.name.lower()) == _BRANDS.sub("", name)]
