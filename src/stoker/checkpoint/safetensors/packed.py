"""The `pack-quantized` int4 of compressed-tensors. Codes and zero points are both stored with 8 added."""

from torch import Tensor

from stoker.checkpoint.safetensors.int4 import UnpackedRows, group_of, int4_scheme, nibbles
from stoker.checkpoint.safetensors.scheme import ModuleTensors, Scheme
from stoker.checkpoint.safetensors.table import FLOATS


def scheme(module: ModuleTensors) -> Scheme | None:
    if module.dtype("weight_packed") != "I32":
        return None
    rows, cols = module.rows, module.cols
    for bits in module.setting_values("num_bits"):
        if isinstance(bits, int) and bits != 4 and module.shape("weight_packed") == (rows, cols * bits // 32):
            raise module.entry("weight_packed").refusal(f"holds {bits}-bit integers, and we read 4-bit ones")
    codes = module.array("weight_packed", ["I32"], (rows, cols // 8), "int4")
    group = group_of(module, "weight_scale", 1)
    groups = -(-cols // group)
    arrays = [codes, module.array("weight_scale", FLOATS, (rows, groups), "int4")]
    if "weight_zero_point" in module.entries:
        arrays.append(module.array("weight_zero_point", ["I32"], (-(-rows // 8), groups), "int4", rows=8))
    ordered = "weight_g_idx" in module.entries
    return int4_scheme(module, group, arrays, _to_rows, "weight_g_idx" if ordered else None, ordered)


def _to_rows(words: Tensor, scales: Tensor, zeros: Tensor | None = None) -> UnpackedRows:
    return words, scales, None if zeros is None else nibbles(zeros.mT).mT[:, : words.shape[1]]
