"""Seeded random tensors at any shape, scaled so that activations stay of order one."""

import zlib

from torch import Tensor

from stoker.checkpoint.config import Quantisation
from stoker.checkpoint.source import MatrixRef
from stoker.errors import StokerError
from stoker.formats import BF16, FORMATS, Format, Planes, noise


class RandomSource:
    def __init__(self, quantisation: Quantisation, expert_format: str | None) -> None:
        if quantisation.format_name not in FORMATS and not expert_format:
            raise StokerError(
                f"The config names the format {quantisation.format_name!r}, which we cannot run. "
                f"Pick one of {', '.join(FORMATS)} with --random-format."
            )
        self._quantisation = quantisation
        self._announced = FORMATS.get(quantisation.format_name, BF16)
        self._expert_format = FORMATS[expert_format] if expert_format else self._announced

    def format_of(self, ref: MatrixRef) -> Format:
        if ref.role == "expert":
            return self._expert_format
        return self._announced if ref.role == "linear" and self._quantisation.covers(ref.module) else BF16

    def matrix(self, ref: MatrixRef) -> Planes:
        return self.format_of(ref).random(ref.rows, ref.cols, ref.cols**-0.5, _seed(f"{ref.module} {ref.stacked}"))

    def vector(self, name: str, size: int) -> Tensor:
        return noise.normal(1, size, 0.1, _seed(name))[0].float() + (0 if name.endswith(".bias") else 1)


def _seed(name: str) -> int:
    return zlib.crc32(name.encode())
