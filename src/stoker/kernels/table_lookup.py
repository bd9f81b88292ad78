"""Finds the tuning table for a shape of experts on a device."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from stoker.hardware.host import cache_folder
from stoker.kernels.interface import Kernels
from stoker.kernels.table_files import file_names, read_table
from stoker.kernels.tables import Shape, Table

log = logging.getLogger("stoker")

SHIPPED = Path(__file__).with_name("tuned")


def own_folder() -> Path:
    return cache_folder() / "tuned"


def folders() -> list[Path]:
    """Returns the folders to search, in order. The first that has a usable table wins."""
    ours, vllm = (os.environ.get(f"{name}_TUNED_CONFIG_FOLDER", "").strip() for name in ("STOKER", "VLLM"))
    return [Path(os.path.expanduser(folder)) for folder in (ours, own_folder(), vllm, SHIPPED) if folder]  # noqa: PTH111


def find_table(kernels: Kernels, shape: Shape) -> tuple[Path, Table] | None:
    """Returns the first usable table and its path, and warns about each of the user's files that is unusable.

    An unusable shipped table is skipped quietly, since it may be for another model with the same file name.
    """
    names = file_names(shape, kernels.target)
    for path in dict.fromkeys(folder / name for folder in folders() for name in names):
        if not os.path.lexists(path):
            continue
        try:
            table = read_table(path, shape, kernels.target)
            kernels.check_table(shape, table)
        except ValueError as error:
            level = logging.DEBUG if path.parent == SHIPPED else logging.WARNING
            log.log(level, "%s is not used: %s. Delete it, or replace it with `stoker tune`.", path, error)
        else:
            return path, table
    return None


def use_tables(kernels: Kernels, shapes: Iterable[Shape], tune_command: str, is_invariant: bool) -> set[int]:
    """Gives the kernels a table for each shape that has one. Returns the tables' `edges`.

    If `is_invariant`, a token's result on a GPU must not depend on the size of a small step.
    """
    found = {shape: find_table(kernels, shape) for shape in dict.fromkeys(shapes)}
    edges: set[int] = set()
    for shape, path_and_table in found.items():
        if path_and_table:
            path, table = path_and_table
            log.info("Expert kernels are tuned by %s", path)
            if is_invariant and kernels.target.has_tiles:
                table = table.with_invariant_tokens()
            kernels.tables[shape.layout] = table
            edges |= table.edges()
    if not all(found.values()):
        log.info("Expert kernels are not tuned for this device. `%s` may make them faster.", tune_command)
    return edges
