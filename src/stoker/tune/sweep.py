"""Tunes one shape at every token count: divides the counts and the time among the workers, and saves the results."""

import json
import logging
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from stoker.errors import StokerError
from stoker.kernels.table_files import file_names, read_table, to_entry, write_table
from stoker.kernels.tables import Choice, Shape, Table, Target
from stoker.tune.evaluator import DeviceLost
from stoker.tune.pool import WorkerPool
from stoker.tune.resume import SavedSearch
from stoker.tune.worker import TuneResult, TuneSetup

log = logging.getLogger("stoker")

TOKEN_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)

Listener = Callable[[TuneResult], None]


@dataclass(frozen=True)
class SweepReport:
    shape: Shape
    target: Target
    results: list[TuneResult]
    table: str | None  # the path of the table that was written, or that was timed
    left: list[int]  # token counts that were not reached before the time limit

    @property
    def mean_speedup(self) -> float | None:
        ratios = [result.speedup for result in self.results if result.speedup]
        return statistics.geometric_mean(ratios) if ratios else None


def check_folder(folder: Path) -> None:
    with _writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


def time_in_use(pool: WorkerPool, setup: TuneSetup, counts: Sequence[int], on_result: Listener) -> SweepReport:
    target, results = _target(pool, counts), []
    table = pool.call_all("table_in_use")[0]
    try:
        for result in pool.map_counts("time_in_use", counts, lambda tokens: (tokens,)):
            results.append(result)
            on_result(result)
    except DeviceLost:
        raise StokerError("The tiles in use broke the GPU's context. Tune without --no-search.") from None
    return SweepReport(setup.shape, target, sorted(results, key=lambda result: result.tokens), table, [])


def tune(
    pool: WorkerPool,
    setup: TuneSetup,
    counts: Sequence[int],
    folder: Path,
    on_result: Listener,
    seconds: float = math.inf,
) -> SweepReport:
    """Searches at each token count, and updates the table in `folder` after every one."""
    deadline, target = time.monotonic() + seconds, _target(pool, counts)
    path, saved = folder / file_names(setup.shape, target)[0], SavedSearch.of(setup, target)
    entries = _existing_entries(path, setup.shape, target)
    todo = [tokens for tokens in counts if tokens not in saved.results]
    if len(todo) < len(counts):
        log.info("Resuming: %d of %d sizes are done.", len(counts) - len(todo), len(counts))

    def keep(result: TuneResult) -> None:
        entries[result.tokens] = result.choice
        with _writing_to(folder):
            write_table(path, setup.shape, Table(entries))
        on_result(result)

    def arguments(tokens: int) -> tuple[object, ...]:
        rounds_left = math.ceil((len(todo) - todo.index(tokens)) / pool.size)
        share = (deadline - time.monotonic()) / rounds_left
        return tokens, max(share, 1e-9) if tokens == todo[0] else share, entries, saved.banned

    for tokens in counts:
        if tokens not in todo:
            keep(saved.results[tokens])
    try:
        for result in filter(None, pool.map_counts("search", todo, arguments)):
            saved.results[result.tokens] = result
            saved.save()
            keep(result)
    except DeviceLost as lost:
        saved.banned.add(lost.args[0])
        saved.save()
        raise StokerError(
            f"A candidate broke the GPU's context: {json.dumps(to_entry(lost.args[0]))}. "
            "Run the command again to go on without it."
        ) from None
    results = [saved.results[tokens] for tokens in counts if tokens in saved.results]
    if not (left := [tokens for tokens in counts if tokens not in saved.results]):
        saved.forget(list(counts))
    return SweepReport(setup.shape, target, results, str(path), left)


def _target(pool: WorkerPool, counts: Sequence[int]) -> Target:
    targets = set(pool.call_all("target", max(counts)))
    if len(targets) > 1:
        names = " and ".join(sorted(target.name for target in targets))
        raise StokerError(
            f"A table is for one kind of GPU, but there are {names}. Hide the others, or leave out --ray."
        )
    return targets.pop()


def _existing_entries(path: Path, shape: Shape, target: Target) -> dict[int, Choice]:
    """Returns the entries of the table at `path`. Raises if that is valid JSON that we cannot add to and would lose."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        if path.exists():
            log.warning("%s will be replaced: %s.", path, error)
        return {}
    if not isinstance(content, dict) or "stoker" not in content:
        raise StokerError(f"{path} is another program's table, and would be lost. Name another --save-dir.")
    try:
        return read_table(path, shape, target).entries
    except ValueError as error:
        raise StokerError(f"{path} would be lost: {error}. Move it away, or name another --save-dir.") from None


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StokerError(f"Cannot save a table in {folder}: {error.strerror}. Name another with --save-dir.") from None
