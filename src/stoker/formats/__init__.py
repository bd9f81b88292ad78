"""Weight formats: how a matrix is laid out in memory, and what its bytes mean. A new format is a list of fields."""

from stoker.formats.base import Format, Matrix
from stoker.formats.codebook import CODEBOOK
from stoker.formats.field import Kind, Planes
from stoker.formats.floating import BF16, FLOATING, NVFP4
from stoker.formats.integer import INTEGER, int4
from stoker.formats.record import Activation, ExpertLayout

# The keys are the names that --random-format takes.
FORMATS: dict[str, Format] = {fmt.name: fmt for fmt in (*FLOATING, *INTEGER, *CODEBOOK)} | {
    "int4": int4(32, Kind.BF16, zero_point=False),
    "awq": int4(128, Kind.F16, zero_point=True),
}

__all__ = ["BF16", "FORMATS", "NVFP4", "Activation", "ExpertLayout", "Format", "Matrix", "Planes"]
