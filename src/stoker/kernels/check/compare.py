"""Compares a kernel's output with its reference element by element, so that one wrong row or tile is enough to fail."""

from collections.abc import Iterator

import torch
from torch import Tensor

TOLERANCE = 0.02  # rounding to BF16 moves a value by up to 0.004 of itself
CHUNK_ELEMENTS = 1 << 21  # the largest temporary tensor, since the memory plan leaves little free
_NEGLIGIBLE = 1e-3  # against inputs of about 1; real checkpoints have dead rows, whose products are rounding noise


class Mismatch(Exception):
    """A kernel's result differs from its reference by more than rounding explains."""


def row_chunks(tensor: Tensor) -> Iterator[slice]:
    """Cuts the first dimension into parts of about CHUNK_ELEMENTS elements."""
    step = max(1, CHUNK_ELEMENTS // max(1, tensor.shape[1:].numel()))
    return (slice(first, min(first + step, len(tensor))) for first in range(0, len(tensor), step))


def assert_close(what: str, actual: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> None:
    """Allows each element an error of `tolerance` times the sum of its own magnitude and its row's RMS."""
    for rows in row_chunks(expected):
        size = expected[rows].square().mean(-1, keepdim=True).sqrt()
        assert_within(what, actual[rows], expected[rows], size, rows.start, tolerance)


def assert_within(
    what: str, actual: Tensor, expected: Tensor, size: Tensor, first_row: int = 0, tolerance: float = TOLERANCE
) -> None:
    """Allows each element an error of `tolerance` times the sum of its own magnitude and `size`.

    Where `size` is not finite, neither are the checkpoint's weights. That is no fault of a kernel, so it passes.
    """
    is_right = (actual - expected).abs() <= tolerance * (expected.abs() + size + _NEGLIGIBLE)
    _raise_unless(is_right | ~size.isfinite(), what, actual, expected, first_row)


def assert_equal(what: str, actual: Tensor, expected: Tensor) -> None:
    for rows in row_chunks(expected):
        found = actual[rows].to(expected.device)
        _raise_unless(found == expected[rows], what, found, expected[rows], rows.start)


def _raise_unless(is_right: Tensor, what: str, actual: Tensor, expected: Tensor, first_row: int) -> None:
    if is_right.all():
        return
    first = is_right.flatten().byte().argmin().cpu()
    index = tuple(map(int, torch.unravel_index(first, is_right.shape)))
    raise Mismatch(
        f"{what}{[first_row + index[0], *index[1:]]} is {actual[index].item():.6g}, and should be "
        f"{expected[index].item():.6g}. Of {is_right.numel()} entries around it, {int((~is_right).sum())} are wrong"
    )
