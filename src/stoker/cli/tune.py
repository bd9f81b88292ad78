"""`stoker tune`: searches for the expert kernels' fastest tiles."""

import json
import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Column, Table

from stoker.cli.engine_flags import ModelArgument, ModelFlag, pick_model, typed_path
from stoker.errors import StokerError
from stoker.options import MAX_RANKS, Options

if TYPE_CHECKING:
    from stoker.kernels.tables import Shape
    from stoker.tune.sweep import Listener, SweepReport
    from stoker.tune.worker import TuneResult

_MOST_TOKENS = 32768  # the most tokens in a step
_MOST_SIDE = 1 << 16
_DURATION = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:(s|m|h)(?:ec(?:ond)?s?|in(?:ute)?s?|(?:ou)?rs?)?)?", re.IGNORECASE)


def _size(*names: str, text: str) -> Any:
    return typer.Option(
        *names, min=1, max=_MOST_SIDE, metavar="N", help=text, rich_help_panel="A shape in place of a model"
    )


def tune(
    model: ModelArgument = None,
    model_flag: ModelFlag = None,
    tp_size: Annotated[
        int, typer.Option("--tp-size", "--tp", min=1, max=MAX_RANKS, help="Tune the shapes that this many ranks run.")
    ] = 1,
    batch: Annotated[
        str | None,
        typer.Option("--batch", "--batch-size", metavar="N,...", help="Token counts. Unset, 18 from 1 to 4096."),
    ] = None,
    time_limit: Annotated[str | None, typer.Option(metavar="SECONDS", help="Such as 90 or 5m.")] = None,
    save_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to save tables. Unset, where engines look.")
    ] = None,
    search: Annotated[
        bool, typer.Option("--search/--no-search", "--tune", help="Search, or only time what would be used now.")
    ] = True,
    ray: Annotated[bool, typer.Option("--ray/--no-ray", help="Share the work among this machine's GPUs.")] = False,
    device: Annotated[str, typer.Option(help="One of auto, cuda, xpu, cpu.")] = "auto",
    threads: Annotated[
        int | None,
        typer.Option(
            "--threads", "--moe-cpu-threads", min=1, max=1024, help="Threads that run CPU kernels or compile GPU ones."
        ),
    ] = None,
    trace: Annotated[
        Path | None, typer.Option("--trace", "--replay", metavar="TRACE", help="Route as this .npz trace does.")
    ] = None,
    format_name: Annotated[
        str | None,
        typer.Option("--format", "--random-format", help="The experts' format. Unset, the model's, or bf16."),
    ] = None,
    experts: Annotated[int | None, _size("--experts", text="Experts in a layer.")] = None,
    top_k: Annotated[int | None, _size("--top-k", text="Experts for a token.")] = None,
    hidden: Annotated[int | None, _size("--hidden", text="The hidden size.")] = None,
    width: Annotated[int | None, _size("--width", text="An expert's intermediate size.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead of a table.")] = False,
) -> None:
    """Find the fastest tiles for the expert kernels on this device. It needs only the model's config."""
    counts, deadline = _counts(batch), time.monotonic() + _seconds(time_limit)
    device, format_name = Options(device=device).device, _format(format_name)
    sizes = {"--experts": experts, "--top-k": top_k, "--hidden": hidden, "--width": width}
    from stoker.kernels.table_lookup import folders, own_folder
    from stoker.tune import sweep
    from stoker.tune.pool import worker_pool
    from stoker.tune.shapes import rank_shapes, routes_for
    from stoker.tune.worker import TuneSetup

    counts = counts or list(sweep.TOKEN_COUNTS)
    shapes = rank_shapes(_shapes(model, model_flag, sizes, format_name), tp_size)
    setups = [TuneSetup(shape, device, threads, routes_for(shape, trace) if trace else None) for shape in shapes]
    folder = typed_path(str(save_dir or own_folder()))
    if search:
        sweep.check_folder(folder)
    reports = []
    for index, setup in enumerate(setups):
        with worker_pool(setup, under_ray=ray) as pool, _showing(setup.shape, len(counts)) as on_result:
            if search:
                seconds = (deadline - time.monotonic()) / (len(setups) - index)
                reports.append(sweep.tune(pool, setup, counts, folder, on_result, seconds))
            else:
                reports.append(sweep.time_in_use(pool, setup, counts, on_result))
        if not as_json:
            _print_report(reports[-1], search)
        if left := reports[-1].left:
            typer.echo(f"Time ran out before {', '.join(map(str, left))} tokens. Run it again to go on.", err=True)
    if as_json:
        print(json.dumps({"device": reports[0].target.name, "shapes": [*map(_as_object, reports)]}), flush=True)
    if search and folder.resolve() not in [known.resolve() for known in folders()]:
        typer.echo(f"To use it, set STOKER_TUNED_CONFIG_FOLDER={folder.resolve()}", err=True)


def _counts(text: str | None) -> list[int]:
    if text is None:
        return []
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and len(word) < 9 and 1 <= int(word) <= _MOST_TOKENS for word in words):
        raise StokerError(f"--batch needs whole numbers from 1 to {_MOST_TOKENS}, with commas between, not {text!r}.")
    return sorted(set(map(int, words)))


def _seconds(text: str | None) -> float:
    if text is None:
        return math.inf
    if not (match := _DURATION.fullmatch(text.strip())) or not float(match[1]):
        raise StokerError(f"--time-limit needs a time above zero, such as 90 or 5m, not {text!r}.")
    return float(match[1]) * 60 ** "smh".index((match[2] or "s").lower())


def _format(name: str | None) -> str | None:
    if name is None:
        return None
    from stoker.formats import FORMATS

    if name.strip().lower() not in FORMATS:
        raise StokerError(f"--format must be one of {', '.join(FORMATS)}, not {name!r}.")
    return name.strip().lower()


def _shapes(model: str | None, flagged: str | None, sizes: dict[str, int | None], fmt: str | None) -> list["Shape"]:
    from stoker.kernels.placement import MAX_EXPERTS
    from stoker.tune.shapes import bare_shape, shapes_of

    given = [size for size in sizes.values() if size]
    if model or flagged:
        if given:
            raise StokerError(f"Give a model or a shape ({', '.join(sizes)}), not both.")
        return shapes_of(pick_model(model, flagged), fmt)
    if missing := [flag for flag, size in sizes.items() if not size]:
        raise StokerError(f"Name a model, or give a whole shape: it lacks {', '.join(missing)}.")
    experts, top_k, hidden, width = given
    if experts > MAX_EXPERTS:
        raise StokerError(f"--experts can be at most {MAX_EXPERTS}, not {experts}.")
    return [bare_shape(experts, top_k, hidden, width, fmt or "bf16")]


@contextmanager
def _showing(shape: "Shape", sizes: int) -> Iterator["Listener"]:
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    console.print(f"Timing {shape}")
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Sizes", total=sizes)

        def on_result(result: "TuneResult") -> None:
            bar.advance(task)
            skipped = "".join(f", {count} skipped ({reason})" for reason, count in result.skipped.items())
            label = f"[{bar.tasks[0].completed:.0f}/{sizes}] {result.tokens} tokens"
            console.print(f"{label}: {result.tuned_us:.1f} µs, {result.tried} tried{skipped}")

        yield on_result


def _print_report(report: "SweepReport", searched: bool) -> None:
    headers = "Tokens", "Default, µs", "Tuned, µs" if searched else "In use, µs", "Speed-up"
    table = Table(*(Column(header, justify="right") for header in headers))
    for result in report.results:
        default = "fails" if result.default_us is None else f"{result.default_us:.1f}"
        speedup = "-" if result.default_us is None else f"{result.speedup:.2f}x"
        table.add_row(str(result.tokens), default, f"{result.tuned_us:.1f}", speedup)
    console = Console(markup=False, highlight=False)
    console.print(f"{report.target.name}: {report.shape}", soft_wrap=True)
    console.print(table)
    if report.mean_speedup:
        console.print(f"Geometric mean of the speed-ups: {report.mean_speedup:.2f}x")
    where = (
        f"Saved {report.table}" if searched else f"In use: {report.table or 'the defaults, since there is no table'}"
    )
    console.print(where, soft_wrap=True)


def _as_object(report: "SweepReport") -> dict[str, Any]:
    from stoker.kernels.table_files import to_entry

    shape = report.shape
    return {
        "experts": shape.experts,
        "top_k": shape.top_k,
        "hidden": shape.layout.hidden,
        "width": shape.layout.width,
        "format": shape.format_name,
        "results": [
            asdict(result) | {"choice": to_entry(result.choice), "speedup": result.speedup} for result in report.results
        ],
        "mean_speedup": report.mean_speedup,
        "table": report.table,
        "left": report.left,
    }
