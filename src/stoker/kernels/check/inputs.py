"""Random inputs for the cases: activations, batches, KV pages and experts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from stoker.formats import ExpertLayout, noise
from stoker.formats.base import round_up
from stoker.kernels.ops import DELTA_CHUNK_TOKENS, KV_DTYPE, PAGE_TOKENS, PAGE_UNIT, Batch, KvPages, Slots, Workspace

Op = Callable[..., Any]

PROMPT_TOKENS = 170  # enough for two of the largest attention tiles, and few enough for references that loop per token
ROW_TOKENS = 40  # for ops that treat each token separately
_CONTEXT = 6000  # long enough that every program of split attention loops, and that sparse attention must choose
_LARGEST_GROUP = 128  # the most tokens that are compressed into one KV entry
_ROPE_OFFSET = 37  # between a token's two positions, so that a kernel that reads the wrong one fails
_SHARED_PAGES = 64
_DISTINCT_EXPERTS = 4


@dataclass(frozen=True)
class _Sequence:
    first_position: int
    query_len: int


class Inputs:
    """Makes random inputs. Every case gets new numbers, so that a result left in memory cannot pass for its own."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.device = workspace.pool.device
        self._generator = torch.Generator(self.device).manual_seed(0)
        self._layout_in_slots: ExpertLayout | None = None

    def fill(self, tensor: Tensor, deviation: float = 1.0) -> Tensor:
        """Overwrites the tensor with uniform noise. Having no tails, it keeps the worst rounding error typical."""
        return tensor.uniform_(-deviation * 3**0.5, deviation * 3**0.5, generator=self._generator)

    def fill_integers(self, tensor: Tensor, low: int, high: int) -> Tensor:
        return tensor.random_(low, high, generator=self._generator)

    def floats(self, *shape: int, deviation: float = 1.0) -> Tensor:
        return self.fill(torch.empty(shape, device=self.device), deviation)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return self.fill_integers(torch.empty(shape, dtype=torch.int32, device=self.device), low, high)

    def like(self, tensor: Tensor) -> Tensor:
        """Returns zeros on the device, with the tensor's shape, strides and alignment."""
        offset = tensor.data_ptr() % 16 // tensor.itemsize
        extent = 1 + sum(max(0, size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        memory = torch.zeros(offset + extent, dtype=tensor.dtype, device=self.device)
        return memory.as_strided(tensor.shape, tensor.stride(), offset)

    def random_like(self, tensor: Tensor, deviation: float = 1.0) -> Tensor:
        return self.fill(self.like(tensor), deviation)

    def optional_like(self, tensor: Tensor | None, deviation: float = 1.0) -> Tensor | None:
        return None if tensor is None else self.random_like(tensor, deviation)

    def scratch(self, nbytes: int) -> Tensor:
        """Returns the start of the KV pool, or new memory if the pool is too small. It is valid until the next call."""
        pool = self._workspace.pool
        return pool[:nbytes] if nbytes <= len(pool) else pool.new_empty(nbytes)

    def batch(self, model: Batch, tokens: int, *, context: int = _CONTEXT, state_rows: int | None = None) -> Batch:
        """Returns a decode batch if `model` is one, and else prompts. Sequence i has row i, and there is no padding.

        For an op with recurrent state, `state_rows` is the number of rows. A spare row receives a snapshot.
        """
        context = min(context, _CONTEXT)
        if model.has_prompts:
            sequences = _prompts(tokens, context, may_split=state_rows != 1)
        else:
            sequences = self._decode_sequences(tokens, model.max_query_len, context)
        counts = [sequence.query_len for sequence in sequences]
        positions = [sequence.first_position + index for sequence in sequences for index in range(sequence.query_len)]
        rows = [row for row, count in enumerate(counts) for _ in range(count)]
        snapshots = [-1] * tokens
        if state_rows and state_rows > len(sequences) and model.has_prompts:
            inside = range(tokens - counts[-1], tokens - 1)
            for token in [index for index in inside if (positions[index] + 1) % DELTA_CHUNK_TOKENS == 0][:1]:
                snapshots[token] = len(sequences)
        rope_positions = [position + _ROPE_OFFSET for position in positions]
        columns = [0] * tokens, positions, rope_positions, rows, [0, *accumulate(counts)], snapshots
        ids, at, rope_at, row_of, sequence_starts, snapshot_rows = (
            torch.tensor(column, dtype=torch.int32, device=self.device) for column in columns
        )
        decode = (counts.count(1),) * 2 if model.has_prompts else (len(counts), tokens)
        return Batch(ids, at, rope_at, row_of, sequence_starts, snapshot_rows, *decode, max(counts), model.has_drafts)

    def _decode_sequences(self, tokens: int, query_len: int, context: int) -> list[_Sequence]:
        """Returns one sequence late in the context, and the others near its start."""
        counts = [min(query_len, tokens - first) for first in range(0, tokens, query_len)]
        early = self.integers(0, min(context - query_len + 1, 300), len(counts) - 1).tolist()
        return list(map(_Sequence, [_late_start(counts[0], context), *early], counts))

    def token_ids(self, tokens: int, vocabulary: int) -> Tensor:
        """Returns random token ids, of which the first is the vocabulary's last."""
        ids = self.integers(0, vocabulary, tokens)
        ids[0] = vocabulary - 1
        return ids

    def pages(self, batch: Batch, *layers: KvPages, integers: bool = False) -> list[KvPages]:
        """Returns, for each layer, pages of random entries in a random order.

        A page that holds one of the batch's tokens appears once in the page table. The rest of the context repeats a
        few shared pages.
        """
        own_pages = sorted(set(zip(batch.rows.tolist(), (batch.positions // PAGE_TOKENS).tolist(), strict=True)))
        rows, columns = torch.tensor(own_pages, device=self.device).T
        sizes = [round_up(_page_elements(kv), PAGE_UNIT) for kv in layers]
        page_bytes = sum(sizes) * KV_DTYPE.itemsize
        shared = max(1, min(_SHARED_PAGES, len(self._workspace.pool) // page_bytes - len(own_pages)))
        count = shared + len(own_pages)
        memories = self.scratch(count * page_bytes).view(KV_DTYPE).split([count * size for size in sizes])
        made = []
        for kv, memory, size in zip(layers, memories, sizes, strict=True):
            self._fill_pages(memory.view(count, size), kv, integers)
            table = self.integers(0, shared, batch.sequences, kv.table.shape[1])
            table[rows, columns] = shared + self.floats(len(own_pages)).argsort().int()
            made.append(replace(kv, memory=memory, table=table * (size // PAGE_UNIT)))
        return made

    def _fill_pages(self, pages: Tensor, kv: KvPages, integers: bool) -> None:
        count = kv.page_entries * kv.dim
        entries = pages.new_empty(len(pages), count) if kv.fp8 else pages[:, :count]
        if integers:
            self.fill_integers(entries, -8, 9)
        else:
            self.fill(entries)
        if kv.fp8:
            pages.view(torch.uint8)[:, :count] = entries.to(torch.float8_e4m3fn).view(torch.uint8)
            scales = pages[:, count // 2 :][:, : kv.page_entries]
            self.fill_integers(scales, 1, 3).mul_(256 if integers else 160)

    def routes(self, tokens: int, top_k: int, experts: int) -> Tensor:
        """Returns distinct experts for each token. As in a real model, some are far more popular than others."""
        chosen = (self.floats(tokens, experts) + self.floats(experts, deviation=0.3)).topk(min(top_k, experts)).indices
        return torch.nn.functional.pad(chosen.int(), (0, top_k - chosen.shape[1]), value=-1)

    def records(self, slots: Slots, record_bytes: int, top_k: int) -> list[Tensor]:
        """Returns the first few slots, which may be overwritten if they are a cache's.

        The first `top_k` fit any record.
        """
        offsets = slots.offsets[: min(top_k, _DISTINCT_EXPERTS)].tolist()
        return [slots.memory[at : at + record_bytes] for at in offsets if 0 <= at <= len(slots.memory) - record_bytes]

    def experts(self, slots: Slots, layout: ExpertLayout, top_k: int) -> list[Tensor]:
        """Returns the records in the first few slots: new random ones in an empty cache, and else the model's own."""
        records = self.records(slots, layout.record_bytes, top_k)
        if self._workspace.has_cache and self._layout_in_slots != layout:
            for index, record in enumerate(records):
                record.copy_(random_record(layout, index))
            self._layout_in_slots = layout
        return records

    def forget_experts(self) -> None:
        """Notes that a case is about to overwrite the cache's slots."""
        self._layout_in_slots = None


def context_of(kv: KvPages) -> int:
    """Returns the most tokens that the page table can hold for one sequence."""
    return kv.table.shape[1] * PAGE_TOKENS


def random_record(layout: ExpertLayout, expert: int) -> Tensor:
    """Returns a random expert record in host memory, scaled so that inputs of deviation 1 give products of about 1."""
    record = torch.zeros(layout.record_bytes, dtype=torch.uint8)
    wide, tall = (layout.width, layout.hidden), (layout.hidden, layout.width)
    matrices = (layout.gate, wide, 7919 * expert), (layout.up, wide, 300_007), (layout.down, tall, 600_011)
    gate, up, down = (
        noise.random_planes(fmt, *size, size[1] ** -0.5, seed + 1009 * expert) for fmt, size, seed in matrices
    )
    biases = None
    if layout.biased:
        one, two, three = (noise.normal(1, size[0], 0.1, seed + expert)[0].float() for _, size, seed in matrices)
        biases = one, two, three
    layout.pack(record, gate, up, down, biases)
    return record


def _prompts(tokens: int, context: int, may_split: bool) -> list[_Sequence]:
    """Returns a short prompt at position 0, and the rest of the tokens as late in the context as they fit."""
    short = min(tokens // 5, context) if may_split and tokens >= 10 else 0
    whole, rest = divmod(tokens - short, context)
    counts = sorted(count for count in (rest, *[context] * whole) if count)
    sequences = [_Sequence(0, short)] * bool(short) + [
        _Sequence(_late_start(count, context), count) for count in counts
    ]
    return sorted(sequences, key=lambda sequence: sequence.query_len > 1)  # a batch lists sequences of one token first


def _late_start(tokens: int, context: int) -> int:
    """Returns a first position such that the middle token completes a group of every size, if the context allows."""
    latest = context - tokens // 2
    return max(0, (latest // _LARGEST_GROUP * _LARGEST_GROUP or latest) - (tokens + 1) // 2)


def _page_elements(kv: KvPages) -> int:
    return kv.page_entries * (kv.dim // 2 + 1 if kv.fp8 else kv.dim)
