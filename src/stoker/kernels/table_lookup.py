"""Finds the table for a shape on a device."""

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
    """The first that has a usable table wins."""
    ours, vllm = (os.environ.get(f"{name}_TUNED_CONFIG_FOLDER", "").strip() for name in ("STOKER", "VLLM"))
    return [Path(os.path.expanduser(each)) for each in (ours, own_folder(), vllm, SHIPPED) if each]  # noqa: PTH111


def find_table(kernels: Kernels, shape: Shape) -> tuple[Path, Table] | None:
    """Warns of each of the user's files that it has to pass over. A shipped one may be another model's namesake."""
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


def use_tables(kernels: Kernels, shapes: Iterable[Shape], tune_command: str) -> set[int]:
    """Gives the kernels a table for each shape that has one. Returns the tables' `edges`."""
    found = {shape: find_table(kernels, shape) for shape in dict.fromkeys(shapes)}
    edges: set[int] = set()
    for shape, each in found.items():
        if each:
            log.info("Expert kernels are tuned by %s", each[0])
            kernels.tables[shape.layout] = each[1]
            edges |= each[1].edges()
    if not all(found.values()):
        log.info("Expert kernels are not tuned for this device. `%s` may make them faster.", tune_command)
    return edges
