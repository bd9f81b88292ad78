"""What the int4 schemes share. Each one unpacks its codes, scales and zero points into rows, and this does the rest."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stoker.checkpoint.quantisation import int4_group
from stoker.checkpoint.safetensors.scheme import ModuleTensors, Scheme, StoredArray
from stoker.formats import Planes
from stoker.formats.field import ALL, FLOAT_KINDS
from stoker.formats.integer import int4

# Three tensors of [matrices, rows, ...]: int32 words of eight codes with the first lowest, scales, and zero points as
# bytes (or None).
UnpackedRows = tuple[Tensor, Tensor, Tensor | None]

_KINDS = {dtype: kind for kind, dtype in FLOAT_KINDS.items()}
_MAX_ORDERED_COLS = 1 << 15


def group_of(module: ModuleTensors, key: str, axis: int) -> int:
    """Returns how many columns share a scale. The last group may be partial, so shapes alone may not tell."""
    shape, cols = module.shape(key), module.cols
    count = shape[axis] if len(shape) == 2 else 0
    stated = [size for size in module.setting_values("group_size") if isinstance(size, int) and size > 0]
    for size in (cols, *stated, *(1 << power for power in range(4, 12) if cols % (1 << power) == 0)):
        if -(-cols // size) == count and int4_group(size, cols):
            return size
    raise module.entry(key).refusal(f"is {list(shape)}, which fits no groups of 16 or more of the {cols} columns")


def nibbles(words: Tensor) -> Tensor:
    """Unpacks 4-bit values along the last dimension, into one byte each."""
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def int4_scheme(
    module: ModuleTensors,
    group: int,
    arrays: Sequence[StoredArray],
    to_rows: Callable[..., UnpackedRows],
    index_key: str | None = None,
    ordered: bool = False,
) -> Scheme:
    """Builds a scheme from `arrays`: codes, scales and optional zero points. Tensor `index_key` has each column's
    group.
    """
    cols, ours = module.cols, int4_group(group, module.cols)
    if index_key and ordered and cols > _MAX_ORDERED_COLS:
        raise module.entry(index_key).refusal(f"orders more than {_MAX_ORDERED_COLS} columns")
    index = [module.array(index_key, ["I32", "I64"], (cols,), rows=ALL)] if index_key else []
    fmt = int4(ours, _KINDS[arrays[1].dtype], zero_point=len(arrays) > 2, ordered=ordered)

    def spread(values: Tensor) -> Tensor:
        return values if group == ours else values.repeat_interleave(group // ours, 2)[..., : cols // ours]

    def to_planes(*tensors: Tensor) -> Planes:
        words, scales, zeros = to_rows(*tensors[: len(arrays)])
        order = _order(tensors[-1].flatten(1), group, ordered) if index else None
        if order is not None:
            words = torch.stack(list(map(_take_columns, words, order)))
        rest = [spread(scales), *([] if zeros is None else [spread(zeros)])]
        return words.contiguous().view(torch.uint8), *rest, *([] if order is None else [order[:, None].short()])

    return Scheme(fmt, (*arrays, *index), to_planes)


def _order(groups: Tensor, size: int, ordered: bool) -> Tensor | None:
    """Returns the columns sorted by group, or None if not `ordered`. Raises if the groups contradict the config."""
    natural = torch.arange(groups.shape[1]) // size
    # compressed-tensors writes -1 for no order
    groups = torch.where((groups == -1).all(1, keepdim=True), natural, groups)
    groups, order = groups.sort(stable=True) if ordered else (groups, None)
    if not (groups == natural).all():
        raise ValueError(
            f"does not put {size} columns in each group" if ordered else "reorders columns, but desc_act is false"
        )
    return order


def _take_columns(words: Tensor, order: Tensor) -> Tensor:
    by_column = words.T.contiguous()  # a column's codes are then one nibble of each word in a row
    taken = torch.zeros_like(by_column)
    for nibble, columns in enumerate(order.view(-1, 8).T):
        codes = by_column.index_select(0, columns // 8)
        codes >>= (columns % 8 * 4).int()[:, None]
        codes &= 15
        codes <<= 4 * nibble
        taken |= codes
    return taken.T
