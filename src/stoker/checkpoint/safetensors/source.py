"""Reads safetensors files. Each matrix's format is detected from its tensors, so a model may mix formats."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from stoker.checkpoint.locate import read_json
from stoker.checkpoint.quantisation import settings_of
from stoker.checkpoint.reads import ReadBatch, read_bytes
from stoker.checkpoint.rows import FileRows
from stoker.checkpoint.safetensors.detect import check_settings, scheme_of
from stoker.checkpoint.safetensors.scheme import ModuleTensors, Scheme, StoredArray
from stoker.checkpoint.safetensors.table import DTYPES, FLOATS, TensorEntry, TensorTable
from stoker.checkpoint.source import MatrixRef, ReadRequest, checked_integers, impossible_values
from stoker.errors import StokerError
from stoker.formats import Format, Planes
from stoker.formats.base import round_up
from stoker.formats.field import ALL
from stoker.formats.record import ROW_MULTIPLE

# Stacked experts are often a parameter rather than a module. This maps their tensors' suffixes to a module's keys.
_STACK_KEYS = {"": "weight", "_blocks": "blocks", "_scales": "scales"} | {
    f"_{key}": f"weight_{key}"
    for key in ("packed", "scale", "scale_inv", "scale_2", "global_scale", "zero_point", "g_idx")
}
# Matches the weights that the model must use. Vision towers and draft layers have other prefixes, and quantisers'
# activation scales have other suffixes.
_LAYER_WEIGHT = re.compile(r"(model\.(?:language_model\.)?layers\..+)\.(?:q?weight|weight_packed)")


class SafetensorsSource:
    def __init__(
        self, config: Path, paths: Sequence[Path], rename: Callable[[str], list[str]] = lambda name: [name]
    ) -> None:
        """The config decides what tensors cannot show, such as GPTQ's version. `rename` maps stored names to ours."""
        self.settings = settings_of(config, read_json(config) if config.exists() else {})
        check_settings(config, self.settings)
        self._table = TensorTable(config.parent, paths, rename)
        self.files = self._table.files
        self._schemes: dict[tuple[object, ...], Scheme] = {}
        self._found: dict[tuple[str, int, int], tuple[Scheme, Mapping[str, TensorEntry]]] = {}
        self._used: set[str] = set()

    def has(self, module: str) -> bool:
        return self._table.has_prefix(module)

    def is_unquantised(self, prefix: str) -> bool:
        return all(entry.dtype in FLOATS for name, entry in self._table.entries.items() if name.startswith(prefix))

    def format_of(self, ref: MatrixRef) -> Format:
        scheme, entries = self._find(ref)
        stacked = ref.stacked
        if stacked and stacked.first_row % ROW_MULTIPLE >= stacked.row_step and scheme.row_multiple >= ROW_MULTIPLE:
            raise entries["weight"].refusal(f"cannot be cut at row {stacked.first_row}, inside a block of scales")
        return scheme.format

    def read(self, *requests: ReadRequest) -> Iterator[Planes]:
        reads = ReadBatch()
        queued = [
            [self._queue(list(alike), request.rows, reads) for _, alike in groupby(request.refs, self._scheme)]
            for request in requests
        ]
        reads.run()
        for finishers in queued:
            runs = [finish() for finish in finishers]
            yield runs[0] if len(runs) == 1 else tuple(map(torch.cat, zip(*runs, strict=True)))

    def bias(self, ref: MatrixRef) -> Tensor:
        if (stacked := ref.stacked) is None:
            return self.vector(f"{ref.module}.bias", ref.rows)
        entry = self._table.checked(f"{ref.module}_bias", (stacked.count, stacked.rows))
        nbytes = (entry.end - entry.offset) // stacked.count
        return _read_floats(entry, stacked.index * nbytes, nbytes)[stacked.first_row :: stacked.row_step][: ref.rows]

    def vector(self, name: str, *shape: int) -> Tensor:
        entry = self._table.checked(name, shape)
        self._used.add(name.rpartition(".")[0])
        return _read_floats(entry, 0, entry.end - entry.offset).view(shape)

    def integers(self, name: str, limit: int, *shape: int) -> Tensor:
        entry = self._table.checked(name, shape, ("I64", "I32"))
        data = read_bytes((entry.file, entry.offset, entry.name), entry.end - entry.offset)
        values = torch.from_numpy(data).view(DTYPES[entry.dtype]).view(shape)
        return checked_integers(values, limit, f"{entry.file}: {entry.name}")

    def rows(self, ref: MatrixRef) -> FileRows:
        scheme, entries = self._find(ref)
        codes, *scales = scheme.arrays
        if codes.transposed or any(array.rows != ALL for array in scales):
            raise entries[codes.key].refusal(f"is {scheme.format.name}, whose rows cannot be read from disk one by one")
        reads, entry = ReadBatch(), entries[codes.key]
        shared = [_queue_array(array, [(entries, 0)], range(ref.rows), reads) for array in scales]
        reads.run()
        location, row_bytes = (entry.file, entry.offset, entry.name), codes.width * codes.dtype.itemsize
        return FileRows(location, row_bytes, lambda rows: scheme.to_planes(rows.view(codes.dtype), *shared))

    def refuse_unused(self) -> None:
        """Refuses weights that the built model did not ask for, which may be the only sign of a wrong config."""
        for name, entry in self._table.entries.items():
            if (match := _LAYER_WEIGHT.fullmatch(name)) and match[1] not in self._used:
                raise StokerError(
                    f"{entry.file}: {entry.name} has no place in the model that the config describes, and leaving "
                    "it out would change the answers. The config is another model's, or this is a variant that we lack."
                )

    def _scheme(self, ref: MatrixRef) -> Scheme:
        return self._find(ref)[0]

    def _find(self, ref: MatrixRef) -> tuple[Scheme, Mapping[str, TensorEntry]]:
        """Returns a matrix's scheme and tensors. Each kind of matrix is checked only once, as there may be 100,000."""
        if found := self._found.get((ref.module, ref.rows, ref.cols)):
            return found
        entries, stacked = self._table.modules.get(ref.module, {}), ref.stacked
        if stacked:
            named = ((key, self._table.entries.get(ref.module + end)) for end, key in _STACK_KEYS.items())
            entries = entries | {key: entry for key, entry in named if entry}
        stack, rows = ((stacked.count,), stacked.rows) if stacked else ((), ref.rows)
        shape = stack, rows, ref.cols, bool(stacked and stacked.transposed)
        kind = shape, *[(key, entry.dtype, entry.shape) for key, entry in entries.items()]
        if (scheme := self._schemes.get(kind)) is None:
            scheme = self._schemes[kind] = scheme_of(
                ModuleTensors(ref.module, entries, *shape, self.settings, self._table)
            )
        self._found[ref.module, ref.rows, ref.cols] = scheme, entries
        self._used.add(ref.module)
        return scheme, entries

    def _queue(self, refs: Sequence[MatrixRef], rows: range, reads: ReadBatch) -> Callable[[], Planes]:
        """Adds the matrices' rows to `reads`. Returns a function that gives their planes once `reads` has run."""
        scheme, stacked = self._scheme(refs[0]), refs[0].stacked
        offset, step, total = (stacked.first_row, stacked.row_step, stacked.rows) if stacked else (0, 1, refs[0].rows)
        first, multiple = offset + rows.start * step, round_up(ROW_MULTIPLE, scheme.row_multiple)
        start = first // multiple * multiple
        window = range(start, min(round_up(first + (len(rows) - 1) * step + 1, multiple), total))
        members = [(self._find(ref)[1], ref.stacked.index if ref.stacked else 0) for ref in refs]
        tensors = [_queue_array(array, members, window, reads) for array in scheme.arrays]

        def finish() -> Planes:
            try:
                planes = scheme.to_planes(*tensors)
            except ValueError as error:
                raise _culprit(scheme, tensors, [entries for entries, _ in members]).refusal(str(error)) from None
            if step == 1 and len(window) == len(rows):
                return planes
            return tuple(
                data[:, (first - start) // plane.rows :: step][:, : -(-len(rows) // plane.rows)]
                for data, plane in zip(planes, scheme.format.planes, strict=True)
            )

        return finish


def _queue_array(
    array: StoredArray, members: Sequence[tuple[Mapping[str, TensorEntry], int]], window: range, reads: ReadBatch
) -> Tensor:
    """Adds one array of each matrix to `reads`. `members` has each matrix's tensors, and its index in their stack."""
    item_bytes = array.dtype.itemsize
    pitch = array.width * item_bytes
    first = window.start // array.rows
    count = array.height if array.rows == ALL else -(-window.stop // array.rows) - first
    skip, nbytes, runs = (
        (first * item_bytes, count * item_bytes, array.height) if array.transposed else (first * pitch, pitch, count)
    )
    stride = 0 if array.shared else array.height * pitch
    entries = [(tensors[array.key], index) for tensors, index in members]
    locations = [(entry.file, entry.offset + index * stride + skip, entry.name) for entry, index in entries]
    return torch.from_numpy(reads.add(locations, nbytes, runs, pitch)).view(array.dtype)


def _culprit(scheme: Scheme, tensors: Sequence[Tensor], members: Sequence[Mapping[str, TensorEntry]]) -> TensorEntry:
    """Finds the tensor at fault, after converting several matrices together has failed."""
    for index, entries in enumerate(members[:-1]):
        try:
            scheme.to_planes(*(tensor[index : index + 1] for tensor in tensors))
        except ValueError:
            return entries[scheme.arrays[-1].key]
    return members[-1][scheme.arrays[-1].key]


def _read_floats(entry: TensorEntry, skip: int, nbytes: int) -> Tensor:
    data = read_bytes((entry.file, entry.offset + skip, entry.name), nbytes)
    values = torch.from_numpy(data).view(DTYPES[entry.dtype]).float()
    if values.isnan().any():
        raise impossible_values(f"{entry.file}: {entry.name}")
    return values
