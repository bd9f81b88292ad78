"""Formats whose codes are evenly spaced: GGUF's Q types, and the int4 of AWQ, GPTQ and compressed-tensors."""

from functools import cache

from stoker.formats.base import Format, floats
from stoker.formats.field import Field, Kind

_PER_32, _PER_256 = floats(Kind.F16, 32), floats(Kind.F16, 256)


def _unsigned(bits: int, cols: int = 1) -> Field:
    return Field(Kind.INT, bits, cols)


def centred(bits: int, cols: int = 1) -> Field:
    return Field(Kind.INT, bits, cols, zero=1 << bits - 1)


Q2_0 = Format("q2_0", Field(Kind.INT, 2, zero=1), (floats(Kind.F16, 64),))
Q4_0 = Format("q4_0", centred(4), (_PER_32,))
Q5_0 = Format("q5_0", centred(5), (_PER_32,))
Q8_0 = Format("q8_0", centred(8), (_PER_32,))
Q4_1 = Format("q4_1", _unsigned(4), (_PER_32,), (_PER_32,))  # the offset is the file's minimum, negated
Q5_1 = Format("q5_1", _unsigned(5), (_PER_32,), (_PER_32,))

Q2_K = Format("q2_k", _unsigned(2), (_unsigned(4, 16), _PER_256), (_unsigned(4, 16), _PER_256))
Q3_K = Format("q3_k", centred(3), (centred(6, 16), _PER_256))
Q4_K = Format("q4_k", _unsigned(4), (_unsigned(6, 32), _PER_256), (_unsigned(6, 32), _PER_256))
Q5_K = Format("q5_k", _unsigned(5), (_unsigned(6, 32), _PER_256), (_unsigned(6, 32), _PER_256))
Q6_K = Format("q6_k", centred(6), (centred(8, 16), _PER_256))

INT4_GROUPS = (128, 64, 32, 16)  # a larger group is stored as several of these, with its scale repeated


def int4(group: int, scale: Kind, *, zero_point: bool, ordered: bool = False) -> Format:
    """Returns an int4 format. Without a zero point, code 8 is zero. A zero point takes a byte, as GPTQ's can be 16."""
    return _int4(group, scale, zero_point, ordered)


@cache  # formats are compared by identity, so equal arguments must give the same object
def _int4(group: int, scale: Kind, zero_point: bool, ordered: bool) -> Format:
    name = f"int4_g{group}_{scale.name.lower()}{'_zp' * zero_point}{'_ordered' * ordered}"
    codes, offsets = (_unsigned(4), (_unsigned(8, group),)) if zero_point else (centred(4), ())
    return Format(name, codes, (floats(scale, group),), offsets, zero_point=zero_point, ordered=ordered)


INTEGER = Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K
