import pytest
import torch

from stoker.kernels import twins
from stoker.kernels.ops import KV_DTYPE, PAGE_TOKENS, PAGE_UNIT, KvPages, QkNorm, Rotary
from tests.support.backends import assert_close, make_batch

SHAPES = pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(8, 1, 128), (6, 2, 64), (2, 2, 24)])


def scattered_pages(rows, pages, heads, dim, device):
    """Pages in a random order, full of NaN, as memory that held experts may be."""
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
@pytest.mark.parametrize("norm_kind", [None, "head", "projection"])
def test_rope_store_matches_its_twin(target, heads, kv_heads, dim, norm_kind):
    kernels, device = target
    kv = scattered_pages(3, 2, kv_heads, dim, device)
    batch = make_batch([(-1, 1), (40, 1), (30, 4)], device)
    qkv = torch.randn(6, (heads + 2 * kv_heads) * dim).to(device)
    rotary = Rotary((3000 * 1e4 ** -torch.linspace(0, 1, dim // 2)).to(device), 1.1)  # angles of a 100k context
    sizes = (dim, dim) if norm_kind == "head" else (heads * dim, kv_heads * dim)
    norm = norm_kind and QkNorm(*(torch.randn(size).to(device) for size in sizes), norm_kind == "head", 1e-6)

    queries = kernels.rope_store(qkv, batch, kv, rotary, norm)
    expected = twins.rope(qkv, batch.positions, kv_heads, rotary, norm)
    assert_close(queries[1:], expected[0][1:], 4e-4)
    for row, first, tokens in ((1, 40, slice(1, 2)), (2, 30, slice(2, 6))):
        keys, values = twins.read_pages(kv, row, first + tokens.stop - tokens.start)
        assert_close(keys[first:], expected[1][tokens], 4e-4)
        assert_close(values[first:], expected[2][tokens], 4e-4)
    assert (~kv.memory.isnan()).sum() == 5 * 2 * kv_heads * dim


def test_stored_values_round_as_torchs_do_and_saturate(target):
    kernels, device = target
    kv, batch = scattered_pages(1, 1, 1, 24, device), make_batch([(0, 32)], device)
    qkv = (torch.randn(32, 72) * torch.logspace(-9, 6, 32)[:, None]).to(device)
    queries = kernels.rope_store(qkv, batch, kv, Rotary(torch.zeros(12, device=device)), None)
    expected = qkv[:, 48:].clamp(-65504, 65504).half().float()
    assert torch.equal(twins.read_pages(kv, 0, 32)[1][:, 0], expected)
    assert_close(
        kernels.attention(queries * 0, batch, kv, 1.0)[:8],
        expected[:8].cumsum(0) / (1 + batch.positions[:8, None]),
        4e-3,
    )


@SHAPES
@pytest.mark.parametrize(
    "spans", [[(0, 1), (1100, 1), (-1, 1)], [(63, 1), (0, 70), (150, 33)]], ids=["decode", "mixed"]
)
def test_attention_matches_its_twin(target, heads, kv_heads, dim, spans):
    kernels, device = target
    kv, batch = scattered_pages(3, 35, kv_heads, dim, device), make_batch(spans, device)
    for row, (first, count) in enumerate(spans):
        fill(kv, row, first + count)
    queries = (2 * torch.randn(len(batch.ids), heads, dim)).to(device, KV_DTYPE)
    assert_close(kernels.attention(queries, batch, kv, dim**-0.5), twins.attention(queries, batch, kv, dim**-0.5), 4e-3)
