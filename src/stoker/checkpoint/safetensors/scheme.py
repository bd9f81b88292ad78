"""The interface of a quantisation scheme: given a module's tensors, which to read and how to turn them into planes."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import torch

from stoker.checkpoint.quantisation import Settings
from stoker.checkpoint.safetensors.table import DTYPES, FLOATS, TensorEntry, TensorTable
from stoker.formats import Format, Planes
from stoker.formats.field import ALL


@dataclass(frozen=True)
class StoredArray:
    """The part of a stored tensor that belongs to one matrix, viewed as [height, width]."""

    key: str
    dtype: torch.dtype
    height: int
    width: int
    rows: int  # matrix rows that one row of the array covers; with ALL, the array is always read whole
    transposed: bool = False  # the matrix's rows run along the array's width
    shared: bool = False  # one array serves all the matrices of a stack


@dataclass(frozen=True, eq=False)
class Scheme:
    """How to read one kind of matrix: the arrays that it is stored in, and their conversion to a format's planes.

    `to_planes` gets each array as [matrices, height, width], cut to a range of matrix rows that starts at a multiple of
    `row_multiple`. It must not write to them. A ValueError from it is reported against the last array's tensor.
    """

    format: Format
    arrays: tuple[StoredArray, ...]
    to_planes: Callable[..., Planes]

    @property
    def row_multiple(self) -> int:
        return math.lcm(*(array.rows for array in self.arrays if array.rows != ALL))


@dataclass(frozen=True)
class ModuleTensors:
    """The tensors that hold one matrix or a stack of matrices, keyed by the last part of their names."""

    name: str
    entries: Mapping[str, TensorEntry]
    stack: tuple[int, ...]  # (count,) for a stack, and empty for a single matrix
    rows: int
    cols: int
    transposed: bool  # applies only to weights that are not quantised
    settings: Settings
    table: TensorTable

    def entry(self, key: str) -> TensorEntry:
        if key not in self.entries:
            raise self.table.missing(f"{self.name}.{key}")
        return self.entries[key]

    def dtype(self, key: str) -> str | None:
        return self.entries[key].dtype if key in self.entries else None

    def shape(self, key: str) -> tuple[int, ...]:
        """Returns the tensor's shape without the stack's dimension."""
        return self.entry(key).shape[len(self.stack) :]

    def array(
        self,
        key: str,
        dtypes: Collection[str],
        shape: tuple[int, ...],
        purpose: str = "",
        *,
        rows: int = 1,
        transposed: bool = False,
    ) -> StoredArray:
        """Checks the tensor's type and shape, and describes it. `purpose` names the format in an error."""
        entry = self.entry(key)
        entry.check(dtypes, [self.stack + shape], purpose and f" for {purpose}")
        return StoredArray(key, DTYPES[entry.dtype], shape[0], math.prod(shape[1:]), rows, transposed)

    def is_scalar(self, key: str) -> bool:
        return self.entry(key).shape in self._scalar_shapes()

    def scalar(self, key: str, dtypes: Collection[str] = FLOATS) -> StoredArray:
        """Describes a tensor that holds one number for each matrix, or one for the whole stack."""
        entry = self.entry(key)
        entry.check(dtypes, self._scalar_shapes())
        return StoredArray(key, DTYPES[entry.dtype], 1, 1, ALL, shared=math.prod(entry.shape) == 1)

    def setting_values(self, key: str) -> list[object]:
        """Returns every value that the settings give for `key`: at the top, and in compressed-tensors' groups."""
        groups = self.settings.get("config_groups")
        inner: Iterable[object] = groups.values() if isinstance(groups, dict) else ()
        sections = [self.settings, *(group.get("weights") for group in inner if isinstance(group, dict))]
        return [section[key] for section in sections if isinstance(section, dict) and section.get(key)]

    def _scalar_shapes(self) -> list[tuple[int, ...]]:
        return [stack + ones for stack in (self.stack, ()) for ones in ((), (1,), (1, 1))]
