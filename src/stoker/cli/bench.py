"""`stoker bench`: measures decode and prefill speed."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table

from stoker.cli.engine_flags import ModelArgument, ModelFlag, pick_model, typed_path, with_engine_flags
from stoker.errors import StokerError
from stoker.options import MAX_DRAFT_TOKENS, Options

_PARTS = {"device": "device work", "misses": "wait for misses", "link": "link, all step", "cpu": "CPU's experts"}


@with_engine_flags
def bench(
    options: Options,
    model: ModelArgument = None,
    model_flag: ModelFlag = None,
    batch: Annotated[str, typer.Option(metavar="N,...", help="Batch sizes for decode.")] = "1",
    prompt_tokens: Annotated[str, typer.Option(metavar="N,...", help="Prompt lengths for prefill.")] = "128,1024",
    replay: Annotated[
        Path | None, typer.Option(metavar="TRACE", parser=typed_path, help="Route as this .npz trace does.")
    ] = None,
    decode_tokens: Annotated[int | None, typer.Option(help="Tokens per sequence in each decode run.")] = None,
    context_tokens: Annotated[int, typer.Option(min=1, help="Prompt length before each decode run.")] = 128,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each measurement.")] = 3,
    accept: Annotated[
        str, typer.Option(metavar="RATE,...", help="Draft with the MTP head, and accept each depth at this rate.")
    ] = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead of tables.")] = False,
) -> None:
    """Measure decode and prefill speed, and show where a decode step's time goes."""
    model, batches = pick_model(model, model_flag), _counts("--batch", batch)
    lengths, rates = _counts("--prompt-tokens", prompt_tokens), _rates(accept)
    from stoker.bench.protocol import run_bench

    result = run_bench(
        model=model,
        options=options,
        batches=batches,
        prompt_tokens=lengths,
        replay=replay,
        decode_tokens=decode_tokens,
        repeats=repeats,
        context_tokens=context_tokens,
        accept=rates,
    )
    if as_json:
        print(json.dumps(result), flush=True)
    else:
        _print_tables(result)


def _counts(flag: str, text: str) -> list[int]:
    words = text.replace(",", " ").split()
    # refuse 4,096 rather than read it as 4 and 96
    if not words or not all(re.fullmatch(r"[1-9][0-9]{0,8}", word) for word in words):
        raise StokerError(
            f"{flag} needs whole numbers of 1 or more, with commas only between them, as in 8,1024, not {text!r}."
        )
    return [int(word) for word in words]


def _rates(text: str) -> list[float]:
    words = text.replace(",", " ").split()
    rates = [float(word) for word in words if re.fullmatch(r"0?\.[0-9]+|0|1(\.0*)?", word)]
    if len(rates) < len(words) or len(rates) > MAX_DRAFT_TOKENS or rates != sorted(rates, reverse=True):
        raise StokerError(
            f"--accept needs up to {MAX_DRAFT_TOKENS} shares of all steps, none above the one before it, as in "
            f"0.84,0.71,0.60, not {text!r}."
        )
    return rates


def _print_tables(result: dict[str, Any]) -> None:
    from stoker.planning.budget import gib

    decode = _table("Decode batch", "Context", "tok/s", "Step, ms", "Miss rate")
    for row in result["decode"]:
        decode.add_row(*_cells(row, batch="d", context_tokens="d", tok_s=".1f", step_ms=".2f", miss_rate=".1%"))
    prefill = _table("Prompt tokens", "First token, ms", "tok/s")
    for row in result["prefill"]:
        prefill.add_row(str(row["tokens"]), f"{row['ttft_ms']:.1f}", f"{row['tokens'] / row['ttft_ms'] * 1000:.0f}")
    console = Console(markup=False, highlight=False)
    experts = f"backend {result['backend']}, {result['expert_slots']} expert slots"
    console.print(f"{result['device']}, {'dense model' if result['routing'] == 'none' else experts}")
    console.print(f"Weights: {result['weights']}, {gib(result['weight_bytes'])}. Routing: {result['routing']}.")
    parts: Table | str = _parts_table(result["decode"])
    if "simulated_acceptance" in result:
        gains = ", ".join(f"{row['tokens_per_step']} at batch {row['batch']}" for row in result["decode"])
        parts = f"Acceptance is simulated. Tokens per step and sequence: {gains}."
    console.print(decode, parts, prefill, f"Peak host memory: {gib(result['peak_host_bytes'])}")


def _parts_table(rows: list[dict[str, Any]]) -> Table:
    table = _table("Batch", "Part of a step", "ms", "MB", "GB/s", "Ceiling, GB/s", "Of it")
    for row in rows:
        for index, (name, part) in enumerate(row["breakdown"].items()):
            figures = part | {"mb": part["bytes"] / 1e6}
            cells = _cells(figures, ms=".2f", mb=".1f", gb_s=".1f", ceiling_gb_s=".1f", of_ceiling=".0%")
            table.add_row("" if index else str(row["batch"]), _PARTS[name], *cells)
        table.add_section()
    return table


def _cells(row: dict[str, Any], **formats: str) -> list[str]:
    return ["-" if row[key] is None else format(row[key], spec) for key, spec in formats.items()]


def _table(*headers: str) -> Table:
    return Table(*(Column(header, justify="right") for header in headers))
