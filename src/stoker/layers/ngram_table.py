"""An embedding table indexed by hashes of a token and its predecessors. It is in pinned memory, or stays on disk."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, count, islice
from math import isqrt

import torch
from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.rows import RowReader
from stoker.checkpoint.source import MatrixRef
from stoker.checkpoint.stacks import Submatrix
from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.formats.base import round_up
from stoker.formats.record import ROW_MULTIPLE
from stoker.kernels.ngrams.ops import Hashing
from stoker.kernels.ngrams.reference import hashed

_MOST_ROWS = 2**31 - 1


class NgramTable:
    def __init__(self, weights: Weights, module: str, config: Config, index: int) -> None:
        """`index` is this table's number in the model. Every head of every table has its own prime number of rows."""
        self.length = config.ngram_size
        self.end_id = config.eos_token_id[0] if isinstance(config.eos_token_id, list) else config.eos_token_id
        self.width, heads = config.ple_embed_dim, (self.length - 1) * config.heads_per_ngram
        if not 1 < config.ngram_vocab_size_base < _MOST_ROWS // (2 * heads):
            raise StokerError(f"The config's ngram_vocab_size_base is {config.ngram_vocab_size_base}, out of range.")
        primes = islice(_primes(config.ngram_vocab_size_base), index * heads, (index + 1) * heads)
        sizes = list(getattr(config, "ngram_head_rows", primes))  # GGUF lists them
        multipliers = weights.source.integers(f"{module}.layer_multipliers", 2**63 // config.vocab_size, self.length)
        constants = multipliers, torch.tensor(sizes), torch.tensor([0, *accumulate(sizes[:-1])])
        self.hashing, self._on_host = (
            Hashing(self.end_id, *(tensor.to(device) for tensor in constants))
            for device in (weights.device.torch, "cpu")
        )
        rows = round_up(sum(sizes), config.make_ngram_vocab_size_divisible_by)
        self._cuts = _shards(weights, f"{module}.ngram_embedding", rows, self.width // heads, config.split_ngram_parts)
        self.period = len(self._cuts[0].rows)
        self.own = weights.shard.span(self.period, ROW_MULTIPLE, "a part of an n-gram table")
        self.matrix = weights.large_table(
            [Submatrix(cut.ref, cut.rows[self.own.start : self.own.stop]) for cut in self._cuts]
        )
        self.staged: Tensor | None = None  # for a table on disk: [max step tokens, width], filled before a step
        self._source = weights.source

    def rows_for(self, history: Sequence[Tensor]) -> Tensor:
        """Hashes n-grams to table rows on the host. `history` is as for `hashed`."""
        return hashed(history, self._on_host)

    def announce(self, rows: Tensor) -> None:
        for reader, _, own in self._by_shard(rows):
            reader.announce(own)

    def read(self, rows: Tensor) -> Tensor:
        """Reads these rows from disk, and returns them as [T, width] in BF16."""
        self.announce(rows)
        out = torch.empty(rows.numel(), self.matrix.cols, dtype=torch.bfloat16)
        for reader, indices, own in self._by_shard(rows):
            out[indices] = reader.read(own).bfloat16()
        return out.view(len(rows), -1)

    @cached_property
    def _readers(self) -> list[RowReader]:
        by_ref = {ref: self._source.rows(ref) for ref in {cut.ref for cut in self._cuts}}
        return [by_ref[cut.ref] for cut in self._cuts]

    def check_readable(self) -> None:
        """Refuses a format whose rows cannot be read one by one."""
        assert self._readers

    def _by_shard(self, rows: Tensor) -> Iterator[tuple[RowReader, Tensor, list[int]]]:
        ordered, indices = rows.flatten().sort()
        shards, counts = (tensor.tolist() for tensor in (ordered // self.period).unique_consecutive(return_counts=True))
        for shard, own, at in zip(shards, ordered.split(counts), indices.split(counts), strict=True):
            yield self._readers[shard], at, (own % self.period + self._cuts[shard].rows.start).tolist()


def _shards(weights: Weights, module: str, rows: int, cols: int, parts: int) -> list[Submatrix]:
    """Lists the table's shards. A table that is stored whole is cut too, since kernels index a matrix in 32 bits."""
    size = -(-rows // max(1, parts))
    spans = [range(first, min(first + size, rows)) for first in range(0, rows, size)]
    if not weights.source.has(f"{module}.shard_0"):
        return [Submatrix(MatrixRef(module, rows, cols, "table"), span) for span in spans]
    return [Submatrix.whole(MatrixRef(f"{module}.shard_{n}", len(span), cols, "table")) for n, span in enumerate(spans)]


def _primes(least: int) -> Iterator[int]:
    return (n for n in count(least) if all(n % factor for factor in range(2, isqrt(n) + 1)))
