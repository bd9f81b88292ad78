"""AWQ's GEMM layout. Everything is transposed, and an int32 holds one column of rows 0, 2, 4, 6, 1, 3, 5 and 7."""

import numpy as np
import torch
from torch import Tensor

from stoker.checkpoint.safetensors.int4 import UnpackedRows, group_of, int4_scheme, nibbles
from stoker.checkpoint.safetensors.scheme import ModuleTensors, Scheme, StoredArray
from stoker.checkpoint.safetensors.table import FLOATS


def scheme(module: ModuleTensors) -> Scheme | None:
    if "qweight" not in module.entries or str(module.settings.get("quant_method")).lower() != "awq":
        return None
    shape = module.cols, module.rows // 8
    codes = module.array("qweight", ["I32"], shape, "4-bit AWQ", rows=8, transposed=True)
    group, arrays = scales_and_zeros(module, "4-bit AWQ")
    return int4_scheme(module, group, [codes, *arrays], _to_rows)


def scales_and_zeros(module: ModuleTensors, purpose: str) -> tuple[int, list[StoredArray]]:
    """Returns the group size, and the arrays of scales and zero points. GPTQ stores those in the same shapes."""
    if module.rows % 8:
        raise module.entry("qweight").refusal(f"cannot hold the config's {module.rows} rows in words of eight")
    group = group_of(module, "scales", 0)
    groups = -(-module.cols // group)
    return group, [
        module.array("scales", FLOATS, (groups, module.rows), purpose, transposed=True),
        module.array("qzeros", ["I32"], (groups, module.rows // 8), purpose, rows=8, transposed=True),
    ]


def _to_rows(words: Tensor, scales: Tensor, zeros: Tensor) -> UnpackedRows:
    return _transposed(words), scales.mT, nibbles(zeros).unflatten(2, (-1, 2, 4)).mT.flatten(2).mT


def _transposed(words: Tensor) -> Tensor:
    """Transposes packed codes. Eight columns' words form a square of nibbles, whose corners are swapped at 3 sizes."""
    count, cols, width = words.shape
    squares = words.numpy().view(np.uint32).copy()
    for size, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        upper, lower = squares.reshape(-1, 2, size * width).swapaxes(0, 1)
        change = (upper >> 4 * size ^ lower) & mask
        lower ^= change
        upper ^= change << 4 * size
    by_row = squares.view(np.int32).reshape(count, cols // 8, 2, 4, width).transpose(0, 4, 3, 2, 1)
    return torch.from_numpy(np.ascontiguousarray(by_row)).view(count, 8 * width, cols // 8)
