"""Kernels to test, and random inputs for them."""

import os
from dataclasses import replace
from unittest import mock

import pytest
import torch

from stoker.formats import ExpertLayout, Matrix
from stoker.formats.field import FLOAT_KINDS, Kind
from stoker.hardware.device import Device
from stoker.kernels import _native, kernels_for
from stoker.kernels.ops import Batch

TARGETS = ["portable", "avx2", "avx512", "amx", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]


def open_target(name, monkeypatch):
    """Returns the kernels of an instruction set, of Triton's interpreter or of the GPU, and their device."""
    device = Device("cuda" if name == "cuda" else "cpu")
    if name == "interpreter":
        if torch.cuda.is_available():
            pytest.skip("the Triton kernels run on the GPU here")
        gpu = pytest.importorskip("stoker.kernels.gpu")
        # The interpreter's time depends on the number of tiles, not on their size.
        gemv, gemm, skinny = gpu.tiles.gemv_tile, gpu.tiles.gemm_tile, gpu.tiles.skinny_tile
        monkeypatch.setattr(gpu.tiles, "skinny_tile", lambda *shape: replace(skinny(*shape), rows=128))
        monkeypatch.setattr(gpu.tiles, "gemv_tile", lambda *shape: replace(gemv(*shape), rows=256))
        monkeypatch.setattr(gpu.tiles, "gemm_tile", lambda *shape: replace(gemm(*shape), rows=256, cols=128))
        # The interpreter spends a quarter of its time looking for integer overflow, and drops what it finds.
        builder = pytest.importorskip("triton.runtime.interpreter").interpreter_builder
        monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        return gpu.GpuKernels(device), device
    if name not in ("cpu", "cuda"):
        if name not in _native.supported_isas():
            pytest.skip(f"needs a processor with {name}")
        monkeypatch.setenv("STOKER_CPU_ISA", name)
    return kernels_for(device, 3), device


def without_amx():
    """Disables AMX, for bitwise comparisons: it sums in another order than the kernels for F32 or for a few rows."""
    widest = next(name for name in _native.supported_isas() if name != "amx")
    return mock.patch.dict(os.environ, STOKER_CPU_ISA=widest)


def random_entries(field, rows, cols, is_code):
    shape = -(-rows // field.rows), -(-cols // field.cols)
    if field.kind in FLOAT_KINDS:
        return torch.randn(shape)
    if field.kind == Kind.E4M3:  # all but NaN; scales have no sign
        return torch.randint(0, 0x7F, shape) + 0x80 * torch.randint(0, 1 + is_code, shape)
    return torch.randint(110, 122, shape) if field.kind == Kind.E8M0 else torch.randint(0, 1 << field.bits, shape)


def random_planes(fmt, rows, cols):
    """Returns random weights. Unlike with --random-weights, entries are independent and span their type's range."""
    entries = [random_entries(field, rows, cols, field is fmt.codes) for field in fmt.fields]
    if fmt.zero_point:
        entries[-1] %= 17
    order = (torch.randperm(cols).short()[None],) if fmt.ordered else ()
    size = fmt.decode(fmt.pack(*entries) + order).std() * cols**0.5
    entries = [plane / size if plane.is_floating_point() else plane for plane in entries]
    return fmt.pack(*entries) + order


def random_matrix(fmt, rows, cols, device):
    matrix = Matrix(fmt, rows, cols, torch.full((fmt.nbytes(rows, cols),), 0xFF, dtype=torch.uint8))
    for view, plane in zip(matrix.planes, random_planes(fmt, rows, cols), strict=True):
        view.copy_(plane)
    return Matrix(fmt, rows, cols, matrix.data.to(device))


def random_stack(fmt, count, rows, cols, device):
    stack = Matrix(fmt, rows, cols, torch.empty(0), count)
    stack.data = torch.zeros(count * stack.stride, dtype=torch.uint8, device=device)
    for index in range(count):
        stack.member(index).data[: fmt.nbytes(rows, cols)] = random_matrix(fmt, rows, cols, device).data
    return stack


def pack_random_expert(layout: ExpertLayout, record):
    gate, up = (random_planes(fmt, layout.width, layout.hidden) for fmt in (layout.gate, layout.up))
    if layout.gate.ordered:  # gate and up share an input, and so a column order
        up = *up[:-1], gate[-1]
    biases = tuple(map(torch.randn, (layout.width, layout.width, layout.hidden))) if layout.biased else None
    layout.pack(record, gate, up, random_planes(layout.down, layout.hidden, layout.width), biases)


def make_batch(sequences, device, padding=0, decode=False):
    """Builds a batch from each sequence's first position and query length. Position -1 makes a padding sequence.

    `padding` tokens follow the last sequence, as in a captured prompt. RoPE positions differ from KV positions.
    With `decode`, it is a decode step's batch, whatever the query lengths.
    """
    counts = [count for _, count in sequences]
    positions = torch.cat([first + torch.arange(count) * (first >= 0) for first, count in [*sequences, (-1, padding)]])
    rows = torch.tensor([*range(len(sequences)), 0]).repeat_interleave(torch.tensor([*counts, padding]))
    tensors = positions * 0, positions, positions + 5 + rows, rows, torch.tensor([0, *counts]).cumsum(0)
    tensors += (torch.full_like(rows, -1),)
    sizes = (len(counts), sum(counts)) if decode else (counts.count(1),) * 2
    return Batch(*(tensor.int().to(device) for tensor in tensors), *sizes, max(counts) + padding)


def assert_close(actual, expected, rms):
    """Bounds the error's RMS relative to the values' RMS, and each single error relative to its row."""
    error, size = actual.float() - expected, expected.square().mean(-1, keepdim=True).sqrt()
    assert error.square().mean().sqrt() <= rms * expected.square().mean().sqrt()
    assert (error.abs() <= 6 * rms * (size + expected.abs())).all()
