"""Quantises dense matrices to Q8_0 as they are read, for `--dense-format q8_0`."""

import re

from stoker.checkpoint.quantisation import ROUTER
from stoker.checkpoint.quantising import QuantisingSource
from stoker.checkpoint.source import MatrixRef, TensorSource
from stoker.formats import Format
from stoker.formats.field import FLOAT_KINDS
from stoker.formats.integer import Q8_0

# Like routers, these keep their stored format. An error in an indexer changes which keys are read, and one in a
# DeltaNet's gates compounds from token to token. `kv_b_proj` would save little, since half of it is held in BF16.
_SENSITIVE = re.compile(r"\.indexer\.|\.(in_proj_(a|b|ba)|kv_b_proj)$")


def becomes_q8_0(ref: MatrixRef, stored: Format) -> bool:
    """Whether `--dense-format q8_0` quantises this matrix. Weights that are quantised already never are again."""
    return (
        ref.role in ("linear", "embedding")
        and stored.codes.kind in FLOAT_KINDS
        and ref.cols % Q8_0.col_multiple == 0
        and not (ROUTER.search(ref.module) or _SENSITIVE.search(ref.module))
    )


def with_q8_0_dense(source: TensorSource) -> TensorSource:
    return QuantisingSource(source, lambda ref, stored: Q8_0 if becomes_q8_0(ref, stored) else stored)
