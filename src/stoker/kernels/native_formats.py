"""Converts formats, expert layouts and KV pages to the structs that `csrc/` takes."""

from dataclasses import astuple
from functools import cache

from stoker.formats import ExpertLayout, Format
from stoker.formats.field import Field
from stoker.kernels import _native
from stoker.kernels.ops import KvPages
from stoker.kernels.tables import Part


@cache
def native_format(fmt: Format) -> _native.Format:
    """Native ops keep the result's address, so it is cached and never freed."""
    factors = ([_field(field) for field in fields] for fields in (fmt.scales, fmt.offsets))
    return _native.Format(_field(fmt.codes), fmt.signs.bits if fmt.signs else 0, *factors, fmt.zero_point, fmt.ordered)


@cache
def native_layout(layout: ExpertLayout) -> _native.ExpertLayout:
    sizes = layout.hidden, layout.slices, layout.slice_width
    formats = map(native_format, (layout.gate, layout.up, layout.down))
    offsets = layout.up_offset, layout.down_offset, layout.bias_offset * layout.biased, layout.slice_bytes
    return _native.ExpertLayout(*sizes, *formats, *offsets, _native.Activation(*astuple(layout.activation)))


@cache
def native_blocking(blocking: Part) -> _native.Blocking:
    return _native.Blocking(*astuple(blocking))


def native_kv(kv: KvPages) -> _native.KvLayer:
    addresses = kv.memory.data_ptr(), kv.table.data_ptr(), kv.table.shape[1]
    return _native.KvLayer(*addresses, kv.heads, kv.dim, kv.window, kv.fp8, kv.latent, kv.tokens_per_entry)


def _field(field: Field) -> _native.Field:
    return _native.Field(int(field.kind), field.bits, field.cols, field.rows, field.zero, field.step, field.table)
