"""Saves what an interrupted search has found, so that the same command resumes it."""

import hashlib
import json
import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from stoker.hardware.host import cache_folder, write_atomically
from stoker.kernels.table_files import from_entry, to_entry
from stoker.kernels.tables import Choice, Target
from stoker.tune.worker import TuneResult, TuneSetup

log = logging.getLogger("stoker")

VERSION = 1
_LEAST_US, _MOST = 1e-3, 1e12  # bounds on the figures in a saved search


@dataclass
class SavedSearch:
    path: Path
    results: dict[int, TuneResult] = field(default_factory=dict)
    banned: set[Choice] = field(default_factory=set)
    is_of_later_version: bool = False  # the file at `path` is from a later version, and must not be overwritten

    @classmethod
    def of(cls, setup: TuneSetup, target: Target) -> "SavedSearch":
        """Loads the saved search for this setup. It is empty unless there is a valid file of this version."""
        about = str(setup.shape), setup.shape.layout.record_bytes, target.name, setup.threads
        digest = hashlib.sha256(repr(about).encode() + (b"" if setup.trace is None else setup.trace.tobytes()))
        path = cache_folder() / "tuning" / f"{digest.hexdigest()[:16]}.json"
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] > VERSION:
                return cls(path, is_of_later_version=True)
            if stored["version"] == VERSION:
                results = [_result(entry, target) for entry in stored["results"]]
                banned = {from_entry(entry, target.has_tiles) for entry in stored["banned"]}
                return cls(path, {result.tokens: result for result in results}, banned)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError):
            pass
        return cls(path)

    def save(self) -> None:
        if self.is_of_later_version:
            return
        results = [asdict(result) | {"choice": to_entry(result.choice)} for result in self.results.values()]
        content = {"version": VERSION, "results": results, "banned": [to_entry(choice) for choice in self.banned]}
        try:
            write_atomically(self.path, json.dumps(content))
        except OSError as error:
            log.warning("This search cannot be resumed (%s). Set STOKER_CACHE_DIR to a writable folder.", error)

    def forget(self, counts: list[int]) -> None:
        """Drops the results of a finished search, so that asking for the same counts again measures them again."""
        self.results = {tokens: result for tokens, result in self.results.items() if tokens not in counts}
        if self.results or self.banned:
            self.save()
        elif self.path.exists() and not self.is_of_later_version:
            self.path.unlink()


def _result(stored: dict[str, Any], target: Target) -> TuneResult:
    default_us = None if stored["default_us"] is None else _figure(stored["default_us"], _LEAST_US)
    skipped = {reason: int(_figure(count)) for reason, count in stored["skipped"].items()}
    figures = _figure(stored["tuned_us"], _LEAST_US), _figure(stored["error"]), int(_figure(stored["tried"])), skipped
    return TuneResult(
        int(_figure(stored["tokens"])), from_entry(stored["choice"], target.has_tiles), default_us, *figures
    )


def _figure(value: float, least: float = 0) -> float:
    if not least <= value <= _MOST:
        raise ValueError(value)
    return float(value)
