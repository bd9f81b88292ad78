"""An embedding table indexed by hashes of a token and its predecessors. It is in pinned memory, or stays on disk."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, count, islice, pairwise
from math import isqrt

import numpy as np
import torch
from torch import Tensor

from stoker.checkpoint.config import Config
from stoker.checkpoint.rows import RowReader
from stoker.checkpoint.source import MatrixRef
from stoker.checkpoint.stacks import Submatrix
from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.formats.base import Matrix, round_up
from stoker.formats.record import ROW_MULTIPLE
from stoker.kernels.cpu import CpuKernels
from stoker.kernels.ngrams.ops import Hashing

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
        self.hashing = Hashing(self.end_id, *(tensor.to(weights.device.torch) for tensor in constants))
        self._host_constants = [tensor.numpy() for tensor in constants]
        rows = round_up(sum(sizes), config.make_ngram_vocab_size_divisible_by)
        self._cuts = _shards(weights, f"{module}.ngram_embedding", rows, self.width // heads, config.split_ngram_parts)
        self.period = len(self._cuts[0].rows)
        self.own = weights.shard.span(self.period, ROW_MULTIPLE, "a part of an n-gram table")
        self.matrix = weights.large_table(
            [Submatrix(cut.ref, cut.rows[self.own.start : self.own.stop]) for cut in self._cuts]
        )
        self.staged: Tensor | None = None  # for a table on disk: [max step tokens, width], filled before a step
        self._source = weights.source

    def rows_for(self, tokens: Sequence[int]) -> np.ndarray:
        """Does on the host what `find_rows` does, for all but the first `length - 1` tokens. Returns [T, heads].

        A decode step waits for this and for `read`, so both keep clear of torch's slow small ops.
        """
        (multipliers, sizes, offsets), ids, before = self._host_constants, np.array(tokens), self.length - 1
        mixed, has_ended, hashes = ids[before:] * multipliers[0], np.False_, []
        for age in range(1, self.length):
            has_ended = has_ended | (ids[before - age : -age] == self.end_id)
            mixed = mixed ^ np.where(has_ended, self.end_id, ids[before - age : -age]) * multipliers[age]
            hashes.append(mixed)
        return np.array(hashes).T.repeat(len(sizes) // before, 1) % sizes + offsets

    def announce(self, rows: np.ndarray) -> None:
        for reader, own in self._by_reader(rows.ravel())[0]:
            reader.announce(own)

    def read(self, rows: np.ndarray) -> Tensor:
        """Reads these rows from disk, and returns them as [T, width] in float32."""
        wanted, places = self._by_reader(rows.ravel())
        if len(wanted) > 1:  # so that the disk works on all shards at once
            for reader, own in wanted:
                reader.announce(own)
        fmt, cols = self.matrix.format, self.matrix.cols
        *starts, end = fmt.plane_offsets(rows.size, cols)
        packed = np.empty(end, np.uint8)  # a matrix of just these rows, for the CPU's kernel to decode
        for start, *parts in zip(starts, *(reader.read(own) for reader, own in wanted), strict=True):
            plane = torch.cat(parts).view(torch.uint8).numpy().ravel()
            packed[start : start + len(plane)] = plane
        found = Matrix(fmt, rows.size, cols, torch.from_numpy(packed))
        return self._cpu.embed(found, torch.from_numpy(places), 1.0).view(len(rows), -1)

    def open_on_disk(self) -> None:
        """Call it before any read. It refuses a format whose rows cannot be read one by one."""
        self._readers = [self._source.rows(ref) for ref in dict.fromkeys(cut.ref for cut in self._cuts)]
        self._cpu = CpuKernels(1)

    def _by_reader(self, rows: np.ndarray) -> tuple[list[tuple[RowReader, np.ndarray]], np.ndarray]:
        """Returns each stored matrix's reader with its own rows, and where each of `rows` comes among all of those."""
        if len(self._readers) == 1:
            return [(self._readers[0], rows)], np.arange(len(rows), dtype=np.int32)
        order = rows.argsort()
        shards, own = np.divmod(rows[order], self._cuts[0].ref.rows)
        firsts = [0, *(np.flatnonzero(shards[1:] != shards[:-1]) + 1).tolist(), len(rows)]
        wanted = [(self._readers[shards[first]], own[first:end]) for first, end in pairwise(firsts)]
        return wanted, order.argsort().astype(np.int32)


def _shards(weights: Weights, module: str, rows: int, cols: int, parts: int) -> list[Submatrix]:
    """Lists the table's shards. A table that is stored whole is cut too, since kernels index a matrix in 32 bits."""
    size = -(-rows // max(1, parts))
    spans = [range(first, min(first + size, rows)) for first in range(0, rows, size)]
    if not weights.source.has(f"{module}.shard_0"):
        return [Submatrix(MatrixRef(module, rows, cols, "table"), span) for span in spans]
    return [Submatrix.whole(MatrixRef(f"{module}.shard_{n}", len(span), cols, "table")) for n, span in enumerate(spans)]


def _primes(least: int) -> Iterator[int]:
    return (n for n in count(least) if all(n % factor for factor in range(2, isqrt(n) + 1)))
