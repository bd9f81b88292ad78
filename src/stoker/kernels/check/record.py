"""Stores the check's results in one JSON file for each set-up. Losing a file only costs a new check."""

import hashlib
import json
import logging
import platform
from dataclasses import asdict, dataclass, field
from importlib import import_module
from pathlib import Path

from stoker.hardware.cards import find_cards
from stoker.hardware.device import Device
from stoker.hardware.driver import describe_torch
from stoker.hardware.host import cache_folder, write_atomically
from stoker.kernels.tables import Tile

log = logging.getLogger("stoker")

_SOURCES = Path(__file__).parents[1]


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Setup:
    """Everything that a result depends on, apart from the kernel variant, which includes its shape and its tile."""

    card: str
    driver: str
    torch: str
    triton: str
    kernel_source: str

    @classmethod
    def here(cls, device: Device) -> "Setup":
        # A driver that reports no version of its own is a part of Linux.
        drivers = {card.driver_version for card in find_cards() if card.vendor == device.vendor and card.driver_version}
        driver = ", ".join(sorted(drivers)) or f"that of Linux {platform.release()}"
        source = digest("".join(path.read_text("utf-8") for path in sorted(_SOURCES.rglob("*.py"))))
        return cls(device.name, driver, describe_torch(), import_module("triton").__version__, source)

    @property
    def path(self) -> Path:
        return cache_folder() / "kernel-checks" / f"{digest(json.dumps(asdict(self)))}.json"


@dataclass
class Record:
    passed: set[str] = field(default_factory=set)  # digests of variants
    # The replacement, by the digest of a matmul and its wrong tile.
    replaced: dict[str, Tile] = field(default_factory=dict)
    # Reports for `stoker doctor`, by variant; each start retries them.
    failed: dict[str, str] = field(default_factory=dict)


def load(setup: Setup) -> Record:
    """Returns the set-up's record, or an empty one if its file is missing or is not exactly as it was written."""
    try:
        stored = json.loads(setup.path.read_bytes())
        results = stored["results"]
        if stored["setup"] != asdict(setup) or stored["checksum"] != digest(json.dumps(results)):
            return Record()
        replaced = {key: Tile(*sizes) for key, sizes in results["replaced"].items()}
        return Record(set(results["passed"]), replaced, results["failed"])
    except (OSError, ValueError, LookupError, TypeError, RuntimeError):
        return Record()


def save(setup: Setup, record: Record) -> None:
    """Writes the record, and keeps the passes and replacements that other processes or ranks have saved meanwhile."""
    known = load(setup)
    results = {
        "passed": sorted((known.passed | record.passed) - record.failed.keys()),
        "replaced": {
            key: [tile.tokens, tile.rows, tile.cols, tile.warps, tile.stages]
            for key, tile in (known.replaced | record.replaced).items()
        },
        "failed": record.failed,
    }
    stored = {"setup": asdict(setup), "checksum": digest(json.dumps(results)), "results": results}
    try:
        write_atomically(setup.path, json.dumps(stored, indent=1) + "\n")
    except (OSError, RuntimeError) as error:
        log.warning("Every start will check the kernels again (%s). Set STOKER_CACHE_DIR to a writable folder.", error)
