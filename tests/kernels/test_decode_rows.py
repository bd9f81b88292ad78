"""Decode steps of several tokens on the Triton kernels: they match the references, and no token depends on its step."""

from dataclasses import replace

import pytest
import torch

from stoker.kernels import reference
from stoker.kernels.latent import reference as latent_reference
from stoker.kernels.latent.ops import KeySet, Pooling
from stoker.kernels.ngrams.ops import Injection
from stoker.kernels.ops import KV_DTYPE, PAGE_TOKENS, PAGE_UNIT, DeltaRule, DeltaShape, KvPages, QkNorm, Rotary
from tests.support.backends import assert_close, make_batch, open_target

# Each schedule runs the same 8 tokens of two sequences. A step lists (sequence, query length), and None is padding.
SINGLES = [[(0, 1)]] * 8 + [[(1, 1)]] * 8
TOGETHER = [[(0, 8)], [(1, 8)]]
BESIDE = [[(1, 1), (0, 1), (None, 1)], [(0, 3), (1, 2), (None, 3)], [(1, 4), (0, 4)], [(1, 1)] + [(None, 1)] * 7]
PAIRS = [[(0, 2)]] * 4 + [[(1, 2), (None, 2)]] * 4
LARGE = [[(0, 8), (1, 8), (None, 8)]]  # more tokens than are promised to be bitwise the same


def cases(small, real):
    return [
        *(pytest.param("interpreter", case, id=f"interpreter-{name}") for name, case in small.items()),
        *(pytest.param("cuda", case, id=f"cuda-{name}", marks=pytest.mark.gpu) for name, case in real.items()),
    ]


@pytest.fixture
def backend(name, monkeypatch):
    torch.manual_seed(0)
    kernels, device = open_target(name, monkeypatch)
    if name == "interpreter":  # with few programs, each takes several parts, and each part several blocks
        monkeypatch.setattr("stoker.kernels.gpu.attention._DECODE_PROGRAMS", 8)
        monkeypatch.setattr("stoker.kernels.gpu.latent_attention._PROGRAMS", 4)
        monkeypatch.setattr("stoker.kernels.gpu.selection._PROGRAMS", 4)
    return kernels, device.torch


def run(schedule, firsts, op, inputs, state):
    """Returns all 16 tokens' outputs, and then the state. `op` takes a batch, its rows of `inputs`, and `state`."""
    done, outputs, state = [0, 0], {}, [tensor.clone() for tensor in state]
    for step in schedule:
        spans = [(-1 if row is None else firsts[row] + done[row], count) for row, count in step]
        batch = make_batch(spans, inputs[0].device, decode=True)
        tokens = [-1 if row is None else 8 * row + done[row] + i for row, count in step for i in range(count)]
        batch.rows.copy_(torch.tensor(tokens).clamp(min=0) // 8)
        out = op(replace(batch, rope_positions=batch.positions + 5), *(tensor[tokens] for tensor in inputs), *state)
        outputs |= zip(tokens, out, strict=True)
        done = [sum(token // 8 == row for token in outputs) for row in range(2)]
    return torch.stack([outputs[token] for token in range(16)]), *state


def check(firsts, op, inputs, state=(), expected_op=None):
    """Compares the schedules with each other bitwise, and with `expected_op` closely."""
    expected = run(TOGETHER, firsts, op, inputs, state)
    on_gpu = inputs[0].is_cuda
    for schedule in (SINGLES, BESIDE, PAIRS) if on_gpu else (BESIDE,):
        for found, wanted in zip(run(schedule, firsts, op, inputs, state), expected, strict=True):
            assert torch.equal(found.view(torch.uint8), wanted.view(torch.uint8)), schedule
    if expected_op:
        wanted = run(TOGETHER, firsts, expected_op, inputs, state)[0]
        assert_close(expected[0], wanted, 4e-3)
        if on_gpu:
            assert_close(run(LARGE, firsts, op, inputs, state)[0], wanted, 4e-3)


def random_pages(device, firsts, heads, dim, **settings):
    """Returns shuffled pages. Those that no token of either sequence may read are NaN."""
    kv, count = KvPages(torch.empty(0), torch.empty(0), heads, dim, **settings), (max(firsts) + 7) // PAGE_TOKENS + 3
    elements, units = kv.page_entries * dim, -(-kv.page_entries * dim // PAGE_UNIT)
    memory = torch.randn(2 * count, units * PAGE_UNIT, dtype=KV_DTYPE, device=device)
    if kv.fp8:
        memory[:, : elements // 2] = (60 * memory[:, :elements]).to(torch.float8_e4m3fn).view(KV_DTYPE)
        memory[:, elements // 2 :][:, : kv.page_entries].uniform_(3, 4)
    table = torch.randperm(2 * count, device=device).view(2, count)
    for pages, first in zip(table, firsts, strict=True):
        memory[pages[(first + 7) // PAGE_TOKENS + 1 :]] = torch.nan
        memory[pages[: max(0, first - kv.window + 1) // PAGE_TOKENS if kv.window else 0]] = torch.nan
    return replace(kv, memory=memory.flatten(), table=(table * units).int())


@pytest.mark.parametrize(
    ("name", "case"),
    cases(
        {
            "split": (3, 1, 24, {}, (572, 60)),
            "short_window": (4, 1, 16, {"window": 40}, (0, 162)),
            "long_window_fp8": (8, 1, 16, {"window": 280, "fp8": True}, (700, 338)),
        },
        {
            "qwen3_5": (16, 2, 256, {}, (100_028, 27)),
            "qwen3_5_fp8": (16, 2, 256, {"fp8": True}, (4092, 0)),
            "gpt_oss": (64, 8, 64, {}, (8188, 60)),
            "gpt_oss_window": (64, 8, 64, {"window": 128}, (8188, 123)),
            "gemma4": (16, 2, 512, {}, (5000, 12)),
            "gemma4_window": (16, 8, 256, {"window": 1024}, (5019, 1020)),
            "granite": (24, 8, 64, {}, (2044, 3)),
        },
    ),
)
def test_attention(backend, case):
    (kernels, device), (heads, kv_heads, dim, settings, firsts) = backend, case
    kv, sinks = random_pages(device, firsts, kv_heads, dim, **settings), (2 + torch.randn(heads)).to(device)
    sinks = None if dim == 256 else sinks
    inputs = (2 * torch.randn(16, heads, dim)).to(device, KV_DTYPE), torch.randn(16, heads * dim).to(device)

    def using(ops):
        return lambda batch, queries, gates: ops.attention(queries, batch, kv, dim**-0.5, sinks, gates)

    check(firsts, using(kernels), inputs, expected_op=using(reference))


@pytest.mark.parametrize(("name", "case"), cases({"small": (2, 1, 16)}, {"qwen3_5": (16, 2, 256)}))
def test_rope_store(backend, case):
    (kernels, device), (heads, kv_heads, dim), firsts = backend, case, (28, 0)
    kv, rotary = random_pages(device, firsts, kv_heads, dim), Rotary(torch.rand(dim // 8).to(device))
    norm = QkNorm(torch.randn(dim).to(device), torch.randn(dim).to(device), True, 1e-6)

    def op(batch, qkv, memory):
        return kernels.rope_store(qkv, batch, replace(kv, memory=memory), rotary, norm)

    check(firsts, op, [torch.randn(16, (heads + 2 * kv_heads) * dim).to(device)], [kv.memory])


@pytest.mark.parametrize(
    ("name", "case"),
    cases(
        {"latent": (3, 48, 32, 0, (156, 28)), "sparse": (3, 32, 32, 20, (300, 78))},
        {"glm": (20, 576, 512, 0, (100_028, 27)), "deepseek_v4": (64, 512, 512, 512, (20_000, 2046))},
    ),
)
def test_select_and_latent_attention(backend, case):
    (kernels, device), (heads, dim, values, top_k, firsts) = backend, case
    near = random_pages(device, firsts, 1, dim, latent=True, window=128 if top_k else 0)
    far, index = (random_pages(device, firsts, 1, size, latent=True, tokens_per_entry=4) for size in (dim, 32))
    inputs = [(2 * torch.randn(16, heads, size)).to(device, KV_DTYPE) for size in (dim, 32)]

    def using(ops):
        def op(batch, queries, index_queries):
            keys = [KeySet(near)]
            if top_k:
                keys.append(KeySet(far, kernels.latent.select(index_queries, None, batch, index, top_k)))
            return ops.attend(queries, batch, keys, dim**-0.5, values)

        return op

    check(firsts, using(kernels.latent), inputs, expected_op=using(latent_reference))


@pytest.mark.parametrize(
    ("name", "shape"),
    cases(
        {"small": DeltaShape(1, 2, 16, 16, 4)},
        {"qwen3_5": DeltaShape(16, 32, 128, 128, 4), "narrow": DeltaShape(2, 6, 32, 16, 2, tiled=True)},
    ),
)
def test_delta_net(backend, shape):
    (kernels, device), heads = backend, shape.value_heads
    weights = torch.randn(shape.taps, shape.channels) / 2, torch.logspace(-3, 0, heads), torch.randn(heads)
    rule = DeltaRule(shape, *(tensor.to(device) for tensor in (*weights, torch.randn(shape.value_dim))), 1e-6)
    projected, recurrent = torch.randn(16, shape.projections), torch.randn(2, shape.recurrent_floats)
    recurrent[1] = torch.nan  # that sequence is new

    def using(ops):
        return lambda batch, x, state: ops.delta_net(x, batch, state, rule)

    check((77, 0), using(kernels), [projected.to(device)], [recurrent.to(device)], using(reference))


@pytest.mark.parametrize(("name", "dim"), cases({"small": 8}, {"deepseek_v4": 512}))
def test_pooling(backend, dim):
    kernels, device = backend
    pooling = Pooling(dim, 4, True, torch.randn(4, 2 * dim).to(device))

    def using(ops):
        def op(batch, x, recent):
            pooled = ops.pool(x, batch, recent, pooling)
            ops.keep_recent(x, batch, recent)
            return pooled.where(batch.positions[:, None] % 4 == 3, 0)

        return op

    x, recent = torch.randn(16, pooling.width).to(device), torch.randn(2, pooling.tokens, pooling.width).to(device)
    check((42, 0), using(kernels.latent), [x], [recent], using(latent_reference))


@pytest.mark.parametrize(("name", "case"), cases({"small": (1, 16)}, {"flash_next": (4, 2560)}))
def test_ngram_injection(backend, case):
    (kernels, device), (count, hidden) = backend, case
    agreement, norm = torch.randn(2, count, hidden).to(device)
    injection = Injection(agreement * hidden**-0.5, norm, torch.randn(4, count * hidden).to(device), 3, 1e-6)

    def op(batch, streams, projected, recent):
        kernels.latent.keep_recent(kernels.ngrams.inject(streams, projected, batch, recent, injection), batch, recent)
        return streams

    inputs = [torch.randn(16, rows, hidden).to(device) for rows in (count, count + 1)]
    check((42, 0), op, inputs, [torch.randn(2, 9, count * hidden).to(device)])
