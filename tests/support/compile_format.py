"""Compiles every kernel that decodes one format's weights, for a GPU that is not here. No kernel runs.

Arguments: an architecture such as sm_86, and a format's name. Prints as JSON the most shared memory of each kernel.
"""

import json
import sys

import torch

from stoker.formats import FORMATS, ExpertLayout, Matrix
from stoker.kernels.gpu import ahead, launch, matmul
from stoker.kernels.ops import Routed, Slots
from tests.support.compile_only import target_of

HIDDEN, WIDTH, EXPERTS, TOP_K = 2560, 768, 16, 2


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def call_kernels(fmt):
    layout = ExpertLayout(HIDDEN, WIDTH, fmt, fmt, fmt)
    slots = Slots(empty(layout.record_bytes, dtype=torch.uint8), empty(1, dtype=torch.int64))
    matrix = Matrix(fmt, HIDDEN, HIDDEN, slots.memory)
    for tokens in (1, 300):
        x, routes = empty(tokens, HIDDEN), empty(tokens, TOP_K, dtype=torch.int32)
        groups = empty(EXPERTS * (tokens + 1), dtype=torch.int32) if tokens > 1 else None
        matmul.experts(Routed(x, routes, routes.float()), layout, slots, groups, empty(tokens, TOP_K, HIDDEN), None)
    for tokens in (1, 32):
        x = empty(tokens, HIDDEN)
        matmul.linear(matmul.keep_tile, x, matrix, x.float(), None, 1.0, False)


def main(architecture, name):
    ahead.aim_at(target_of(architecture))
    kernels = [variant.compile() for variant in launch.rehearse(lambda: call_kernels(FORMATS[name]))]
    kernels.sort(key=lambda kernel: kernel.metadata.shared)
    print(json.dumps({kernel.name: kernel.metadata.shared for kernel in kernels}))


if __name__ == "__main__":
    main(*sys.argv[1:])
