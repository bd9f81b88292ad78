"""The ops of latent, compressed and sparse attention, against their references."""

from dataclasses import replace

import pytest
import torch

from stoker.kernels.latent import reference
from stoker.kernels.latent.ops import KeySet, NormRope, Pooling
from stoker.kernels.ngrams.reference import earlier_rows
from stoker.kernels.ops import KV_DTYPE, PAGE_TOKENS, PAGE_UNIT, KvPages, Rotary
from tests.support.backends import assert_close, make_batch


def random_pages(device, rows, tokens, heads, dim, **settings):
    """Returns shuffled pages that are full of valid KV entries."""
    count = -(-tokens // PAGE_TOKENS)
    kv = KvPages(torch.empty(0), torch.empty(0), heads, dim, **settings)
    units = -(-kv.page_entries * dim // PAGE_UNIT)
    memory = torch.randn(rows * count, units * PAGE_UNIT).to(KV_DTYPE)
    if kv.fp8:
        codes = (60 * torch.randn(len(memory), kv.page_entries * dim)).to(torch.float8_e4m3fn)
        memory[:, : codes.shape[1] // 2] = codes.view(KV_DTYPE)
        memory[:, codes.shape[1] // 2 :][:, : kv.page_entries] = 3 + torch.rand(len(memory), kv.page_entries)
    table = torch.randperm(rows * count).view(rows, count).int() * units
    return replace(kv, memory=memory.flatten().to(device), table=table.to(device))


def transforms(device):
    rotary = Rotary((1e4 ** -torch.linspace(0, 1, 8)).to(device), 1.2)
    return {
        "cast": NormRope(),
        "latent": NormRope(80, torch.randn(80).to(device), 1e-6, rotary, 80, interleaved=True),
        "whole": NormRope(96, None, 1e-6, rotary, 80, interleaved=True),
        "halves": NormRope(96, torch.randn(96).to(device), 1e-6, rotary),
    }


@pytest.mark.parametrize(
    ("kind", "given", "wanted"),
    [
        ("cast", torch.float32, torch.bfloat16),
        ("latent", torch.float32, KV_DTYPE),
        ("whole", torch.bfloat16, torch.bfloat16),
        ("halves", torch.float32, KV_DTYPE),
    ],
)
def test_norm_rope_reads_and_writes_parts_of_wider_tensors(target, kind, given, wanted):
    kernels, device = target
    transform, batch = transforms(device)[kind], make_batch([(700, 1), (3, 2)], device)
    x, wide = torch.randn(3, 19, 120).to(device, given)[:, 1:, 8:104], torch.zeros(3, 18, 112).to(device, wanted)
    kernels.latent.norm_rope(x, batch, transform, wide[..., 16:])
    assert_close(wide[..., 16:], reference.norm_rope(x, batch.rope_positions, transform), 3e-3)
    assert not wide[..., :16].any()


@pytest.mark.parametrize(("tokens_per_entry", "fp8"), [(1, False), (1, True), (4, True), (128, False)])
def test_store_writes_only_the_entries_that_a_step_completes(target, tokens_per_entry, fp8):
    kernels, device = target
    transform, batch = transforms(device)["latent"], make_batch([(127, 1), (-1, 1), (250, 9)], device, padding=2)
    kv, x = (
        random_pages(device, 3, 288, 1, 96, latent=True, tokens_per_entry=tokens_per_entry, fp8=fp8),
        torch.randn(13, 100).to(device),
    )
    all_entries = torch.arange(288 // tokens_per_entry, device=device)
    expected = torch.stack([reference.read_entries(kv, row, all_entries) for row in range(3)])
    ends = (batch.positions >= 0) & ((batch.positions + 1) % tokens_per_entry == 0)
    rotated = reference.norm_rope(x[:, None, 4:], batch.rope_positions + 1 - tokens_per_entry, transform)[:, 0]
    expected[batch.rows[ends], batch.positions[ends] // tokens_per_entry] = rotated[ends]
    kernels.latent.store(x[:, 4:], batch, transform, kv)
    found = torch.stack([reference.read_entries(kv, row, all_entries) for row in range(3)])
    assert (found - expected).norm(dim=2).div(expected.norm(dim=2)).max() < (0.05 if fp8 else 1e-3)


@pytest.mark.parametrize(
    ("tokens_per_entry", "overlaps", "weighted"), [(4, False, False), (4, True, True), (16, False, True)]
)
def test_pooling_in_chunks_and_from_a_snapshot_equals_pooling_at_once(target, tokens_per_entry, overlaps, weighted):
    kernels, device = target
    bias = torch.randn(tokens_per_entry, 24 * (1 + overlaps)).to(device) if weighted else None
    pooling = Pooling(24, tokens_per_entry, overlaps, bias)
    x = torch.randn(50, pooling.width + 3).to(device)[:, 3:]
    state = torch.full((3, pooling.tokens * pooling.width + 64), torch.nan, device=device)
    recent = state[:, :-64].unflatten(1, (pooling.tokens, -1))
    expected = reference.pool(x, make_batch([(0, 50)], device), recent, pooling)[
        tokens_per_entry - 1 :: tokens_per_entry
    ]

    def step(first, end, row, snapshot_at=None):
        batch = make_batch([(-1, 1), (first, end - first)], device, padding=2)
        batch.rows[1:-2] = row
        if snapshot_at:
            batch.snapshot_rows[snapshot_at - first] = 2
        rows = torch.cat([x[:1], x[first:end], x[:2]])
        pooled = kernels.latent.pool(rows, batch, recent, pooling)[1:-2]
        if first:
            assert torch.equal(earlier_rows(rows, batch, recent, 1)[1:-2], x[first - 1 : end - 1])
        kernels.latent.keep_recent(rows, batch, recent)
        return pooled

    pieces = [step(0, 3, 1), step(3, 4, 1), step(4, 30, 1), step(30, 45, 1, snapshot_at=32), step(45, 50, 1)]
    assert_close(torch.cat(pieces)[tokens_per_entry - 1 :: tokens_per_entry], expected, 1e-5)
    assert_close(step(32, 50, 2)[tokens_per_entry - 1 :: tokens_per_entry], expected[32 // tokens_per_entry :], 1e-5)
    assert state[0].isnan().all() and state[:, -64:].isnan().all()


@pytest.mark.parametrize(("weighted", "fp8", "context"), [(True, False, 700), (False, True, 9000)])
def test_select_lists_the_best_entries_in_order(target, monkeypatch, weighted, fp8, context):
    kernels, device = target
    monkeypatch.setattr("stoker.kernels.gpu.selection._LEAST_TOKENS", 3)
    monkeypatch.setattr("stoker.kernels.gpu.selection.SCORE_BYTES", 1)
    monkeypatch.setattr("stoker.kernels.gpu.selection._PROGRAMS", 4)
    kv = random_pages(device, 3, context, 1, 32, latent=True, tokens_per_entry=4, fp8=fp8)
    batch = make_batch([(context - 1, 1), (-1, 1), (82, 3)], device)
    queries = torch.randn(5, 3, 32).to(device, KV_DTYPE)
    queries[-1] = 0  # all tie
    weights = torch.randn(5, 7).to(device)[:, 4:] if weighted else None
    selected = kernels.latent.select(queries, weights, batch, kv, 20)
    assert torch.equal(selected, reference.select(queries, weights, batch, kv, 20))
    scores = (reference.read_entries(kv, 0, torch.arange(context // 4, device=device)) @ queries[0].float().T).relu()
    best = (scores @ weights[0] if weighted else scores.sum(1)).topk(20).indices
    assert selected[0].tolist() == [*sorted(best.tolist()), context // 4] and selected[-1].tolist() == [*range(20), 21]


def random_selection(batch, tokens_per_entry, top_k):
    """Returns a random selection, of the form that `select` returns."""
    seen = ((batch.positions + 1) // tokens_per_entry).tolist()
    rows = [[*sorted(torch.randperm(n)[:top_k].tolist()), n] if n > top_k else [*range(top_k + 1)] for n in seen]
    return torch.tensor(rows, dtype=torch.int32, device=batch.rows.device)


@pytest.mark.parametrize("programs", [1, 16], ids=["whole", "in_parts"])
@pytest.mark.parametrize("kind", ["latent", "latent_fp8", "many_heads", "compressed", "sparse", "blocks"])
def test_attend_matches_reference(target, monkeypatch, kind, programs):
    kernels, device = target
    monkeypatch.setattr("stoker.kernels.gpu.latent_attention._PROGRAMS", programs * (8 if kind == "many_heads" else 2))
    batch, sinks, gates = make_batch([(299, 1), (-1, 1), (1, 2)], device, padding=1), None, None
    heads, dim, values = {"many_heads": (66, 48, 32), "blocks": (6, 32, 32)}.get(kind, (5, 64, 64))
    if kind == "blocks":
        keys = [KeySet(random_pages(device, 3, 300, 2, dim), random_selection(batch, 4, 9), 4)]
        gates = torch.randn(5, heads * dim + 8).to(device)[:, 8:]
    elif kind in ("compressed", "sparse"):
        near = random_pages(device, 3, 300, 1, dim, latent=True, window=40)
        far = random_pages(device, 3, 300, 1, dim, latent=True, tokens_per_entry=4 if kind == "sparse" else 128)
        keys = [KeySet(near), KeySet(far, random_selection(batch, 4, 35) if kind == "sparse" else None)]
        sinks = torch.randn(heads).to(device)
    else:
        dim = values + 16
        keys = [KeySet(random_pages(device, 3, 300, 1, dim, latent=True, fp8=kind == "latent_fp8"))]
    arguments = torch.randn(5, heads, dim).to(device, KV_DTYPE), batch, keys, 0.2, values, sinks, gates
    assert_close(kernels.latent.attend(*arguments)[:4], reference.attend(*arguments)[:4], 4e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "tokens"), [(128, 1), (20, 300)])
def test_latent_attention_at_real_sizes(heads, tokens):
    from stoker.kernels.gpu.latent_attention import attend

    keys = [KeySet(random_pages("cuda", 1, 5000, 1, 576, latent=True))]
    queries, batch = torch.randn(tokens, heads, 576).to("cuda", KV_DTYPE), make_batch([(4700, tokens)], "cuda")
    assert_close(attend(queries, batch, keys, 0.07, 512), reference.attend(queries, batch, keys, 0.07, 512), 4e-3)
