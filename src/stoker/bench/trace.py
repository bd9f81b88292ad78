"""Routing traces: `.npz` files whose `experts` is an integer array of [tokens, MoE layers, top-k]."""

from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from stoker.errors import StokerError


def read_trace(path: Path) -> Tensor:
    try:
        with np.load(path) as arrays:
            experts = arrays["experts"]
    except (OSError, ValueError, KeyError, EOFError, TypeError, BadZipFile) as error:
        raise StokerError(f"{path} cannot be read as a trace, an .npz file with an 'experts' array: {error}") from None
    if experts.ndim != 3 or experts.dtype.kind not in "iu" or experts.size == 0 or experts.min() < 0:
        raise StokerError(
            f"{path}: 'experts' must be [tokens, layers, top-k] of expert ids, not {experts.dtype} {experts.shape}."
        )
    if (np.diff(np.sort(experts), axis=-1) == 0).any():
        raise StokerError(f"{path}: a token routes to the same expert twice in one layer.")
    return torch.from_numpy(experts.astype(np.int32))
