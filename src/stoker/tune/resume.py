"""What an interrupted search has found, so that the same command goes on from there."""

import hashlib
import json
import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from stoker.hardware.host import cache_folder, write_atomically
from stoker.kernels.table_files import from_entry, to_entry
from stoker.kernels.tables import Choice, Target
from stoker.tune.worker import Job, Result

log = logging.getLogger("stoker")

VERSION = 1
_LEAST_US, _MOST = 1e-3, 1e12  # of any figure that was measured


@dataclass
class Progress:
    path: Path
    results: dict[int, Result] = field(default_factory=dict)
    banned: set[Choice] = field(default_factory=set)
    is_of_later_version: bool = False  # the file at `path`, which is then left as it is

    @classmethod
    def of(cls, job: Job, target: Target) -> "Progress":
        """Empty, unless there is a sound file of this version."""
        about = str(job.shape), job.shape.layout.record_bytes, target.name, job.threads
        digest = hashlib.sha256(repr(about).encode() + (b"" if job.trace is None else job.trace.tobytes()))
        path = cache_folder() / "tuning" / f"{digest.hexdigest()[:16]}.json"
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] > VERSION:
                return cls(path, is_of_later_version=True)
            if stored["version"] == VERSION:
                results = [_result(each, target) for each in stored["results"]]
                banned = {from_entry(each, target.has_tiles) for each in stored["banned"]}
                return cls(path, {each.tokens: each for each in results}, banned)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError):
            pass
        return cls(path)

    def save(self) -> None:
        if self.is_of_later_version:
            return
        results = [asdict(each) | {"choice": to_entry(each.choice)} for each in self.results.values()]
        content = {"version": VERSION, "results": results, "banned": [to_entry(each) for each in self.banned]}
        try:
            write_atomically(self.path, json.dumps(content))
        except OSError as error:
            log.warning("This search cannot be resumed (%s). Set STOKER_CACHE_DIR to a writable folder.", error)

    def forget(self, counts: list[int]) -> None:
        """Once they are all done, asking for them again means measuring again."""
        self.results = {tokens: each for tokens, each in self.results.items() if tokens not in counts}
        if self.results or self.banned:
            self.save()
        elif self.path.exists() and not self.is_of_later_version:
            self.path.unlink()


def _result(stored: dict[str, Any], target: Target) -> Result:
    default_us = None if stored["default_us"] is None else _figure(stored["default_us"], _LEAST_US)
    skipped = {reason: int(_figure(count)) for reason, count in stored["skipped"].items()}
    figures = _figure(stored["tuned_us"], _LEAST_US), _figure(stored["error"]), int(_figure(stored["tried"])), skipped
    return Result(int(_figure(stored["tokens"])), from_entry(stored["choice"], target.has_tiles), default_us, *figures)


def _figure(value: float, least: float = 0) -> float:
    if not least <= value <= _MOST:
        raise ValueError(value)
    return float(value)
