"""The latent attention ops in plain PyTorch, a token at a time. They are the reference, and the CPU runs some."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from stoker.kernels.latent.ops import KeySet, NormRope, Pooling
from stoker.kernels.ops import PAGE_TOKENS, PAGE_UNIT, Batch, KvPages


def norm_rope(x: Tensor, positions: Tensor, transform: NormRope) -> Tensor:
    x = x.to(torch.float32, copy=True)
    if transform.normed:
        part = x[..., : transform.normed]
        part *= torch.rsqrt(part.square().mean(-1, keepdim=True) + transform.eps) * (
            1 if transform.weight is None else transform.weight
        )
    if transform.rotary:
        angles = positions[:, None, None] * transform.rotary.inverse_frequencies
        cos, sin = angles.cos() * transform.rotary.magnitude, angles.sin() * transform.rotary.magnitude
        part = x[..., transform.first : transform.first + 2 * angles.shape[-1]]
        a, b = (part[..., ::2], part[..., 1::2]) if transform.interleaved else part.chunk(2, -1)
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    return x


def read_entries(kv: KvPages, row: int, entries: Tensor, head: int = 0) -> Tensor:
    """Returns these entries of one sequence and head, as [entries, D]. The values' heads follow the keys' heads."""
    pages = kv.table[row, ((entries + 1) * kv.tokens_per_entry - 1) // PAGE_TOKENS].long() * PAGE_UNIT
    in_page = head * kv.head_entries + entries % kv.head_entries
    if not kv.fp8:
        return kv.memory.unfold(0, kv.dim, 1)[pages + in_page * kv.dim].float()
    codes = kv.memory.view(torch.uint8).unfold(0, kv.dim, 1)[2 * pages + in_page * kv.dim]
    scales = kv.memory[pages + kv.page_entries * kv.dim // 2 + in_page]
    return codes.view(torch.float8_e4m3fn).float() / 256 * scales[:, None]


def pool(x: Tensor, batch: Batch, recent: Tensor, pooling: Pooling) -> Tensor:
    out = x.new_zeros(len(x), pooling.dim)
    for first, token, position, row in _tokens(batch):
        if (position + 1) % pooling.tokens_per_entry:
            continue
        rows = _last_rows(x[first : token + 1], position, recent[row], pooling.tokens)
        if pooling.bias is None:
            out[token] = rows.mean(0)
            continue
        values, logits = rows.chunk(2, 1)
        logits = logits + pooling.bias.repeat(len(rows) // pooling.tokens_per_entry, 1)
        if pooling.overlaps:
            values, logits = (
                torch.cat(
                    [part[: -pooling.tokens_per_entry, : pooling.dim], part[-pooling.tokens_per_entry :, pooling.dim :]]
                )
                for part in (values, logits)
            )
        out[token] = (values * logits.softmax(0)).sum(0)
    return out


def keep_recent(x: Tensor, batch: Batch, recent: Tensor) -> None:
    size, snapshot_rows, tokens = recent.shape[1], batch.snapshot_rows.tolist(), list(_tokens(batch))
    last_tokens = {first: token for first, token, _, _ in tokens}
    for first, token, position, row in tokens:
        for target in (snapshot_rows[token], row if token == last_tokens[first] else -1):
            if target >= 0:
                rows = _last_rows(x[first : token + 1], position, recent[row], size)
                recent[target, torch.arange(position + 1 - len(rows), position + 1) % size] = rows


def select(queries: Tensor, weights: Tensor | None, batch: Batch, kv: KvPages, top_k: int) -> Tensor:
    selected = torch.arange(top_k + 1, dtype=torch.int32, device=queries.device).repeat(len(queries), 1)
    entries, read_for = torch.empty(0), None
    for first, token, position, row in reversed(list(_tokens(batch))):  # a sequence's last token sees the most
        if (seen := (position + 1) // kv.tokens_per_entry) <= top_k:
            continue
        if read_for != first:
            entries, read_for = read_entries(kv, row, torch.arange(seen, device=queries.device)), first
        scores = (entries[:seen] @ queries[token].float().T).relu_()
        scores = scores.sum(1) if weights is None else scores @ weights[token]
        selected[token, :top_k] = scores.argsort(descending=True, stable=True)[:top_k].sort().values
        selected[token, top_k] = seen
    return selected


def attend(
    queries: Tensor,
    batch: Batch,
    keys: Sequence[KeySet],
    scale: float,
    value_dim: int,
    sinks: Tensor | None = None,
    gates: Tensor | None = None,
) -> Tensor:
    out, kv = queries.new_zeros(*queries.shape[:2], value_dim, dtype=torch.float32), keys[0].kv
    group = queries.shape[1] // kv.heads
    for _, token, position, row in _tokens(batch):
        seen = [(key_set.kv, _visible_entries(key_set, token, position)) for key_set in keys]
        for head in range(kv.heads):
            heads = slice(head * group, (head + 1) * group)
            found = torch.cat([read_entries(pages, row, entries, head) for pages, entries in seen])
            values = (
                found
                if kv.latent
                else torch.cat([read_entries(pages, row, entries, kv.heads + head) for pages, entries in seen])
            )
            scores = queries[token, heads].float() @ found.T * scale
            total = scores.logsumexp(1, keepdim=True)
            total = total if sinks is None else total.logaddexp(sinks[heads, None])
            out[token, heads] = (scores - total).exp() @ values[:, :value_dim]
    return out if gates is None else out * gates.sigmoid().view(out.shape)


def _tokens(batch: Batch) -> Iterator[tuple[int, int, int, int]]:
    """Yields, for each real token: the index of its sequence's first token, its own index, its position and its row."""
    positions, rows = batch.positions.tolist(), batch.rows.tolist()
    for first, end in batch.starts.unfold(0, 2, 1).tolist():
        yield from ((first, at, positions[at], rows[at]) for at in range(first, end) if positions[at] >= 0)


def _last_rows(fresh: Tensor, position: int, kept: Tensor, count: int) -> Tensor:
    """Returns up to `count` rows that end at `position`: the newest from `fresh`, the rest from the ring `kept`."""
    before = torch.arange(max(0, position + 1 - count), position + 1)[: -len(fresh)]
    return torch.cat([kept[before % len(kept)], fresh[-count:]])


def _visible_entries(keys: KeySet, token: int, position: int) -> Tensor:
    seen, device = (position + 1) // keys.kv.tokens_per_entry, keys.kv.table.device
    if keys.selected is None:
        return torch.arange(max(0, seen - (keys.kv.window or seen)), seen, device=device)
    count = min(seen // keys.block, keys.selected.shape[1] - 1) * keys.block + seen % keys.block
    return (keys.selected[token, :, None].long() * keys.block + torch.arange(keys.block, device=device)).flatten()[
        :count
    ]
