"""Draws the README's chart of Stoker against llama.cpp and FreeToken, as SVG on standard output.

A workload gets a panel if its peer's logs are given. Each cell compares Stoker with the median of the peer's fastest
setting.
"""

import argparse
import json
import statistics
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

Cell = tuple[str, int]  # a figure's JSON key, and its batch size or prompt length

CELLS: dict[Cell, str] = {
    ("tok_s", 1): "Decode, batch 1",
    ("ttft_ms", 128): "First token, 128",
    ("ttft_ms", 1024): "First token, 1,024",
    ("ttft_ms", 8000): "First token, 8,000",
}
PANELS = {  # by workload: its peer, and its model
    "g": ("llama.cpp", "Qwen3.6-35B-A3B, Q4_K"),
    "a": ("FreeToken", "Qwen3.6-35B-A3B, NVFP4"),
    "b": ("FreeToken", "gpt-oss-120b"),
}
UNITS = {"tok_s": "tok/s", "ttft_ms": "ms"}

# There is no background, so each colour has to stand out from both white and black.
OURS, PEER, TEXT = "#d9590b", "#8c959f", "#767e88"
LABELS_WIDTH, PANEL_WIDTH, LONGEST_BAR, BAR, TOP, ROW = 125, 310, 185, 14, 74, 42


def json_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the lines of a log that are JSON objects, and skips the others."""
    for line in path.read_text(errors="replace").splitlines():
        with suppress(ValueError):
            if isinstance(value := json.loads(line), dict):
                yield value


def figures_of(lines: list[dict[str, Any]]) -> dict[Cell, float]:
    """Returns the last figure that the log has for each cell. A list of runs counts as its median."""
    figures = {}
    for line in lines:
        for key in UNITS.keys() & line.keys():
            size, value = line.get("batch") or line.get("tokens") or line.get("prompt", 0), line[key]
            figures[key, size] = statistics.median(value) if isinstance(value, list) else value
    return figures


def settings_in(log: Path) -> list[dict[Cell, float]]:
    """FreeToken's log is of one setting. llama.cpp's has a line for each, with all of its figures."""
    lines = list(json_lines(log))
    by_line = [
        {("tok_s", 1): line["tok_s"]} | {("ttft_ms", int(size)): ms for size, ms in line["ttft_ms"].items()}
        for line in lines
        if "cpu_layers" in line
    ]
    return by_line or [figures_of(lines)]


def speed(cell: Cell, figure: float) -> float:
    return figure if cell[0] == "tok_s" else 1 / figure


def compared(name: str, ours: Path, modes: list[Path]) -> dict[Cell, tuple[float, float]]:
    """Returns our figure and the peer's best for each cell of one workload."""
    our_figures = figures_of([line for line in json_lines(ours) if line.get("case") == name])
    peers, pairs = [figures for path in modes for figures in settings_in(path)], {}
    for cell, label in CELLS.items():
        theirs = [figures[cell] for figures in peers if cell in figures]
        if cell not in our_figures or not theirs:
            raise SystemExit(f"{ours if theirs else modes[0]} has no figure for {name.upper()}: {label}.")
        pairs[cell] = our_figures[cell], max(theirs, key=lambda figure: speed(cell, figure))
    return pairs


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{words}</text>'


def bar(x: float, y: float, width: float, colour: str, words: str) -> str:
    shape = f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR}" rx="2" fill="{colour}"/>'
    return shape + text(x + width + 6, y + BAR - 2, words)


def draw(panels: dict[str, dict[Cell, tuple[float, float]]]) -> Iterator[str]:
    """Yields the SVG's lines. The peers' bars all have one length, and ours are longer by our speed-up."""
    ratios = {
        (name, cell): speed(cell, ours) / speed(cell, theirs)
        for name, pairs in panels.items()
        for cell, (ours, theirs) in pairs.items()
    }
    unit = LONGEST_BAR / max(1.0, *ratios.values())
    width, height = LABELS_WIDTH + PANEL_WIDTH * len(panels), TOP + ROW * len(CELLS)
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="system-ui, sans-serif" font-size="13" fill="{TEXT}" role="img">'
    )
    yield "<title>Stoker's speed against llama.cpp's and FreeToken's</title>"
    yield bar(LABELS_WIDTH, 4, BAR, OURS, "Stoker")
    yield bar(LABELS_WIDTH + 80, 4, BAR, PEER, "The other engine, at its best setting. A longer bar is faster.")
    for row, label in enumerate(CELLS.values()):
        yield text(0, TOP + ROW * row + BAR + 5, label)
    for column, (name, pairs) in enumerate(panels.items()):
        x = LABELS_WIDTH + PANEL_WIDTH * column
        peer, model = PANELS[name]
        yield text(x, TOP - 28, model, ' font-weight="600"')
        yield text(x, TOP - 12, f"against {peer}")
        for row, (cell, (ours, theirs)) in enumerate(pairs.items()):
            y, ratio = TOP + ROW * row, ratios[name, cell]
            times = f'<tspan font-weight="700" fill="{OURS}">{ratio:.1f}&#215;</tspan>'
            yield bar(x, y, unit * ratio, OURS, f"{times} {ours:,.0f} {UNITS[cell[0]]}")
            yield bar(x, y + BAR + 2, unit, PEER, f"{theirs:,.0f} {UNITS[cell[0]]}")
    yield "</svg>"


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ours", type=Path, help="the output of `python -m benchmarks speed INPUTS g a b`")
    for name, (peer, _) in PANELS.items():
        logs = f"the output of the harness for {peer} on {name.upper()}, one file for each mode"
        parser.add_argument(f"--{name}", type=Path, nargs="+", metavar="LOG", help=logs)
    args = parser.parse_args(argv)
    panels = {name: compared(name, args.ours, getattr(args, name)) for name in PANELS if getattr(args, name)}
    if not panels:
        parser.error("give the peer's logs for at least one workload")
    print(*draw(panels), sep="\n")
