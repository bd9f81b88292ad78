"""What a dialect is shown of a module, and what it answers: which tensors to read, and how they become planes."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import torch

from stoker.checkpoint.quantisation import Settings
from stoker.checkpoint.safetensors.table import DTYPES, FLOATS, Entry, TensorTable
from stoker.formats import Format, Planes
from stoker.formats.field import ALL


@dataclass(frozen=True)
class Array:
    """One matrix's share of a tensor, seen as [height, width]."""

    key: str
    dtype: torch.dtype
    height: int
    width: int
    rows: int  # of the matrix, that one step covers. With ALL, the array is always read whole
    transposed: bool = False  # the matrix's rows run along its width
    shared: bool = False  # by all the matrices of a stack


@dataclass(frozen=True, eq=False)
class Scheme:
    """`to_planes` takes each array as [matrices, height, width], cut to a run of rows that splits no step.

    It must not write to them. A ValueError from it is about the contents of the last array.
    """

    format: Format
    arrays: tuple[Array, ...]
    to_planes: Callable[..., Planes]

    @property
    def row_multiple(self) -> int:
        return math.lcm(*(array.rows for array in self.arrays if array.rows != ALL))


@dataclass(frozen=True)
class Module:
    """The tensors that hold one matrix or a stack of them, by the last part of their names."""

    name: str
    entries: Mapping[str, Entry]
    stack: tuple[int, ...]  # (count,), or empty
    rows: int
    cols: int
    transposed: bool  # if it is not quantised
    settings: Settings
    table: TensorTable

    def entry(self, key: str) -> Entry:
        if key not in self.entries:
            raise self.table.missing(f"{self.name}.{key}")
        return self.entries[key]

    def dtype(self, key: str) -> str | None:
        return self.entries[key].dtype if key in self.entries else None

    def shape(self, key: str) -> tuple[int, ...]:
        """Of one matrix's share."""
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
    ) -> Array:
        entry = self.entry(key)
        entry.check(dtypes, [self.stack + shape], purpose and f" for {purpose}")
        return Array(key, DTYPES[entry.dtype], shape[0], math.prod(shape[1:]), rows, transposed)

    def is_scalar(self, key: str) -> bool:
        return self.entry(key).shape in self._scalar_shapes()

    def scalar(self, key: str, dtypes: Collection[str] = FLOATS) -> Array:
        """One number for each matrix, or for the whole stack."""
        entry = self.entry(key)
        entry.check(dtypes, self._scalar_shapes())
        return Array(key, DTYPES[entry.dtype], 1, 1, ALL, shared=math.prod(entry.shape) == 1)

    def announced(self, key: str) -> list[object]:
        """The values of a setting, at the top and in each of compressed-tensors' groups."""
        groups = self.settings.get("config_groups")
        inner: Iterable[object] = groups.values() if isinstance(groups, dict) else ()
        places = [self.settings, *(group.get("weights") for group in inner if isinstance(group, dict))]
        return [place[key] for place in places if isinstance(place, dict) and place.get(key)]

    def _scalar_shapes(self) -> list[tuple[int, ...]]:
        return [stack + ones for stack in (self.stack, ()) for ones in ((), (1,), (1, 1))]
