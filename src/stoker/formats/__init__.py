"""Weight formats: how a matrix lies in memory, and what its bytes mean. A new format is a file and an entry here."""

from stoker.formats.base import Format, Matrix, Planes
from stoker.formats.bf16 import BF16
from stoker.formats.nvfp4 import NVFP4
from stoker.formats.record import ExpertLayout

FORMATS: dict[str, Format] = {fmt.name: fmt for fmt in (BF16, NVFP4)}

__all__ = ["BF16", "FORMATS", "NVFP4", "ExpertLayout", "Format", "Matrix", "Planes"]
