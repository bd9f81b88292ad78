"""Finds where each tensor of a checkpoint is stored, from the files' headers alone.

The `safetensors` package does not expose offsets, which we need to read parts of tensors and runs of several, and its
errors do not name the tensor at fault.
"""

import json
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from stoker.checkpoint.file_version import FileVersion
from stoker.checkpoint.hub import read_start
from stoker.checkpoint.lfs import refuse_lfs_pointer
from stoker.errors import StokerError

# Codes of eight bits or fewer are handled as bytes.
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "I32": torch.int32, "I64": torch.int64}
DTYPES |= dict.fromkeys(("U8", "I8", "F8_E4M3", "F8_E8M0"), torch.uint8)
FLOATS = "BF16", "F16", "F32"

_ITEM_BYTES = {name: dtype.itemsize for name, dtype in DTYPES.items()}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MAX_DIMENSIONS = 64  # NumPy's limit
_CHUNK_BYTES = 256 << 10  # most shards' headers then take one request to the hub
_READERS = 16  # a model on the hub may have a hundred shards


class TensorEntry(NamedTuple):
    file: FileVersion
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    end: int

    def check(self, dtypes: Collection[str], shapes: Sequence[tuple[int, ...]], purpose: str = "") -> None:
        if self.dtype not in dtypes:
            raise self.refusal(f"is {self.dtype}, where we can read {' or '.join(dtypes)}{purpose}")
        if self.shape not in shapes:
            raise StokerError(
                f"{self.file}: {self.name} is {list(self.shape)}, but the config needs {list(shapes[0])}{purpose}."
            )

    def refusal(self, reason: str) -> StokerError:
        return StokerError(f"{self.file}: {self.name} {reason}. Pick a checkpoint in another format.")


class TensorTable:
    def __init__(self, folder: Path, paths: Sequence[Path], rename: Callable[[str], list[str]]) -> None:
        self.folder = folder
        with ThreadPoolExecutor(_READERS) as pool:
            headers = list(pool.map(lambda path: read_start(path, _read_header, _CHUNK_BYTES), paths))
        self.files = [version for version, _ in headers]
        self.entries = {name: entry for _, entries in headers for entry in entries for name in rename(entry.name)}
        self._names = sorted(self.entries)
        self.modules: dict[str, dict[str, TensorEntry]] = defaultdict(dict)  # names are split at the last dot
        for name in self._names:
            module, _, key = name.rpartition(".")
            self.modules[module][key] = self.entries[name]

    def has_prefix(self, prefix: str) -> bool:
        index = bisect_left(self._names, prefix)
        return index < len(self._names) and self._names[index].startswith(prefix)

    def checked(self, name: str, shape: tuple[int, ...], dtypes: Collection[str] = FLOATS) -> TensorEntry:
        if name not in self.entries:
            raise self.missing(name)
        self.entries[name].check(dtypes, [shape])
        return self.entries[name]

    def missing(self, name: str) -> StokerError:
        """Names what the checkpoint has in the tensor's place, which shows a layout that we do not know."""
        start = bisect_left(self._names, module := name.rpartition(".")[0])
        others = [self.entries[other].name for other in self._names[start : start + 4] if other.startswith(module)]
        cause = "The config is another model's, or the weights are named in a way that we cannot read."
        found = f" It has {', '.join(others)}." if others else ""
        return StokerError(f"{self.folder} has no tensor {name}, which its config needs.{found} {cause}")


def _read_header(file: BinaryIO, version: FileVersion) -> tuple[FileVersion, list[TensorEntry]]:
    """Parses a file's header, and checks that the file holds every tensor that the header lists."""
    path, file_bytes = Path(version.path), version.size
    try:
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > min(file_bytes, _MAX_HEADER_BYTES):
            raise ValueError(f"its header would end at byte {start} of {file_bytes}")
        header = json.loads(file.read(start - 8))
        if not isinstance(header, dict):
            raise ValueError("its header is not a table")
        header.pop("__metadata__", None)
        return version, _entries(version, header, start)
    except (ValueError, RecursionError) as error:
        refuse_lfs_pointer(path)
        raise StokerError(f"{path} is truncated or damaged: {error}. Download it again.") from None


def _entries(file: FileVersion, header: dict[str, Any], start: int) -> list[TensorEntry]:
    entries = []
    for name, fields in header.items():
        try:
            dtype, shape, (first, last) = fields["dtype"], tuple(fields["shape"]), fields["data_offsets"]
            # Check this before math.prod, which would repeat a string, and take minutes over very many numbers.
            if type(sum(shape, first + last)) is not int or len(shape) > _MAX_DIMENSIONS:
                raise ValueError
            # A type that we do not know is refused only if the model needs that tensor.
            if dtype in _ITEM_BYTES and math.prod(shape) * _ITEM_BYTES[dtype] != last - first:
                raise ValueError
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"the type, shape and offsets of {name!r} do not agree") from None
        entries.append(TensorEntry(file, name, dtype, shape, start + first, start + last))
    for entry in sorted(entries, key=attrgetter("offset", "end")):
        if entry.offset != start:
            raise ValueError(f"{entry.name} does not start where the one before it ends")
        if (start := entry.end) > file.size:
            raise ValueError(f"{entry.name} ends at byte {entry.end} of {file.size}")
    return entries
