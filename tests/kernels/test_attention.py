from dataclasses import replace

import pytest
import torch

from stoker.hardware.device import Device
from stoker.kernels import kernels_for, reference
from stoker.kernels.ops import KV_DTYPE, PAGE_TOKENS, PAGE_UNIT, KvPages, QkNorm, Rotary
from tests.support.backends import assert_close, make_batch

SHAPES = pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(8, 1, 128), (6, 2, 64), (2, 2, 24)])


def scattered_pages(rows, pages, heads, dim, device):
    """Returns pages in a random order, full of NaN, as memory that once held experts may be."""
    size = 2 * heads * PAGE_TOKENS * dim
    table = (torch.randperm(rows * pages) * (size // PAGE_UNIT)).view(rows, pages).int()
    memory = torch.full((rows * pages * size,), torch.nan, dtype=KV_DTYPE)
    return KvPages(memory.to(device), table.to(device), heads, dim)


def fill(kv, row, length):
    pages = kv.memory.view(-1, 2, kv.heads, PAGE_TOKENS, kv.dim)
    for first in range(0, length, PAGE_TOKENS):
        page = pages[kv.table[row, first // PAGE_TOKENS] * PAGE_UNIT // pages[0].numel()]
        page[:, :, : length - first].normal_()


@SHAPES
@pytest.mark.parametrize(
    ("norm_kind", "rotated"), [(None, 1), ("head", 1), ("projection", 1), ("head", 0.25), ("all", 1)]
)
def test_rope_store_matches_reference(target, heads, kv_heads, dim, norm_kind, rotated):
    kernels, device = target
    kv = scattered_pages(3, 2, kv_heads, dim, device)
    batch = make_batch([(-1, 1), (40, 1), (30, 4)], device, padding=1)
    qkv = torch.randn(7, 16 + (heads + 2 * kv_heads) * dim).to(device)[:, 16:]
    pairs = int(dim * rotated) // 2
    rotary = Rotary((3000 * 1e4 ** -torch.linspace(0, 1, pairs)).to(device), 1.1)  # angles of a 100k context
    per_head, values = norm_kind != "projection", torch.randn(dim).to(device) if norm_kind == "all" else None
    sizes = (dim, dim) if per_head else (heads * dim, kv_heads * dim)
    norm = norm_kind and QkNorm(*(torch.randn(size).to(device) for size in sizes), per_head, 1e-6, values)

    queries = kernels.rope_store(qkv, batch, kv, rotary, norm)
    expected = reference.rope(qkv, batch.rope_positions, kv_heads, dim, rotary, norm)
    assert_close(queries[1:6], expected[0][1:6], 4e-4)
    for row, first, tokens in ((1, 40, slice(1, 2)), (2, 30, slice(2, 6))):
        keys, values = reference.read_pages(kv, row, first + tokens.stop - tokens.start)
        assert_close(keys[first:], expected[1][tokens], 4e-4)
        assert_close(values[first:], expected[2][tokens], 4e-4)
    assert (~kv.memory.isnan()).sum() == 5 * 2 * kv_heads * dim


def test_stored_values_round_like_torch_and_saturate(target):
    kernels, device = target
    kv, batch = scattered_pages(1, 1, 1, 24, device), make_batch([(0, 32)], device)
    qkv = (torch.randn(32, 72) * torch.logspace(-9, 6, 32)[:, None]).to(device)
    queries = kernels.rope_store(qkv, batch, kv, Rotary(torch.zeros(12, device=device)), None)
    expected = qkv[:, 48:].clamp(-65504, 65504).half().float()
    assert torch.equal(reference.read_pages(kv, 0, 32)[1][:, 0], expected)
    assert_close(
        kernels.attention(queries * 0, batch, kv, 1.0)[:8],
        expected[:8].cumsum(0) / (1 + batch.positions[:8, None]),
        4e-3,
    )


@SHAPES
@pytest.mark.parametrize(
    "sequences", [[(0, 1), (1100, 1), (-1, 1)], [(63, 1), (0, 70), (150, 33)]], ids=["decode", "mixed"]
)
def test_attention_matches_reference(target, heads, kv_heads, dim, sequences):
    kernels, device = target
    kv, batch = scattered_pages(3, 35, kv_heads, dim, device), make_batch(sequences, device)
    for row, (first, count) in enumerate(sequences):
        fill(kv, row, first + count)
    queries = (2 * torch.randn(len(batch.ids), heads, dim)).to(device, KV_DTYPE)
    assert_close(
        kernels.attention(queries, batch, kv, dim**-0.5), reference.attention(queries, batch, kv, dim**-0.5), 4e-3
    )


def test_attention_ignores_padding_after_a_prompt(target):
    kernels, device = target
    kv, batch = scattered_pages(1, 2, 1, 32, device), make_batch([(20, 30)], device, padding=98)
    fill(kv, 0, 50)
    queries = torch.randn(128, 4, 32).to(device, KV_DTYPE)
    queries[30:] = torch.nan
    assert_close(
        kernels.attention(queries, batch, kv, 0.2)[:30], reference.attention(queries, batch, kv, 0.2)[:30], 4e-3
    )


def check_with_sinks_and_gates(kernels, device, heads, kv_heads, dim, window, sequences):
    pages = max(first + count for first, count in sequences) // PAGE_TOKENS + 1
    kv = replace(scattered_pages(len(sequences), pages, kv_heads, dim, device), window=window)
    by_page = kv.memory.view(-1, 2, kv_heads, PAGE_TOKENS, dim)
    for row, (first, count) in enumerate(sequences):
        fill(kv, row, first + count)
        freed_pages = max(0, first - window + 1) // PAGE_TOKENS if window else 0
        by_page[kv.table[row, :freed_pages] * PAGE_UNIT // by_page[0].numel()] = torch.nan
    batch = make_batch(sequences, device)
    queries = (2 * torch.randn(len(batch.ids), heads, dim)).to(device, KV_DTYPE)
    sinks, gates = 4 + 3 * torch.randn(heads), torch.randn(len(queries), heads * dim + 16).to(device)[:, :-16]
    arguments = queries, batch, kv, dim**-0.5, sinks.to(device), gates
    assert_close(kernels.attention(*arguments), reference.attention(*arguments), 4e-3)


@pytest.mark.parametrize("window", [0, 1, 40, 600])
def test_windows_sinks_and_gates_match_reference(target, window):
    check_with_sinks_and_gates(*target, 4, 1, 32, window, [(5, 1), (700, 1), (-1, 1), (0, 70), (650, 45)])


def stored_in_fp8(kernels, device, qkv, lengths, kv_heads, dim):
    kv = replace(scattered_pages(len(lengths), max(lengths) // PAGE_TOKENS + 1, kv_heads, dim, device), fp8=True)
    batch = make_batch([(0, length) for length in lengths], device)
    kernels.rope_store(qkv.to(device), batch, kv, Rotary(torch.zeros(dim // 2, device=device)), None)
    return kv


@pytest.mark.parametrize("dim", [24, 64])
def test_fp8_kv_rounds_like_torch_with_a_scale_per_entry(target, dim):
    entries = torch.randn(32, 3, 2, dim) * torch.logspace(-3, 4, 32)[:, None, None, None]
    entries[:, :, :, :4] *= torch.tensor([0, 1e-5, 1e-4, 1e-3])  # zeros and subnormals
    kv = stored_in_fp8(*target, entries.flatten(1), [32], 2, dim)
    scales = (entries[:, 1:].abs().amax(-1, keepdim=True) * (256 / 448)).half().float()
    expected = (entries[:, 1:] * (256 / scales)).clamp(-448, 448).to(torch.float8_e4m3fn).float() / 256 * scales
    actual = torch.stack(reference.read_pages(kv, 0, 32), 1).cpu()
    assert (actual != expected).float().mean() < 1e-3  # a GPU's division is not exact
    assert_close(actual, entries[:, 1:], 0.03)


def check_in_fp8(kernels, device, heads, kv_heads, dim, sequences):
    lengths = [first + count for first, count in sequences]
    kv = stored_in_fp8(kernels, device, torch.randn(sum(lengths), 3 * kv_heads * dim), lengths, kv_heads, dim)
    batch = make_batch(sequences, device)
    queries = (2 * torch.randn(len(batch.ids), heads, dim)).to(device, KV_DTYPE)
    assert_close(
        kernels.attention(queries, batch, kv, dim**-0.5), reference.attention(queries, batch, kv, dim**-0.5), 4e-3
    )


@SHAPES
def test_attention_over_fp8_matches_reference(target, heads, kv_heads, dim):
    check_in_fp8(*target, heads, kv_heads, dim, [(40, 1), (20, 18)])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 2, 256), (64, 8, 64)], ids=str)
def test_attention_over_fp8_at_the_shapes_of_qwen3_5_and_gpt_oss(shape):
    device = Device("cuda")
    check_in_fp8(kernels_for(device, 1), device.torch, *shape, [(9, 1), (4000, 1), (0, 700), (3001, 300)])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 2, 256, 0), (64, 8, 64, 128), (64, 8, 64, 0)], ids=str)
@pytest.mark.parametrize("sequences", [[(32000, 1)], [(9, 1), (4000, 1), (-1, 1), (0, 700), (3001, 300)]], ids=len)
def test_attention_at_the_shapes_of_qwen3_5_and_gpt_oss(shape, sequences):
    device = Device("cuda")
    check_with_sinks_and_gates(kernels_for(device, 1), device.torch, *shape, sequences)
