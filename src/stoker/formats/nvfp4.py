"""NVFP4: weight = code * group scale * multiplier.

Codes are E2M1, two to a byte, the even column in the low nibble. Each 16 columns share a scale, an FP8 E4M3
magnitude. Checkpoints have one float32 multiplier per tensor; we repeat it every 16 rows, so that tensors with
different multipliers stack into one matrix without loss.
"""

import torch
from torch import Tensor

from stoker.formats import noise
from stoker.formats.base import Format, Plane, Planes

GROUP = 16
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_RANDOM_SCALES = (0x30, 0x40)  # the bytes of 0.5 and 2
_RANDOM_RMS = 3.44  # of a uniform code times such a scale


class Nvfp4(Format):
    name = "nvfp4"
    id = 1
    planes = (Plane(torch.uint8, cols=2), Plane(torch.uint8, cols=GROUP), Plane(torch.float32, rows=16, cols=None))
    col_multiple = 2 * GROUP  # the GPU reads scales in pairs

    def from_tensors(self, codes: Tensor, scales: Tensor, multiplier: float) -> Planes:
        return codes, scales.view(torch.uint8), torch.full(self.planes[2].shape(len(codes), 1), multiplier)

    def decode(self, planes: Planes) -> Tensor:
        codes, scales, multipliers = planes
        table = torch.tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)], device=codes.device)
        values = table[torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1).long()]
        values *= scales.view(torch.float8_e4m3fn).float().repeat_interleave(GROUP, dim=1)
        return values * multipliers.repeat_interleave(self.planes[2].rows, dim=0)[: len(codes)]

    def random(self, rows: int, cols: int, std: float, seed: int) -> Planes:
        codes = noise.uniform_bytes(rows, cols // 2, 0, 256, seed)
        scales = noise.uniform_bytes(rows, cols // GROUP, *_RANDOM_SCALES, seed)
        return self.from_tensors(codes, scales, std / _RANDOM_RMS * (0.9 + seed % 21 / 100))


NVFP4 = Nvfp4()
