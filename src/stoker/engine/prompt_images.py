"""The engine's view of a prompt's images: their part in the prefix cache's keys, and in each chunk. Host data only."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np
from torch import Tensor

from stoker.engine.step import ChunkImages
from stoker.kernels.ops import PAGE_TOKENS
from stoker.vision.encoder import ImageEncoder
from stoker.vision.prompt import Span


class PromptImages:
    """The choices of a prompt share it. It holds the embeddings that they need, whatever the encoder's cache drops."""

    def __init__(self, spans: Sequence[Span], encoder: ImageEncoder) -> None:
        self._spans, self._encoder, self._rules = spans, encoder, encoder.rules
        self._embeddings: dict[bytes, Tensor] = {}
        self._job: Future[None] | None = None
        self._wants_encoder = False
        self.page_digests: dict[int, bytes] = {}  # by page, those of the images that it holds a part of
        for span in spans:
            for page in range(span.start // PAGE_TOKENS, (span.end - 1) // PAGE_TOKENS + 1):
                self.page_digests[page] = self.page_digests.get(page, b"") + span.image.digest
        # With M-RoPE, the text after an image goes on from its longer side, and so falls behind its KV position.
        self._shifts = [
            (span.end, max(grid) - span.end + span.start) for span in spans if (grid := span.image.layout.grid)
        ]

    @property
    def is_waiting(self) -> bool:
        """Whether the tower is at work on these images, or on others that came first."""
        return not self._job.done() if self._job else self._wants_encoder and self._encoder.is_busy

    @property
    def error(self) -> BaseException | None:
        return self._job.exception() if self._job and self._job.done() else None

    def prepare(self, start: int, is_wanted: Callable[[], bool]) -> bool:
        """Returns whether the images from `start` on are encoded, and if not, has that done.

        An image in a cached prefix is never encoded. The encoder takes one prompt at a time, in the scheduler's order,
        so embeddings do not pile up for requests that cannot run yet.
        """
        if self._job and (not self._job.done() or self.error):
            return False
        self._job, missing = None, []
        for image in (span.image for span in self._spans if span.end > start):
            if image.digest not in self._embeddings:
                if (rows := self._encoder.cached(image)) is None:
                    missing.append(image)
                else:
                    self._embeddings[image.digest] = rows
        self._wants_encoder = bool(missing)
        if missing and not self._encoder.is_busy:
            self._job = self._encoder.start(missing, self._embeddings, is_wanted)
        return not missing

    def chunk_end(self, start: int, end: int) -> int:
        """Moves a chunk's end out of an image whose tokens see each other: back if it can, and otherwise on."""
        for span in self._spans if self._rules.is_bidirectional else ():
            if span.start < end < span.end:
                return span.start if span.start > start else span.end
        return end

    def rope_shift(self, position: int) -> int:
        return sum(shift for end, shift in self._shifts if end <= position)

    def in_chunk(self, start: int, end: int) -> ChunkImages | None:
        """Returns None if the chunk can run as text does, with only its `rope_shift`."""
        first = start - self._rules.rope_lookback
        if not (near := [span for span in self._spans if span.start < end and span.end > first]):
            return None
        runs = []
        for span in (span for span in near if span.end > start):
            rows = self._embeddings[span.image.digest][span.first_row :][: min(end, span.end) - span.start]
            # A view would be sent to the other ranks with all of its storage.
            runs.append((max(0, span.start - start), rows[max(0, start - span.start) :].clone()))
        offsets = self._rope_offsets(near, first, end) - self.rope_shift(start) if self._shifts else None
        return ChunkImages(runs, offsets, self._rules)

    def _rope_offsets(self, spans: Sequence[Span], first: int, end: int) -> np.ndarray:
        """Returns, for each of these tokens, its M-RoPE position on each axis minus its KV position."""
        offsets = np.full((end - first, 3), self.rope_shift(first), np.int32)
        for span in spans:
            assert span.image.layout.grid
            index = np.arange(max(first, span.start), min(end, span.end)) - span.start
            place = np.stack([np.zeros_like(index), *divmod(index, span.image.layout.grid[1])], 1)
            offsets[index + span.start - first] = self.rope_shift(span.start) + place - index[:, None]
            offsets[span.end - first :] = self.rope_shift(span.end)
        return offsets
