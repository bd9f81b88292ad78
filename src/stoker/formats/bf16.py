"""BF16: one plane, the weights themselves."""

import torch
from torch import Tensor

from stoker.formats import noise
from stoker.formats.base import Format, Plane, Planes


class Bf16(Format):
    name = "bf16"
    id = 0
    planes = (Plane(torch.bfloat16),)
    col_multiple = 1

    def decode(self, planes: Planes) -> Tensor:
        return planes[0].float()

    def random(self, rows: int, cols: int, std: float, seed: int) -> Planes:
        return (noise.normal(rows, cols, std, seed),)


BF16 = Bf16()
