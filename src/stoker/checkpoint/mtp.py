"""Joins an MTP head's tensors to a model's, whichever files they are in. A head's names all begin with "mtp."."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from stoker.checkpoint.quantising import QuantisingSource
from stoker.checkpoint.rows import RowReader
from stoker.checkpoint.source import MatrixRef, ReadRequest, TensorSource
from stoker.checkpoint.weights import Weights
from stoker.formats import ExpertLayout, Format, Planes
from stoker.formats.field import Kind
from stoker.formats.floating import BF16, F16, F32
from stoker.formats.integer import Q4_0, Q5_0, Q8_0, int4

_EXPERT_FORMATS = Q8_0, Q5_0, Q4_0, int4(128, Kind.F16, zero_point=False)  # from the most exact to the smallest


def has_mtp(source: TensorSource) -> bool:
    """Tells a head by its tensors, since some configs declare one that is not there, and others omit one that is."""
    return source.has("mtp.pre_fc_norm_embedding")


def weights_for_mtp(weights: Weights, head: TensorSource) -> Weights:
    """Returns a copy of the model's weights on which a head can be built, from the tensors of `head`.

    Many quantised checkpoints leave the head's experts as floats. Those would need larger cache slots than any of the
    model's, so they are quantised as they load. That cannot change an answer, since the model checks every draft.
    """
    if not weights.expert_layers:
        return weights.for_mtp(_JoinedSource(weights.source, head))
    layouts = [replace(layer.layout, width=layer.experts[0][0].rows) for layer in weights.expert_layers]
    largest = max(layouts, key=lambda layout: layout.record_bytes)
    chosen = {fmt: _fitting_format(fmt, largest) for fmt in (BF16, F16, F32)}
    quantised = QuantisingSource(
        head, lambda ref, stored: chosen.get(stored, stored) if ref.role == "expert" else stored
    )
    return weights.for_mtp(_JoinedSource(weights.source, quantised))


def _fitting_format(stored: Format, layout: ExpertLayout) -> Format:
    """Returns the most exact format whose records are no larger than those of `layout`, or else the smallest."""
    sizes = layout.hidden, layout.width
    formats = [stored, *(fmt for fmt in _EXPERT_FORMATS if not any(size % fmt.col_multiple for size in sizes))]
    fitting = (
        fmt for fmt in formats if replace(layout, gate=fmt, up=fmt, down=fmt).record_bytes <= layout.record_bytes
    )
    return next(fitting, formats[-1])


class _JoinedSource:
    def __init__(self, model: TensorSource, head: TensorSource) -> None:
        self._model, self._head = model, head

    def has(self, module: str) -> bool:
        return self._source_of(module).has(module)

    def format_of(self, ref: MatrixRef) -> Format:
        return self._source_of(ref.module).format_of(ref)

    def read(self, *requests: ReadRequest) -> Iterator[Planes]:
        """The requests of one call are all for one layer."""
        return self._source_of(requests[0].refs[0].module).read(*requests)

    def bias(self, ref: MatrixRef) -> Tensor:
        return self._source_of(ref.module).bias(ref)

    def vector(self, name: str, *shape: int) -> Tensor:
        return self._source_of(name).vector(name, *shape)

    def integers(self, name: str, limit: int, *shape: int) -> Tensor:
        return self._source_of(name).integers(name, limit, *shape)

    def rows(self, ref: MatrixRef) -> RowReader:
        return self._source_of(ref.module).rows(ref)

    def _source_of(self, name: str) -> TensorSource:
        return self._head if name.startswith("mtp.") else self._model
