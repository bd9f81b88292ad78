"""What each layer keeps between steps. The list of these specs is all that the plan and the pool know of a model."""

from dataclasses import dataclass, replace

import torch

from stoker.formats.base import round_up
from stoker.hardware.arena import ALIGNMENT
from stoker.kernels.ops import KV_DTYPE, PAGE_TOKENS

RECURRENT_DTYPE = torch.float32
CHUNK_TOKENS = 128  # snapshots fall on multiples of this, and saved context is stored in chunks of it
CHUNK_PAGES = CHUNK_TOKENS // PAGE_TOKENS
_LATENT_PAGE_ALIGNMENT = 64


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def window_page_indices(window: int, position: int) -> range:
    """Returns the indices of the pages of earlier tokens that the token at `position` still attends to."""
    return range(max(0, position + 1 - window) // PAGE_TOKENS, pages_for(position))


@dataclass(frozen=True)
class KvSpec:
    """A layer keeps pages of keys and values: for every token or, with a `window`, for that many of the latest."""

    heads: int
    dim: int
    window: int = 0
    fp8: bool = False
    latent: bool = False  # `KvPages` describes this field and the next
    tokens_per_entry: int = 1

    @property
    def nbytes(self) -> int:
        """The bytes that this layer takes in one page."""
        entry_bytes = self.dim + KV_DTYPE.itemsize if self.fp8 else self.dim * KV_DTYPE.itemsize
        if self.latent:
            return round_up(max(1, PAGE_TOKENS // self.tokens_per_entry) * entry_bytes, _LATENT_PAGE_ALIGNMENT)
        return 2 * self.heads * PAGE_TOKENS * entry_bytes


@dataclass(frozen=True)
class RecurrentSpec:
    """A layer keeps recurrent state, whose size is the same for a sequence of any length."""

    floats: int

    @property
    def nbytes(self) -> int:
        return round_up(self.floats * RECURRENT_DTYPE.itemsize, ALIGNMENT)


StateSpec = KvSpec | RecurrentSpec


@dataclass(frozen=True)
class StateLayout:
    """How the layers' state is packed into three kinds of unit, each with its layers in order.

    A KV page holds every full-attention layer's part, and a window page every sliding-window layer's. A state row holds
    the recurrent state of every layer that has some.
    """

    specs: tuple[StateSpec, ...]
    mtp_specs: int = 0  # how many of the specs, at the end, are an MTP head's

    def without_mtp(self) -> "StateLayout":
        return StateLayout(self.specs[: len(self.specs) - self.mtp_specs])

    def of_mtp(self) -> "StateLayout":
        return StateLayout(self.specs[len(self.specs) - self.mtp_specs :])

    @property
    def page_bytes(self) -> int:
        """A KV page's size. It is never zero, since the scheduler counts pages even if no layer keeps every token.

        An MTP head's part begins where the page would end without it, so that the two can be saved apart.
        """
        if self.mtp_specs:
            return self.without_mtp().page_bytes + self.of_mtp()._page_bytes(windowed=False)
        return max(ALIGNMENT, self._page_bytes(windowed=False))

    @property
    def window_page_bytes(self) -> int:
        return self._page_bytes(windowed=True)

    @property
    def recurrent_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs if isinstance(spec, RecurrentSpec))

    @property
    def window(self) -> int:
        return max((spec.window for spec in self.specs if isinstance(spec, KvSpec)), default=0)

    @property
    def needs_snapshots(self) -> bool:
        """Whether a sequence needs a snapshot, besides its KV pages, to resume from a prefix."""
        return bool(self.recurrent_bytes or self.window)

    def snapshot_bytes(self, tokens: int) -> int:
        return self.recurrent_bytes + len(window_page_indices(self.window, tokens)) * self.window_page_bytes

    def in_fp8(self) -> "StateLayout":
        specs = (replace(spec, fp8=True) if isinstance(spec, KvSpec) else spec for spec in self.specs)
        return replace(self, specs=tuple(specs))

    def window_pages(self, rows: int, step_tokens: int) -> int:
        """Returns enough pages for each row's window, with a partly used page at either end, and for one step."""
        return rows * (pages_for(self.window) + 2) + pages_for(step_tokens) if self.window else 0

    def fixed_bytes(self, rows: int, step_tokens: int) -> int:
        """Returns the size of all state that does not grow with the context."""
        return rows * self.recurrent_bytes + self.window_pages(rows, step_tokens) * self.window_page_bytes

    def _page_bytes(self, windowed: bool) -> int:
        specs = (spec for spec in self.specs if isinstance(spec, KvSpec) and bool(spec.window) == windowed)
        return round_up(sum(spec.nbytes for spec in specs), ALIGNMENT)
