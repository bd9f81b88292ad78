"""Keeps a calibration between runs, as one small JSON file for each set-up. Losing one only costs a measurement."""

import hashlib
import json
import logging
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from stoker.experts.calibration.costs import Calibration
from stoker.formats import ExpertLayout
from stoker.hardware.host import cache_folder, cpu_name, write_atomically
from stoker.kernels.cpu import pick_isa

log = logging.getLogger("stoker")

VERSION = 1  # docs/formats.md says how to change it
_LEAST, _MOST = 1e-12, 1e20  # a stored figure outside these bounds means that the file is damaged


@dataclass(frozen=True)
class Setup:
    """Everything that a calibration depends on. Its digest names the file."""

    gpu: str | None
    cpu: str
    isa: str
    threads: int  # 0 if the CPU runs no expert
    has_link: bool  # whether experts are fetched over the PCIe link
    layout: str

    @classmethod
    def here(cls, gpu: str | None, backend: str, threads: int, layouts: Sequence[ExpertLayout]) -> "Setup":
        layout = statistics.mode(layouts)
        formats = "/".join(each.name for each in (layout.gate, layout.up, layout.down))
        return cls(
            gpu=gpu,
            cpu=cpu_name(),
            isa=pick_isa(),
            threads=threads if gpu is None or backend in ("hybrid", "cpu") else 0,
            has_link=gpu is not None and backend in ("hybrid", "offload"),
            layout=f"{layout.hidden}x{layout.width} {formats}, {layout.record_bytes} bytes",
        )

    @property
    def path(self) -> Path:
        digest = hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()[:16]
        return cache_folder() / "calibration" / f"{digest}.json"

    @property
    def figures(self) -> set[str]:
        """The fields of `Calibration` that are measured for this set-up."""
        names = {"expert_bytes"}
        if self.gpu:
            names |= {"gpu_bytes_per_s", "gpu_flops"}
        if self.has_link:
            names |= {"link_bytes_per_s"}
        if self.threads:
            names |= {"dram_bytes_per_s", "cpu_start_seconds", "cpu_expert_seconds", "cpu_token_seconds"}
        return names


def load(setup: Setup) -> Calibration | None:
    """Returns the stored calibration, or None if its file is missing, damaged or of another version."""
    try:
        stored = json.loads(setup.path.read_bytes())
        if stored["version"] != VERSION or stored["setup"] != asdict(setup):
            return None
        figures = {name: stored["figures"][name] for name in setup.figures}
        is_valid = all(
            (0 if name == "cpu_start_seconds" else _LEAST) <= value <= _MOST for name, value in figures.items()
        )
    except (OSError, ValueError, LookupError, TypeError, RuntimeError):
        return None
    return Calibration(**figures) if is_valid else None


def save(setup: Setup, calibration: Calibration) -> None:
    """Stores a calibration, unless that would replace a file of a later format version."""
    with suppress(OSError, ValueError, LookupError, TypeError, RuntimeError):
        if json.loads(setup.path.read_bytes())["version"] > VERSION:
            return
    figures = {each.name: getattr(calibration, each.name) for each in fields(calibration) if each.name in setup.figures}
    text = json.dumps({"version": VERSION, "setup": asdict(setup), "figures": figures}, indent=2)
    try:
        write_atomically(setup.path, text + "\n")
    except (OSError, RuntimeError) as error:
        log.warning("This machine's calibration is not kept (%s). Set STOKER_CACHE_DIR to a writable folder.", error)
