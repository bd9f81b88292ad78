"""FP8: E4M3 codes with a scale per tensor, row or block. The scale multiplies, even when named `weight_scale_inv`."""

import torch
from torch import Tensor

from stoker.checkpoint.safetensors.scheme import ModuleTensors, Scheme, StoredArray
from stoker.checkpoint.safetensors.table import FLOATS
from stoker.formats import Planes
from stoker.formats.floating import FP8, FP8_BLOCK

SCALE_KEYS = "weight_scale_inv", "weight_scale", "scale"  # DeepSeek-V3; compressed-tensors and ModelOpt; DeepSeek-V4

_SCALE_TYPES = *FLOATS, "F8_E8M0", "U8"
_SCALE_PLANE = FP8_BLOCK.planes[-1]


def scheme(module: ModuleTensors) -> Scheme | None:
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


def _per_block(module: ModuleTensors, codes: StoredArray, key: str) -> Scheme:
    """Reads block-scaled FP8. Edge blocks may be partial, so the block size comes from the config, not the shapes."""
    match module.setting_values("weight_block_size") + module.setting_values("block_structure"):
        case [[int(height), int(width)], *_] if height > 0 and width > 0:
            pass
        case _:
            height = width = 128
    # The height must be twice ours, because gate and up rows alternate in some stacks.
    if height % (2 * _SCALE_PLANE.rows) or width % _SCALE_PLANE.cols:
        raise module.entry(key).refusal(f"scales FP8 in blocks of {height} by {width}, which we cannot run")
    down, across = -(-module.rows // height), -(-module.cols // width)
    shape = (down, 1, across, 1) if len(module.shape(key)) == 4 else (down, across)  # ModelOpt keeps the 1s
    array = module.array(key, _SCALE_TYPES, shape, f"FP8 in blocks of {height} by {width}", rows=height)

    def to_planes(codes: Tensor, scales: Tensor) -> Planes:
        rows, cols = _SCALE_PLANE.shape(*codes.shape[1:])
        spread = _floats(scales).repeat_interleave(height // _SCALE_PLANE.rows, 1)
        spread = spread.repeat_interleave(width // _SCALE_PLANE.cols, 2)
        return codes, spread[:, :rows, :cols]

    return Scheme(FP8_BLOCK, (codes, array), to_planes)


def _floats(scales: Tensor) -> Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
