"""Seeded random tensors at any shape, scaled so that activations stay of order one."""

import math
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

    def has(self, module: str) -> bool:
        return True

    def format_of(self, ref: MatrixRef) -> Format:
        if ref.role == "expert":
            return self._expert_format
        return self._announced if ref.role == "linear" and self._quantisation.covers(ref.module) else BF16

    def matrix(self, ref: MatrixRef) -> Planes:
        seed = _seed(f"{ref.module} {ref.stacked}")
        return noise.random_planes(self.format_of(ref), ref.rows, ref.cols, ref.cols**-0.5, seed)

    def bias(self, ref: MatrixRef) -> Tensor:
        return self.vector(f"{ref.module} {ref.stacked}.bias", ref.rows)

    def vector(self, name: str, *shape: int) -> Tensor:
        values = noise.normal(1, math.prod(shape), 0.1, _seed(name)).reshape(shape).float()
        return values + (0 if name.endswith(".bias") else 1)


def _seed(name: str) -> int:
    return zlib.crc32(name.encode())
