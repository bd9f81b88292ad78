"""Repacks each supported GGUF tensor type into its format's planes. Add a new type to `MATRIX_TYPES`.

Each function takes [blocks, bytes in a block] and returns the bytes of the planes, in their order. It may only move
bits and flip them.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from stoker.checkpoint.bits import Bytes, join, split, squeeze, unstride
from stoker.checkpoint.gguf.tensor_type import BLOCK_SIZES, NewerType, TensorType
from stoker.checkpoint.repacker import Repacker
from stoker.formats import FORMATS, Format, Planes

_TOP_BIT = 0x80  # flipping it turns a signed byte into an unsigned one whose zero is 128
_E4M3_NAN = 0x7F


def _floats(blocks: Bytes) -> Sequence[Bytes]:
    return (blocks,)


def _scaled_nibbles(blocks: Bytes) -> Sequence[Bytes]:
    scale, codes = split(blocks, blocks.shape[1] - 16, 16)
    return unstride(codes, 4, 16), scale


def _q2_0(blocks: Bytes) -> Sequence[Bytes]:
    scale, codes = split(blocks, 2, 16)
    return codes, scale


def _q4_1(blocks: Bytes) -> Sequence[Bytes]:
    scale, minimum, codes = split(blocks, 2, 2, 16)
    return unstride(codes, 4, 16), scale, _negated(minimum)


def _q5_0(blocks: Bytes) -> Sequence[Bytes]:
    scale, high, low = split(blocks, 2, 4, 16)
    return unstride(low, 4, 16), high, scale


def _q5_1(blocks: Bytes) -> Sequence[Bytes]:
    scale, minimum, high, low = split(blocks, 2, 2, 4, 16)
    return unstride(low, 4, 16), high, scale, _negated(minimum)


def _q8_0(blocks: Bytes) -> Sequence[Bytes]:
    scale, codes = split(blocks, 2, 32)
    codes ^= _TOP_BIT
    return codes, scale


def _q2_k(blocks: Bytes) -> Sequence[Bytes]:
    groups, codes, scale, offset = split(blocks, 16, 64, 2, 2)
    return unstride(codes, 2, 32), squeeze(groups, 4), scale, squeeze(groups, 4, 4), offset


def _q3_k(blocks: Bytes) -> Sequence[Bytes]:
    high, low, groups_low, groups_high, scale = split(blocks, 32, 64, 8, 4, 2)
    return unstride(low, 2, 32), unstride(high, 1, 32), unstride(groups_low, 4, 8), unstride(groups_high, 2, 4), scale


def _q4_k(blocks: Bytes) -> Sequence[Bytes]:
    return unstride(blocks[:, 16:], 4, 32), *_scales_and_offsets(blocks)


def _q5_k(blocks: Bytes) -> Sequence[Bytes]:
    high, low = split(blocks[:, 16:], 32, 128)
    return unstride(low, 4, 32), unstride(high, 1, 32), *_scales_and_offsets(blocks)


def _q6_k(blocks: Bytes) -> Sequence[Bytes]:
    low, high, groups, scale = split(blocks, 128, 64, 16, 2)
    groups ^= _TOP_BIT
    return unstride(low, 4, 64), unstride(high, 2, 32), groups, scale


def _iq4_xs(blocks: Bytes) -> Sequence[Bytes]:
    scale, groups_high, groups_low, codes = split(blocks, 2, 2, 4, 128)
    return unstride(codes, 4, 16), groups_low, groups_high, scale


def _iq3_s(blocks: Bytes) -> Sequence[Bytes]:
    scale, low, high, signs, groups = split(blocks, 2, 64, 8, 32, 4)
    return low, high, signs, groups, scale


def _iq3_xxs(blocks: Bytes) -> Sequence[Bytes]:
    scale, codes, words = split(blocks, 2, 64, 32)
    return codes, *_signs_and_scales(words), scale


def _iq2_s(blocks: Bytes) -> Sequence[Bytes]:
    scale, low, signs, high, groups = split(blocks, 2, 32, 32, 8, 8)
    return low, high, signs, groups, scale


def _iq2_xs(blocks: Bytes) -> Sequence[Bytes]:
    scale, pairs, groups = split(blocks, 2, 64, 8)
    low, high = pairs.view("<u2").astype(np.uint8), (pairs.view("<u2") >> 8).astype(np.uint8)
    return low, squeeze(high, 1), *_seven_bits(high, 1), groups, scale


def _iq2_xxs(blocks: Bytes) -> Sequence[Bytes]:
    scale, pairs = split(blocks, 2, 64)
    codes, words = split(pairs.reshape(-1, 8), 4, 4)
    return codes, *_signs_and_scales(words.reshape(-1, 32)), scale


def _iq1_s(blocks: Bytes) -> Sequence[Bytes]:
    """Each 32 weights have a 16-bit word: the top three bits of four codes, a 3-bit scale, and the offset's sign."""
    scale, low, words = split(blocks, 2, 32, 16)
    threes = _three_bits(words, 5)
    high, groups = threes[..., :4].reshape(len(blocks), -1), threes[..., 4]
    return low, *_planes_of_three(high), *_planes_of_three(groups), scale, squeeze(words[:, 1::2], 1, 7)


def _iq1_m(blocks: Bytes) -> Sequence[Bytes]:
    """Each 64 weights have a 16-bit word: four 3-bit scales, and a quarter of the block's F16 scale."""
    low, high, words = split(blocks, 32, 16, 8)
    groups = _three_bits(words, 4).reshape(len(blocks), -1)
    return low, high, *_planes_of_three(groups), squeeze(words[:, 1::2], 4, 4)


def _nvfp4(blocks: Bytes) -> Sequence[Bytes]:
    scales, codes = split(blocks, 4, 32)
    return unstride(codes, 4, 8), scales & np.uint8(0x7F)  # a scale has no sign, and llama.cpp ignores that bit


def _three_bits(data: Bytes, count: int) -> Bytes:
    """Returns the first `count` entries of three bits in each 16-bit word, along a new last dimension."""
    return (data.view("<u2")[..., None] >> 3 * np.arange(count) & 7).astype(np.uint8)


def _planes_of_three(entries: Bytes) -> Sequence[Bytes]:
    return squeeze(entries, 2), squeeze(entries, 1, 2)


def _negated(halves: Bytes) -> Bytes:
    return (halves.view("<u2") ^ _TOP_BIT << 8).view(np.uint8)


def _scales_and_offsets(blocks: Bytes) -> Sequence[Bytes]:
    """Unpacks a K-quant's eight scales and eight offsets, of six bits each.

    The first four of each take the low bits of four bytes. The last four have their top two bits in the high bits of
    those bytes, and their low four bits in `rest`.
    """
    scale, offset, scales, offsets, rest = split(blocks, 2, 2, 4, 4, 4)

    def six_bits(first: Bytes, shift: int) -> tuple[Bytes, Bytes]:
        return join(squeeze(first, 4), squeeze(rest, 4, shift)), join(squeeze(first, 2, 4), squeeze(first, 2, 6))

    return *six_bits(scales, 0), scale, *six_bits(offsets, 4), offset


def _signs_and_scales(data: Bytes) -> Sequence[Bytes]:
    """Unpacks 32-bit words that each hold four entries of seven sign bits, and then a 4-bit scale."""
    words = data.view("<u4")
    pairs = words & 0x3FFF | words << 2 & 0x3FFF0000
    signs = pairs & 0x007F007F | pairs << 1 & 0x7F007F00
    return *_seven_bits(signs.view(np.uint8), 0), squeeze((words >> 28).astype(np.uint8), 4)


def _seven_bits(data: Bytes, shift: int) -> Sequence[Bytes]:
    return squeeze(data, 4, shift), squeeze(data, 2, shift + 4), squeeze(data, 1, shift + 6)


MATRIX_TYPES: dict[TensorType, Callable[[Bytes], Sequence[Bytes]]] = {
    Type.F32: _floats,
    Type.F16: _floats,
    Type.BF16: _floats,
    Type.Q8_0: _q8_0,
    Type.Q4_0: _scaled_nibbles,
    Type.Q4_1: _q4_1,
    Type.Q5_0: _q5_0,
    Type.Q5_1: _q5_1,
    NewerType.Q2_0: _q2_0,
    Type.Q2_K: _q2_k,
    Type.Q3_K: _q3_k,
    Type.Q4_K: _q4_k,
    Type.Q5_K: _q5_k,
    Type.Q6_K: _q6_k,
    Type.IQ4_NL: _scaled_nibbles,
    Type.IQ4_XS: _iq4_xs,
    Type.IQ3_S: _iq3_s,
    Type.IQ3_XXS: _iq3_xxs,
    Type.IQ2_S: _iq2_s,
    Type.IQ2_XS: _iq2_xs,
    Type.IQ2_XXS: _iq2_xxs,
    Type.IQ1_S: _iq1_s,
    Type.IQ1_M: _iq1_m,
    Type.MXFP4: _scaled_nibbles,
    Type.NVFP4: _nvfp4,
    NewerType.F8_E4M3: _floats,
}

# Norms and biases are never quantised.
VECTOR_TYPES: dict[TensorType, torch.dtype] = {
    Type.F32: torch.float32,
    Type.F16: torch.float16,
    Type.BF16: torch.bfloat16,
}

# A matrix of these types may have an overall scale, in a tensor of its own. It goes into the format's last plane.
SCALED_TYPES = Type.NVFP4, NewerType.F8_E4M3


def format_of(type_: TensorType) -> Format:
    return FORMATS["fp8" if type_ == NewerType.F8_E4M3 else type_.name.lower()]


@cache
def _repacker(type_: TensorType) -> Callable[[Bytes], Sequence[Bytes]]:
    return _floats if MATRIX_TYPES[type_] is _floats else Repacker(MATRIX_TYPES[type_], BLOCK_SIZES[type_][1])


def to_planes(type_: TensorType, rows: Tensor, overall: Tensor | float = 1.0) -> Planes:
    """Repacks stored bytes of [..., rows, bytes in a row] into planes.

    `overall` is each matrix's scale, as [..., 1, 1], and is used only for SCALED_TYPES.
    """
    fmt, pieces = format_of(type_), _repacker(type_)(rows.numpy().reshape(-1, BLOCK_SIZES[type_][1]))
    planes = tuple(
        torch.from_numpy(piece.reshape(*rows.shape[:-1], -1)).view(plane.dtype)
        for piece, plane in zip(pieces, fmt.planes, strict=False)
    )
    if type_ not in SCALED_TYPES:
        return planes
    if type_ == Type.NVFP4:  # llama.cpp reads a scale of NaN as zero
        planes[1].masked_fill_(planes[1] == _E4M3_NAN, 0)
    return *planes, torch.as_tensor(overall).expand(*rows.shape[:-2], *fmt.planes[-1].shape(rows.shape[-2], 1))
