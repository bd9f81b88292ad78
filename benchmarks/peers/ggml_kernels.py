"""Times our CPU kernels against llama.cpp's, on one thread: one token through eight experts of the same random blocks.

The two take turns, and are timed by the thread's CPU time, so other work on the machine disturbs them alike. The last
column compares their outputs, which differ because llama.cpp rounds inputs to 8 bits.
"""

import argparse
import ctypes
import statistics
import time
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.common import positive
from stoker.checkpoint.gguf.tensor_type import BLOCK_SIZES, TYPES_BY_NAME, TensorType
from stoker.checkpoint.gguf.types import format_of, to_planes
from stoker.formats import ExpertLayout
from stoker.hardware.memory import host_bytes
from stoker.kernels.cpu import CpuKernels, pick_isa
from stoker.kernels.ops import Routed, Slots

# llama.cpp rearranges some other types as it loads a model, and would be faster there than it is here.
TYPES = ["Q2_0", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
TOP_K = 8

Call = Callable[[Tensor], Tensor]  # takes routes of [1, TOP_K], and returns each expert's output


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _Plan(ctypes.Structure):
    """ggml_cplan. The fields that we leave alone are given as spare words."""

    _fields_ = (("work_size", c_size_t), ("work_data", c_void_p), ("others", c_void_p * 8))


class GgmlExperts:
    """The graph that llama.cpp builds for a layer's experts, over tensors whose memory is ours."""

    def __init__(self, library: ctypes.CDLL, type_: TensorType, stacks: Sequence[Tensor], x: Tensor) -> None:
        self._library, self._stacks = library, stacks
        self._x, self._routes = x.float(), torch.zeros(1, TOP_K, dtype=torch.int32)
        self._memory = torch.zeros(16 << 20, dtype=torch.uint8)
        self._context = self._call("init", _InitParams(len(self._memory), self._memory.data_ptr(), False))
        weights, size = BLOCK_SIZES[type_]
        gate, up, down = (self._tensor(type_, each, each.shape[-1] // size * weights) for each in stacks)
        inputs = self._tensor(TYPES_BY_NAME["F32"], self._x[None], x.shape[-1])
        routes = self._tensor(TYPES_BY_NAME["I32"], self._routes[None], TOP_K)
        halves = (self._call("mul_mat_id", self._context, each, inputs, routes) for each in (gate, up))
        out = self._call("mul_mat_id", self._context, down, self._call("swiglu_split", self._context, *halves), routes)
        self._graph = self._call("new_graph", self._context)
        self._call("build_forward_expand", self._graph, out)
        start = (self._call("get_data", out).value or 0) - self._memory.data_ptr()
        self._out = self._memory[start:].view(torch.float32)[: TOP_K * x.shape[-1]].view(1, TOP_K, -1)
        library.ggml_graph_plan.restype = _Plan
        self._plan = library.ggml_graph_plan(self._graph, 1, None)
        self._work = torch.zeros(self._plan.work_size, dtype=torch.uint8)
        self._plan.work_data = self._work.data_ptr()

    def __call__(self, routes: Tensor) -> Tensor:
        self._routes.copy_(routes)
        self._call("graph_compute", self._graph, ctypes.byref(self._plan))
        return self._out

    def _tensor(self, type_: TensorType, data: Tensor, cols: int) -> c_void_p:
        self._call("set_no_alloc", self._context, c_bool(True))
        tensor = self._call("new_tensor_3d", self._context, c_int(type_), *map(c_int64, (cols, *data.shape[1::-1])))
        self._call("set_no_alloc", self._context, c_bool(False))
        buffer = self._call("backend_cpu_buffer_from_ptr", c_void_p(data.data_ptr()), c_size_t(data.nbytes))
        self._call("backend_tensor_alloc", buffer, tensor, c_void_p(data.data_ptr()))
        return tensor

    def _call(self, name: str, *arguments: Any) -> c_void_p:
        function = getattr(self._library, f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))


def random_matrix(type_: TensorType, rows: int, cols: int) -> Tensor:
    """Returns [rows, bytes in a row] of random blocks, leaving out those whose scales no model would have."""
    weights, size = BLOCK_SIZES[type_]
    blocks = torch.randint(256, (min(1 << 15, 8 * rows * cols // weights), size), dtype=torch.uint8)
    largest = format_of(type_).decode(to_planes(type_, blocks)).abs().amax(1)
    blocks = blocks[(largest > 0.003) & (largest < 0.1)]
    return blocks[torch.randint(len(blocks), (rows, cols // weights))].flatten(1)


def copies(data: Tensor, count: int) -> Tensor:
    return host_bytes(count * data.numel())[: count * data.numel()].view(count, *data.shape).copy_(data)


def our_experts(layout: ExpertLayout, type_: TensorType, matrices: Sequence[Tensor], experts: int, x: Tensor) -> Call:
    record = torch.zeros(layout.record_bytes, dtype=torch.uint8)
    gate, up, down = (to_planes(type_, matrix) for matrix in matrices)
    layout.pack(record, gate, up, down)
    bank = Slots(copies(record, experts).flatten(), torch.arange(experts) * layout.record_bytes)
    kernels, routed = CpuKernels(1), Routed(x, torch.zeros(1, TOP_K, dtype=torch.int32), torch.ones(1, TOP_K))
    out = x.new_empty(1, TOP_K, layout.hidden)
    replay = kernels.capture(lambda: kernels.experts(routed, layout, bank, None, out))

    def call(routes: Tensor) -> Tensor:
        routed.routes.copy_(routes)
        replay()
        return out

    return call


def timed_in_turn(calls: Sequence[Call], experts: int, turns: int) -> list[list[float]]:
    """Returns each call's CPU seconds in each turn. The turns go round the experts, so that every read is cold."""
    order = torch.randperm(experts, dtype=torch.int32).view(-1, 1, TOP_K)
    seconds: list[list[float]] = [[] for _ in calls]
    for turn in range(turns):
        for call, own in zip(calls, seconds, strict=True):
            start = time.thread_time()
            call(order[turn % len(order)])
            own.append(time.thread_time() - start)
    return seconds


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="llama.cpp's libggml-cpu.so")
    parser.add_argument("--type", nargs="+", type=str.upper, choices=TYPES, default=TYPES)
    parser.add_argument("--hidden", type=positive, default=2048)
    parser.add_argument("--width", type=positive, default=512, help="an expert's intermediate size")
    parser.add_argument("--bank-mib", type=positive, default=256, help="for each side; more than the CPU's caches hold")
    parser.add_argument("--turns", type=positive, default=200)
    args = parser.parse_args(argv)
    library = ctypes.CDLL(str(args.library.absolute()))
    library.ggml_cpu_init()
    torch.manual_seed(0)
    x = torch.randn(1, args.hidden).bfloat16()

    print(f"{pick_isa()}, experts of {args.hidden} by {args.width}; medians of {args.turns} turns")
    print(f"{'type':10}{'Stoker, GB/s':>14}{'llama.cpp':>11}{'ratio':>7}{'quartiles':>14}{'RMS difference':>16}")
    for type_ in map(TYPES_BY_NAME.__getitem__, args.type):
        fmt = format_of(type_)
        if args.hidden % fmt.col_multiple or args.width % fmt.col_multiple:
            parser.error(f"{type_.name} needs --hidden and --width to be multiples of {fmt.col_multiple}")
        shapes = (args.width, args.hidden), (args.width, args.hidden), (args.hidden, args.width)
        matrices = [random_matrix(type_, *shape) for shape in shapes]
        call_bytes = TOP_K * sum(matrix.numel() for matrix in matrices)
        experts = TOP_K * max(1, (args.bank_mib << 20) // call_bytes)
        calls = (
            our_experts(ExpertLayout(args.hidden, args.width, fmt, fmt, fmt), type_, matrices, experts, x),
            GgmlExperts(library, type_, [copies(matrix, experts) for matrix in matrices], x),
        )
        found, expected = (call(torch.arange(TOP_K)).float() for call in calls)
        ours, theirs = timed_in_turn(calls, experts, max(2, args.turns))
        low, ratio, high = statistics.quantiles(their / our for our, their in zip(ours, theirs, strict=True))
        our_rate, their_rate = (call_bytes / statistics.median(each) / 1e9 for each in (ours, theirs))
        print(
            f"{type_.name:10}{our_rate:14.2f}{their_rate:11.2f}{ratio:7.2f}{low:6.2f} to{high:5.2f}"
            f"{(found - expected).norm() / expected.norm():16.1%}",
            flush=True,
        )
