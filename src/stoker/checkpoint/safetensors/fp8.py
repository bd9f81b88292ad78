"""E4M3 codes with a scale for each tensor, row or block. However it is spelt, the scale multiplies."""

import torch
from torch import Tensor

from stoker.checkpoint.safetensors.scheme import Array, Module, Scheme
from stoker.checkpoint.safetensors.table import FLOATS
from stoker.formats import Planes
from stoker.formats.floating import FP8, FP8_BLOCK

SCALE_KEYS = "weight_scale_inv", "weight_scale", "scale"  # DeepSeek-V3; compressed-tensors and ModelOpt; DeepSeek-V4

_SCALE_TYPES = *FLOATS, "F8_E8M0", "U8"
_OURS = FP8_BLOCK.planes[-1]


def scheme(module: Module) -> Scheme | None:
    key = next((key for key in SCALE_KEYS if key in module.entries), None)
    if module.dtype("weight") != "F8_E4M3" or key is None:
        return None
    if module.transposed:
        raise module.entry("weight").refusal("is FP8, and such a stack may or may not be transposed")
    codes, shape = module.array("weight", ["F8_E4M3"], (module.rows, module.cols)), module.shape(key)
    if shape in ((module.rows,), (module.rows, 1)):
        return Scheme(FP8, (codes, module.array(key, _SCALE_TYPES, shape)), _per_row)
    if module.is_scalar(key):
        return Scheme(FP8, (codes, module.scalar(key, _SCALE_TYPES)), _per_row)
    return _per_block(module, codes, key)


def _per_row(codes: Tensor, scales: Tensor) -> Planes:
    return codes, _floats(scales).expand(-1, codes.shape[1], 1)


def _per_block(module: Module, codes: Array, key: str) -> Scheme:
    """Blocks at the edges may be partial, so their size is the config's and cannot be told from shapes."""
    match module.announced("weight_block_size") + module.announced("block_structure"):
        case [[int(height), int(width)], *_] if height > 0 and width > 0:
            pass
        case _:
            height = width = 128
    if height % (2 * _OURS.rows) or width % _OURS.cols:  # twice, for stacks whose gate and up rows alternate
        raise module.entry(key).refusal(f"scales FP8 in blocks of {height} by {width}, which we cannot run")
    down, across = -(-module.rows // height), -(-module.cols // width)
    shape = (down, 1, across, 1) if len(module.shape(key)) == 4 else (down, across)  # ModelOpt keeps the ones
    array = module.array(key, _SCALE_TYPES, shape, f"FP8 in blocks of {height} by {width}", rows=height)

    def to_planes(codes: Tensor, scales: Tensor) -> Planes:
        rows, cols = _OURS.shape(*codes.shape[1:])
        spread = _floats(scales).repeat_interleave(height // _OURS.rows, 1).repeat_interleave(width // _OURS.cols, 2)
        return codes, spread[:, :rows, :cols]

    return Scheme(FP8_BLOCK, (codes, array), to_planes)


def _floats(scales: Tensor) -> Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
