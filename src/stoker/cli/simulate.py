"""`stoker simulate`: replays a routing trace against each cache policy."""

import json
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

from stoker.cli.engine_flags import typed_path
from stoker.errors import StokerError
from stoker.options import Options

if TYPE_CHECKING:
    from stoker.experts.trace import Trace

_CURVE_RATES = 0.05, 0.1, 0.15, 0.25, 0.5, 0.75
_HEADLINE_RATE = 0.25  # the cache size at the top of the JSON, if none is given
_LABELS = {"default": "Default (frequency)", "lru": "LRU", "belady": "Belady's rule"}


def simulate(
    path: Annotated[
        Path, typer.Argument(metavar="TRACE", parser=typed_path, help="An .npz routing trace.", show_default=False)
    ],
    moe_cache_rate: Annotated[float | None, typer.Option(help="One cache size, as a share of all experts.")] = None,
    moe_cache_size: Annotated[int | None, typer.Option(help="One cache size, in experts.")] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", parser=typed_path, help="Draw the curve, as .png, .svg or .pdf.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead of a table.")] = False,
) -> None:
    """Show a routing trace's miss rates by cache policy and size, counted after its first quarter."""
    Options(moe_cache_rate=moe_cache_rate, moe_cache_size=moe_cache_size)  # refuse what the engine would
    figure = _new_figure(plot) if plot else None  # check --plot before the minutes that a long trace takes
    from stoker.experts.trace import read_trace

    trace = read_trace(path)
    asked = _asked_slots(trace, moe_cache_rate, moe_cache_size)
    sizes = {_curve_slots(trace, rate) for rate in _CURVE_RATES} if asked is None or plot else set()
    slots = asked or _curve_slots(trace, _HEADLINE_RATE)
    result = _result(trace, slots, sorted({slots, *sizes}))
    if as_json:
        print(json.dumps(result), flush=True)
    else:
        _print_table(result)
    if figure:
        figure.save(path.name, result["curve"], _LABELS, asked)


def _new_figure(path: Path) -> Any:
    try:
        return import_module("stoker.cli.miss_plot").MissPlot(path)
    except ModuleNotFoundError as error:
        raise StokerError(f"--plot needs matplotlib ({error}). Run: pip install matplotlib") from None


def _all_experts(trace: "Trace") -> int:
    return trace.experts.shape[1] * trace.num_experts


def _curve_slots(trace: "Trace", rate: float) -> int:
    return max(trace.experts.shape[2], round(rate * _all_experts(trace)))


def _asked_slots(trace: "Trace", rate: float | None, size: int | None) -> int | None:
    slots, top_k = size if rate is None else round(rate * _all_experts(trace)), trace.experts.shape[2]
    if slots is not None and slots < top_k:
        raise StokerError(
            f"A cache of {slots} slots cannot hold the {top_k} experts that one token uses in a layer. "
            f"Give --moe-cache-size {top_k} or more."
        )
    return slots and min(slots, _all_experts(trace))


def _result(trace: "Trace", slots: int, sizes: list[int]) -> dict[str, Any]:
    from stoker.experts.curve import miss_curve
    from stoker.hardware.cores import default_threads

    (tokens, layers, top_k), console = trace.experts.shape, Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        advance = partial(bar.advance, bar.add_task("Simulating", total=tokens))
        rates = miss_curve(trace, sizes, tokens // 4, default_threads(beside_gpu=False), advance)
    points = {
        size: {"slots": size, "cache_rate": size / _all_experts(trace), "miss_rate": rates[size]} for size in sizes
    }
    shape = {"tokens": tokens, "layers": layers, "top_k": top_k, "num_experts": trace.num_experts}
    return {**points[slots], "curve": list(points.values()), **shape}


def _print_table(result: dict[str, Any]) -> None:
    table = Table(*(Column(header, justify="right") for header in ("Slots", "Share", *_LABELS.values())))
    for point in result["curve"]:
        rates = point["cache_rate"], *(point["miss_rate"][rule] for rule in _LABELS)
        table.add_row(str(point["slots"]), *(f"{rate:.1%}" for rate in rates))
    Console(markup=False, highlight=False).print(
        "{tokens:,} tokens; {layers} layers of {num_experts} experts, top-{top_k}.".format(**result),
        "Miss rates after the first quarter:",
        table,
        sep="\n",
    )
