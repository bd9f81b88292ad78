"""On the CPU, an op gives a row the same bits among up to 8 rows as it does alone."""

from dataclasses import replace

import pytest
import torch

from stoker.formats import FORMATS, ExpertLayout
from stoker.formats.base import round_up
from stoker.kernels import reference
from stoker.kernels.ngrams.ops import Injection
from stoker.kernels.ops import KV_DTYPE, PAGE_TOKENS, PAGE_UNIT, KvPages, Rotary, Routed, Slots
from tests.support.backends import assert_close, make_batch, open_target, pack_random_expert, random_matrix

ROW_COUNTS = (2, 3, 4, 5, 8)


@pytest.fixture(params=["portable", "avx2", "avx512", "amx"])
def kernels(request, monkeypatch):
    torch.manual_seed(0)
    return open_target(request.param, monkeypatch)[0]


def assert_rows_are_invariant(run):
    """`run` takes a slice of 8 rows, and returns their results."""
    alone = torch.cat([run(slice(row, row + 1)) for row in range(8)])
    for count in ROW_COUNTS:
        assert torch.equal(run(slice(count)), alone[:count]), count


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
def test_linear_is_row_invariant(kernels, fmt):
    """The rows are longer than a panel, and neither size is a multiple of a tile or of a step."""
    matrix = random_matrix(fmt, 23, round_up(2603, fmt.col_multiple), "cpu")
    x = torch.randn(8, matrix.cols).bfloat16()

    def run(rows):
        out = torch.empty(len(x[rows]), matrix.rows)
        kernels.linear(x[rows], matrix, out, None, 1.0, False)
        return out

    assert_rows_are_invariant(run)


@pytest.mark.parametrize("name", ["bf16", "fp8_block", "mxfp4", "q4_k"])
def test_experts_are_row_invariant(kernels, name):
    layout = ExpertLayout(256, 1536, *[FORMATS[name]] * 3, biased=True)
    memory = torch.zeros(3, layout.record_bytes, dtype=torch.uint8)
    pack_random_expert(layout, memory[0])
    memory[1:] = memory[0]
    slots = Slots(memory.flatten(), torch.arange(3) * layout.record_bytes)
    routes = torch.tensor([[0, 1], [2, 0], [0, 1], [1, 0]] * 2, dtype=torch.int32)
    x, weights = torch.randn(8, layout.hidden).bfloat16(), torch.rand(8, 2)

    def run(rows):
        out = x.new_empty(len(x[rows]), 2, layout.hidden)
        kernels.experts(Routed(x[rows], routes[rows], weights[rows]), layout, slots, None, out)
        return out

    assert_rows_are_invariant(run)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 32), (20, 1, 64), (3, 3, 24)])
@pytest.mark.parametrize(("window", "fp8"), [(0, False), (0, True), (3, False), (510, False), (510, True)])
def test_attention_is_row_invariant(kernels, heads, kv_heads, dim, window, fp8):
    """The tokens cross a boundary between parts of the keys, and so do the starts of their windows of 510."""
    first, size = 1018, 2 * kv_heads * PAGE_TOKENS * dim
    table = (torch.randperm(33) * (size // PAGE_UNIT)).int()[None]
    kv = KvPages(torch.full((33 * size,), torch.nan, dtype=KV_DTYPE), table, kv_heads, dim, fp8=fp8)
    qkv = torch.randn(first + 8, (heads + 2 * kv_heads) * dim)
    queries = 2 * kernels.rope_store(qkv, make_batch([(0, len(qkv))], "cpu"), kv, Rotary(torch.zeros(1)), None)[first:]
    kv, sinks, gates = replace(kv, window=window), torch.randn(heads), torch.randn(8, heads * dim)

    def run(rows, attention=kernels.attention):
        batch = make_batch([(first + (rows.start or 0), len(queries[rows]))], "cpu", decode=True)
        return attention(queries[rows], batch, kv, dim**-0.5, sinks, gates[rows])

    assert_rows_are_invariant(run)
    assert_close(run(slice(8)), run(slice(8), reference.attention), 4e-3)


def test_ngram_injection_is_row_invariant(monkeypatch):
    """It runs in torch, some of whose functions round differently in the last, partial vector of a tensor."""
    torch.manual_seed(0)
    kernels, shape = open_target("cpu", monkeypatch)[0], (5, 3)
    injection = Injection(torch.randn(shape), torch.randn(shape), torch.randn(4, 15), 2, 1e-6)
    streams, projected, recent = torch.randn(8, *shape) / 100, torch.randn(8, 6, 3), torch.randn(8, 6, 15)

    def run(rows):
        out = streams[rows].clone()
        kernels.ngrams.inject(out, projected[rows], make_batch([(9, 1)] * len(out), "cpu"), recent[rows], injection)
        return out

    assert_rows_are_invariant(run)
