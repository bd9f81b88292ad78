"""The arithmetic ops in plain PyTorch and float32. The tests and the start-up check compare the kernels with these."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from stoker.formats import Activation, ExpertLayout, Matrix
from stoker.kernels.ops import (
    PAGE_TOKENS,
    PAGE_UNIT,
    Batch,
    DeltaRule,
    KvPages,
    QkNorm,
    Rotary,
    Routed,
    Score,
    Scoring,
    Slots,
)


def resolve_batch(batch: Batch, last_tokens: Tensor, lengths: Tensor) -> None:
    for start, end in batch.starts.unfold(0, 2, 1).tolist():
        if start >= end or batch.positions[start] < 0:
            continue
        row = batch.rows[start]
        if batch.ids[start] == -1:
            batch.ids[start], shift = last_tokens[row], lengths[row] - batch.positions[start]
            batch.positions[start:end] += shift
            batch.rope_positions[start:end] += shift
        lengths[row] = batch.positions[end - 1] + 1


def embed(table: Matrix, ids: Tensor, scale: float) -> Tensor:
    rows = torch.cat([table.format.decode(table.member(index).planes) for index in range(table.count)])
    return rows[ids] * scale


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def linear(x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
    return torch.nn.functional.linear(x.float(), matrix.format.decode(matrix.planes), bias)


def stacked_linear(x: Tensor, stack: Matrix) -> Tensor:
    return torch.stack([linear(x[:, index], stack.member(index), None) for index in range(stack.count)], 1)


def gated(x: Tensor, gate: Matrix, up: Matrix, logits: Tensor | None, activation: Activation = Activation()) -> Tensor:
    weights = 1 if logits is None else logits[:, None].sigmoid()
    return activation(linear(x, gate, None), linear(x, up, None)) * weights


def rope(
    qkv: Tensor, positions: Tensor, kv_heads: int, dim: int, rotary: Rotary, norm: QkNorm | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the queries, keys and values after the norms and RoPE, each as [T, heads, D]."""
    heads = qkv.unflatten(1, (-1, dim))
    pairs = len(rotary.inverse_frequencies)
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    angles = positions[:, None, None] * rotary.inverse_frequencies
    cos, sin = angles.cos() * rotary.magnitude, angles.sin() * rotary.magnitude

    def rotated(x: Tensor, weight: Tensor | None) -> Tensor:
        if norm and weight is not None:
            x = rms_norm(x if norm.per_head else x.flatten(1), weight, norm.eps).view(x.shape)
        a, b, unrotated = x.split([pairs, pairs, dim - 2 * pairs], dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, unrotated], dim=-1)

    v = rms_norm(v, norm.v, norm.eps) if norm and norm.v is not None else v
    return rotated(q, norm.q if norm else None), rotated(k, norm.k if norm else None), v


def read_pages(kv: KvPages, row: int, length: int) -> tuple[Tensor, Tensor]:
    """Returns a sequence's keys and values, each as [length, heads, D]."""
    shape = torch.Size((2, kv.heads, PAGE_TOKENS, kv.dim))
    offsets = kv.table[row, : -(-length // PAGE_TOKENS)].tolist()

    def read(page: Tensor) -> Tensor:
        if not kv.fp8:
            return page[: shape.numel()].view(shape).float()
        codes, scales = page[: shape.numel() // 2], page[shape.numel() // 2 :][: shape[:-1].numel()]
        return codes.view(torch.float8_e4m3fn).view(shape).float() / 256 * scales.view(*shape[:-1], 1)

    pages = [read(kv.memory[offset * PAGE_UNIT :]) for offset in offsets]
    keys, values = torch.cat(pages, dim=2)[:, :, :length].transpose(1, 2)
    return keys, values


def attention(
    queries: Tensor, batch: Batch, kv: KvPages, scale: float, sinks: Tensor | None = None, gates: Tensor | None = None
) -> Tensor:
    out = torch.zeros_like(queries, dtype=torch.float32)
    for start, end in batch.starts.unfold(0, 2, 1).tolist():
        positions = batch.positions[start:end]
        if positions[0] >= 0:
            length = int(positions[-1]) + 1
            window = kv.window or length
            first = max(0, int(positions[0]) - window + 1)
            keys, values = (
                cached[first:].repeat_interleave(queries.shape[1] // kv.heads, dim=1)
                for cached in read_pages(kv, int(batch.rows[start]), length)
            )
            ages = positions[:, None] - torch.arange(first, length, device=keys.device)
            scores = torch.einsum("thd,khd->htk", queries[start:end].float(), keys) * scale
            scores = scores.masked_fill((ages < 0) | (ages >= window), -torch.inf)
            totals = scores.logsumexp(-1, keepdim=True)
            totals = totals if sinks is None else totals.logaddexp(sinks[:, None, None])
            out[start:end] = torch.einsum("htk,khd->thd", (scores - totals).exp(), values)
    return out.flatten(1) * (1 if gates is None else gates.sigmoid())


def delta_net(projected: Tensor, batch: Batch, recurrent: Tensor, rule: DeltaRule) -> Tensor:
    shape, kept = rule.shape, rule.shape.taps - 1
    recurrent = recurrent.clone() if batch.has_drafts else recurrent
    inputs, gates, beta_logits, decay_logits = projected.split(
        [shape.channels, shape.value_width, *[shape.value_heads] * 2], 1
    )
    decays = torch.exp(-rule.rates * softplus(decay_logits + rule.biases))
    heads = torch.arange(shape.value_heads, device=projected.device)
    key_heads = heads % shape.key_heads if shape.tiled else heads // (shape.value_heads // shape.key_heads)
    readouts = projected.new_zeros(len(projected), shape.value_heads, shape.value_dim)
    for token, (position, row) in enumerate(zip(batch.positions.tolist(), batch.rows.tolist(), strict=True)):
        if position < 0:
            continue
        state = recurrent[row, : shape.state_floats].view(-1, shape.value_dim, shape.key_dim)
        tail = recurrent[row, shape.state_floats :].view(kept, -1)
        earlier = (rule.filters[-1 - age] * tail[(position - age) % kept] for age in range(1, 1 + min(kept, position)))
        qk, v = silu(sum(earlier, rule.filters[-1] * inputs[token])).split([2 * shape.key_width, shape.value_width])
        tail[position % kept] = inputs[token]
        qk = qk.view(2, -1, shape.key_dim)[:, key_heads]
        q, k = (qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + 1e-6))[:, :, None]
        state[:] = state * decays[token, :, None, None] if position else 0
        change = (v.view(-1, shape.value_dim) - (state * k).sum(-1)) * beta_logits[token, :, None].sigmoid()
        state += change[..., None] * k
        readouts[token] = (state * q).sum(-1) * shape.key_dim**-0.5
        if batch.snapshot_rows[token] >= 0:
            recurrent[batch.snapshot_rows[token]] = recurrent[row]
    return rms_norm(readouts, rule.norm, rule.eps).flatten(1) * (gates.sigmoid() if shape.sigmoid_gate else silu(gates))


def route(logits: Tensor, top_k: int, renormalise: bool) -> tuple[Tensor, Tensor]:
    weights, routes = logits.softmax(-1).topk(top_k)
    return routes.int(), weights / weights.sum(-1, keepdim=True) if renormalise else weights


def route_scored(logits: Tensor, ids: Tensor, top_k: int, scoring: Scoring) -> tuple[Tensor, Tensor]:
    scores = {
        Score.SOFTMAX: logits.softmax(-1),
        Score.SIGMOID: logits.sigmoid(),
        Score.SQRT_SOFTPLUS: softplus(logits).sqrt(),
    }[scoring.score]
    choice_scores = (scores if scoring.bias is None else scores + scoring.bias).unflatten(1, (scoring.groups, -1))
    dropped = choice_scores.topk(2).values.sum(-1).argsort(descending=True)[:, scoring.kept_groups :]
    choice_scores = choice_scores.scatter(
        1, dropped[..., None].expand(-1, -1, choice_scores.shape[2]), -torch.inf
    ).flatten(1)
    routes = choice_scores.topk(top_k).indices if scoring.by_token is None else scoring.by_token[ids].long()
    weights = scores.gather(1, routes)
    return routes.int(), (weights / weights.sum(-1, keepdim=True) if scoring.renormalise else weights) * scoring.scales[
        routes
    ]


def experts(routed: Routed, layout: ExpertLayout, slots: Slots) -> Tensor:
    """Returns [T, K, H], with zeros for routes of -1."""
    out = torch.zeros(*routed.routes.shape, layout.hidden, device=routed.x.device)
    for slot in routed.routes[routed.routes >= 0].unique().tolist():
        record = slots.memory[int(slots.offsets[slot]) :]
        gate, up, down = layout.decode(record)
        biases = (
            layout.biases(record) if layout.biased else [matrix.new_zeros(len(matrix)) for matrix in (gate, up, down)]
        )
        tokens, ranks = torch.where(routed.routes == slot)
        weights = routed.weights[tokens, ranks, None]
        x = routed.x[tokens].float() * (weights if routed.weight_on_input else 1)
        shared, first, end = (-1, 0, 0) if routed.share is None else routed.share[:3].tolist()
        part = slice(first * layout.slice_width, end * layout.slice_width) if slot == shared else slice(None)
        activated = layout.activation(x @ gate[part].T + biases[0][part], x @ up[part].T + biases[1][part])
        rows = activated @ down[:, part].T + (0 if part.start else biases[2])
        out[tokens, ranks] = rows * (1 if routed.weight_on_input else weights)
    return out


def combine(rows: Tensor, routes: Tensor, residual: Tensor, scale: float) -> Tensor:
    return residual + scale * torch.where(routes[..., None] >= 0, rows.float(), 0).sum(1)
