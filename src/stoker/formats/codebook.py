"""GGUF's IQ types, whose codes index the rows of a codebook. The codebooks come from the `gguf` package."""

from typing import Any

from gguf import quants

from stoker.formats.base import Format, floats
from stoker.formats.field import Field, Kind
from stoker.formats.integer import centred

_PER_256 = floats(Kind.F16, 256)
_LEVELS = Field(Kind.TABLE, 4, table=tuple(quants.IQ4_NL.kvalues))


def _grid(source: Any, sign_bits: int, group: int, step: float) -> Format:
    source.init_grid()
    entries, cols = source.grid_shape
    codes = Field(Kind.TABLE, entries.bit_length() - 1, cols, table=tuple(source.grid.astype(int).ravel().tolist()))
    scale = Field(Kind.INT, 4, group, zero=-0.5, step=step)
    return Format(source.qtype.name.lower(), codes, (scale, _PER_256), signs=Field(Kind.SIGNS, sign_bits, 8))


IQ4_NL = Format("iq4_nl", _LEVELS, (floats(Kind.F16, 32),))
IQ4_XS = Format("iq4_xs", _LEVELS, (centred(6, 32), _PER_256))
IQ3_S = _grid(quants.IQ3_S, sign_bits=8, group=32, step=2)
IQ3_XXS = _grid(quants.IQ3_XXS, sign_bits=7, group=32, step=0.5)
IQ2_S = _grid(quants.IQ2_S, sign_bits=8, group=16, step=0.25)
IQ2_XS = _grid(quants.IQ2_XS, sign_bits=7, group=16, step=0.25)
IQ2_XXS = _grid(quants.IQ2_XXS, sign_bits=7, group=32, step=0.25)

CODEBOOK = IQ4_NL, IQ4_XS, IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS
