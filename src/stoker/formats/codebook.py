"""GGUF's IQ types, whose codes index the rows of a codebook. The codebooks come from the `gguf` package."""

from typing import Any

import numpy as np
from gguf import quants

from stoker.formats.base import Format, floats
from stoker.formats.field import Field, Kind
from stoker.formats.integer import centred

_PER_256 = floats(Kind.F16, 256)
_LEVELS = Field(Kind.TABLE, 4, table=tuple(quants.IQ4_NL.kvalues))


def _rows(source: Any) -> np.ndarray:
    source.init_grid()
    return source.grid.astype(int).reshape(source.grid_shape)


def _codes(rows: np.ndarray) -> Field:
    return Field(Kind.TABLE, len(rows).bit_length() - 1, rows.shape[1], table=tuple(rows.ravel().tolist()))


def _grid(source: Any, sign_bits: int, group: int, step: float) -> Format:
    codes, scale = _codes(_rows(source)), Field(Kind.INT, 4, group, zero=-0.5, step=step)
    return Format(source.qtype.name.lower(), codes, (scale, _PER_256), signs=Field(Kind.SIGNS, sign_bits, 8))


IQ4_NL = Format("iq4_nl", _LEVELS, (floats(Kind.F16, 32),))
IQ4_XS = Format("iq4_xs", _LEVELS, (centred(6, 32), _PER_256))
IQ3_S = _grid(quants.IQ3_S, sign_bits=8, group=32, step=2)
IQ3_XXS = _grid(quants.IQ3_XXS, sign_bits=7, group=32, step=0.5)
IQ2_S = _grid(quants.IQ2_S, sign_bits=8, group=16, step=0.25)
IQ2_XS = _grid(quants.IQ2_XS, sign_bits=7, group=16, step=0.25)
IQ2_XXS = _grid(quants.IQ2_XXS, sign_bits=7, group=32, step=0.25)

# An IQ1 weight is -1, 0 or 1, moved up or down by an eighth. IQ1_S has one direction for 32 weights, which is a zero
# point. IQ1_M has one for each code, so we take it as the code's top bit, and count in eighths.
_TERNARY = _rows(quants.IQ1_S)
IQ1_S = Format(
    "iq1_s",
    _codes(_TERNARY),
    (Field(Kind.INT, 3, 32, zero=-0.5, step=2), _PER_256),
    (Field(Kind.INT, 1, 32, zero=0.5, step=0.25),),
    zero_point=True,
)
IQ1_M = Format(
    "iq1_m",
    _codes(np.concatenate([8 * _TERNARY + 1, 8 * _TERNARY - 1])),
    (Field(Kind.INT, 3, 16, zero=-0.5, step=0.25), _PER_256),
)

CODEBOOK = IQ4_NL, IQ4_XS, IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, IQ1_S, IQ1_M
