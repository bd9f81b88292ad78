"""Reads and writes tuning tables as JSON, with vLLM's structure and file names. docs/formats.md has the format."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from stoker.formats.field import FLOAT_KINDS
from stoker.hardware.host import write_atomically
from stoker.kernels.tables import (
    LEAST_QUANTISED_GEMV_COLS,
    MAX_GEMV_TOKENS,
    MOST_BLOCK_TOKENS,
    Blocking,
    Choice,
    Part,
    Shape,
    Table,
    Target,
    Tile,
    is_gemv,
)

VERSION = 1

Entry = Mapping[str, Any]

_VENDOR_KEYS = {"grf_mode": str, "kpack": int, "matrix_instr_nonkdim": int, "waves_per_eu": int}
_VLLM_DTYPES = {
    "f16": "",
    "f32": ",dtype=float32",
    "fp8": ",dtype=fp8_w8a8",
    "fp8_block": ",dtype=fp8_w8a8,block_shape=[128,128]",
    "int4": ",dtype=int4_w4a16",
}
_LEAST_DOT, _MOST_DOT, _MOST_GEMV = 16, 512, 8192  # limits of a tile's side


def file_names(shape: Shape, target: Target) -> list[str]:
    """Returns Stoker's name for the table's file, then vLLM's if vLLM calls the format something else."""
    device, fmt = re.sub(r"[\s/]+", "_", target.name), shape.format_name
    dtypes = ["" if fmt == "bf16" else f",dtype={fmt}"]
    if target.has_tiles and (vllm_dtype := _VLLM_DTYPES.get("int4" if fmt.startswith("int4") else fmt)) is not None:
        dtypes.append(vllm_dtype)
    return [f"E={shape.experts},N={shape.layout.width},device_name={device}{dtype}.json" for dtype in dtypes]


def keys_of(part: Part) -> dict[str, Any]:
    if isinstance(part, Blocking):
        return {"BLOCK_SIZE_M": part.tokens, "task_weights": part.task_weights, "threads": part.threads}
    sizes = {"BLOCK_SIZE_M": part.tokens, "BLOCK_SIZE_N": part.rows, "BLOCK_SIZE_K": part.cols}
    return sizes | {"GROUP_SIZE_M": part.group, "num_warps": part.warps, "num_stages": part.stages} | dict(part.vendor)


def to_entry(choice: Choice) -> dict[str, Any]:
    """Converts a choice to JSON. vLLM multiplies by gate and up as one matrix, so its BLOCK_SIZE_N counts both."""
    first = choice[0]
    if isinstance(first, Blocking):
        return keys_of(first)
    return keys_of(replace(first, rows=2 * first.rows)) | {"down": keys_of(choice[1])}


def from_entry(entry: Entry, has_tiles: bool) -> Choice:
    """Converts a JSON entry to a choice, or raises ValueError."""
    if not has_tiles:
        tokens = _number(entry, "BLOCK_SIZE_M", 1, MOST_BLOCK_TOKENS)
        return (Blocking(tokens, _number(entry, "task_weights", 1, 1 << 30), _number(entry, "threads", 0, 1 << 16)),)
    both = _tile(entry)
    down = _tile(entry.get("down", entry))
    if (both.tokens == 1) != (down.tokens == 1):
        raise ValueError("BLOCK_SIZE_M is 1 for only one of the two products")
    return replace(both, rows=max(both.rows // 2, 1 if both.tokens == 1 else _LEAST_DOT)), down


def read_table(path: Path, shape: Shape, target: Target) -> Table:
    """Reads a table, or raises a ValueError that says what is wrong with the file."""
    content = _read_object(path)
    about = content.get("stoker")
    if about is not None:
        _check_origin(about, shape)
    entries = {int(key): entry for key, entry in content.items() if key.isdecimal()}
    if not entries or 0 in entries:
        raise ValueError("it needs entries for token counts of 1 or more")
    if about is None and (down_file := path.with_stem(f"{path.stem}_down")).exists():
        downs = _read_object(down_file)
        entries = {n: {"down": downs.get(str(n), entry)} | _object(entry) for n, entry in entries.items()}
    choices = {count: from_entry(entry, target.has_tiles) for count, entry in entries.items()}
    for choice in filter(is_gemv, choices.values()):
        _check_gemv(choice, shape)
    if about is None and target.has_tiles:  # vLLM has no GEMV, so its small sizes were not timed against one
        choices = {count: choice for count, choice in choices.items() if count > MAX_GEMV_TOKENS or is_gemv(choice)}
    if not choices:
        raise ValueError(f"it has no entry for more than {MAX_GEMV_TOKENS} tokens")
    return Table(choices)


def write_table(path: Path, shape: Shape, table: Table) -> None:
    about = {"version": VERSION, "hidden_size": shape.layout.hidden, "top_k": shape.top_k}
    entries = {str(count): to_entry(choice) for count, choice in table.entries.items()}
    write_atomically(path, json.dumps({"stoker": about} | entries, indent=2) + "\n")


def _read_object(path: Path) -> Entry:
    try:
        return _object(json.loads(path.read_bytes()))
    except (OSError, RecursionError) as error:
        raise ValueError(getattr(error, "strerror", None) or "it is nested too deeply") from None


def _object(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{json.dumps(value)[:40]} stands where a JSON object should")
    return value


def _check_origin(about: Entry, shape: Shape) -> None:
    if (version := _object(about).get("version")) != VERSION:
        raise ValueError(f"its format's version is {version}, and this Stoker reads {VERSION}")
    hidden, top_k = about.get("hidden_size"), about.get("top_k")
    if (hidden, top_k) != (shape.layout.hidden, shape.top_k):
        raise ValueError(f"it was made for hidden size {hidden} and top-{top_k}")


def _check_gemv(choice: Choice, shape: Shape) -> None:
    for tile, fmt in zip(choice, (shape.layout.gate, shape.layout.down), strict=True):
        if isinstance(tile, Tile) and fmt.codes.kind not in FLOAT_KINDS and tile.cols < LEAST_QUANTISED_GEMV_COLS:
            raise ValueError(f"a GEMV of {fmt.name} needs a BLOCK_SIZE_K of {LEAST_QUANTISED_GEMV_COLS} or more")


def _tile(entry: Entry) -> Tile:
    least, most = (1, _MOST_GEMV) if _object(entry).get("BLOCK_SIZE_M") == 1 else (_LEAST_DOT, _MOST_DOT)
    entry = {"GROUP_SIZE_M": 1, "num_warps": 4, "num_stages": 3} | dict(entry)
    for key, kind in _VENDOR_KEYS.items():
        if key in entry and type(entry[key]) is not kind:
            raise ValueError(f"{key} cannot be {json.dumps(entry[key])[:40]}")
    return Tile(
        tokens=_power_of_two(entry, "BLOCK_SIZE_M", least, most),
        rows=_power_of_two(entry, "BLOCK_SIZE_N", least, most),
        cols=_power_of_two(entry, "BLOCK_SIZE_K", _LEAST_DOT, most),
        warps=_power_of_two(entry, "num_warps", 1, 64),
        stages=_number(entry, "num_stages", 0, 16) or 2,  # older files for ROCm ask for its pipeline with 0
        group=_number(entry, "GROUP_SIZE_M", 1, 1024),
        vendor=tuple((key, entry[key]) for key in _VENDOR_KEYS if key in entry),
    )


def _number(entry: Entry, key: str, least: int, most: int) -> int:
    value = _object(entry).get(key)
    if type(value) is not int or not least <= value <= most:
        found = json.dumps(value)[:40] if key in entry else "missing"
        raise ValueError(f"{key} is {found}, and must be a whole number from {least} to {most}")
    return value


def _power_of_two(entry: Entry, key: str, least: int, most: int) -> int:
    if (value := _number(entry, key, least, most)).bit_count() != 1:
        raise ValueError(f"{key} is {value}, and must be a power of two")
    return value
