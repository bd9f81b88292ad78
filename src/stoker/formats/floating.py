"""Formats whose codes are floats, of 32 bits down to 4.

Where a checkpoint has one scale for a whole tensor or a large block, we repeat it every 16 rows. Tensors can then be
stacked or cut into slices without loss.
"""

from stoker.formats.base import Format, floats
from stoker.formats.field import ALL, Field, Kind

BF16 = Format("bf16", floats(Kind.BF16))
F16 = Format("f16", floats(Kind.F16))
F32 = Format("f32", floats(Kind.F32))

FP8 = Format("fp8", Field(Kind.E4M3, 8), (floats(Kind.F32, ALL),))  # a scale per channel, or per tensor
FP8_BLOCK = Format("fp8_block", Field(Kind.E4M3, 8), (floats(Kind.F32, 64, rows=16),))

NVFP4 = Format("nvfp4", Field(Kind.E2M1, 4), (Field(Kind.E4M3, 8, 16), floats(Kind.F32, ALL, rows=16)))
MXFP4 = Format("mxfp4", Field(Kind.E2M1, 4), (Field(Kind.E8M0, 8, 32),))  # DeepSeek-V4's FP4 is the same format

FLOATING = BF16, F16, F32, FP8, FP8_BLOCK, NVFP4, MXFP4
