"""Draws the plot for `stoker simulate --plot`. Only this module needs matplotlib."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from stoker.errors import StokerError

_SIGNATURE = re.compile(rb"Matplotlib v(ersion)?\d")  # matplotlib puts this in the metadata of all three formats
_MOST_PLOT_BYTES = 1 << 22


class MissPlot:
    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise StokerError(f"--plot needs a name that ends in .png, .svg or .pdf, not {path}.")
        self._path = path
        self._check_replaceable()

    def save(self, title: str, curve: Sequence[Any], labels: Mapping[str, str], marked_slots: int | None) -> None:
        figure = Figure(figsize=(7, 4.5), dpi=150, layout="constrained")
        axes, slots = figure.subplots(), [point["slots"] for point in curve]
        for (rule, label), style in zip(labels.items(), ("o-", "s--", "^:"), strict=True):
            axes.plot(slots, [point["miss_rate"][rule] for point in curve], style, label=label, clip_on=False)
        if marked_slots:
            axes.axvline(marked_slots, color="grey", linewidth=1, label=f"{marked_slots} slots")
        axes.set_title(title, parse_math=False)
        axes.set(xlabel="Cache slots", ylabel="Miss rate", xlim=(0, None), ylim=(0, None))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        experts = slots[0] / curve[0]["cache_rate"]
        shares = axes.secondary_xaxis("top", functions=(lambda size: size / experts, lambda share: share * experts))
        shares.set_xlabel("Share of all experts")
        shares.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
        axes.legend()
        self._check_replaceable()  # again, since the simulation may have taken minutes
        target = self._path.resolve()
        try:
            with TemporaryDirectory(dir=target.parent) as folder:  # a failed write leaves the earlier plot whole
                figure.savefig(draft := Path(folder, self._path.name))
                draft.replace(target)
        except OSError as error:
            raise self._refusal(error.strerror) from None

    def _check_replaceable(self) -> None:
        """Refuses to overwrite any file but an earlier plot."""
        path = self._path
        try:
            if not path.exists() or (path.is_file() and not path.stat().st_size):
                return
            if not (path.is_file() and path.stat().st_size < _MOST_PLOT_BYTES and _SIGNATURE.search(path.read_bytes())):
                raise self._refusal("it is not a plot, and would be lost")
        except OSError as error:
            raise self._refusal(error.strerror) from None

    def _refusal(self, reason: str | None) -> StokerError:
        return StokerError(f"Cannot write the plot to {self._path}: {reason}. Name another file.")
