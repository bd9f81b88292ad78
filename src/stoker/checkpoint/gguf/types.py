"""The GGUF tensor types that we can run. A new type is an entry in `MATRIX_TYPES`."""

from collections.abc import Callable

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from stoker.formats import BF16, Format, Planes

# The format that holds a type, and how bytes of [rows, bytes in a row] become its planes.
MATRIX_TYPES: dict[Type, tuple[Format, Callable[[Tensor], Planes]]] = {
    Type.F32: (BF16, lambda raw: (raw.view(torch.float32).bfloat16(),)),
    Type.F16: (BF16, lambda raw: (raw.view(torch.float16).bfloat16(),)),
    Type.BF16: (BF16, lambda raw: (raw.view(torch.bfloat16),)),
}

# Norms and biases are never quantised.
VECTOR_TYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
