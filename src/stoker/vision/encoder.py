"""Checks and encodes images, each of them once however many turns repeat it.

A thread of its own loads the tower and prepares the pixels. Without a GPU, that thread also runs the tower. With one,
it hands each image over to the engine's thread.
"""

import hashlib
import json
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor, nn

from stoker.checkpoint.identity import ModelIdentity
from stoker.errors import EngineError, ImageError
from stoker.hardware.device import Device
from stoker.hardware.threads import DaemonExecutor
from stoker.vision.handover import Handover
from stoker.vision.loading import load_modules
from stoker.vision.on_gpu import embed_on_gpu, stream_weights
from stoker.vision.pixels import decode, file_of
from stoker.vision.tower import Inputs, Layout, Tower

log = logging.getLogger("stoker")

CACHE_BYTES = 512 * 2**20  # of embeddings: sixty 1080p screenshots for Qwen3.6
_PREPARED_BYTES = 128 * 2**20  # of pixels that wait between their check and the tower: twenty such screenshots
_CHECKED_IMAGES = 4096
_DAMAGED = "The vision tower is damaged, or belongs to another model."


class _NotFiniteError(EngineError):
    """The tower has overflowed, or its weights are damaged."""


@dataclass(frozen=True)
class Image:
    """An image that is known to decode."""

    digest: bytes  # of its file, and of all else that decides its embeddings
    layout: Layout
    data: str | bytes = field(repr=False)


class ImageEncoder:
    """Any thread may call `check`. Only the engine's thread calls the rest, and it must serve `handover`."""

    def __init__(self, tower: Tower, max_step_tokens: int, gpu: Device | None) -> None:
        self.tower, self.rules = tower, tower.rules
        self._max_step_tokens, self._gpu = max_step_tokens, gpu
        # Most CPUs are slow at 16 bits. On a GPU, FP16 is as fast as BF16, and has an eighth of its error.
        self._dtype = torch.float16 if gpu else torch.float32
        self._has_news = threading.Event()
        self.handover = Handover(self._has_news.set)
        self._prepared: LRUCache[bytes, Inputs] = LRUCache(_PREPARED_BYTES, _bytes_of)
        self._checked: LRUCache[bytes, tuple[bytes, Layout] | str] = LRUCache(_CHECKED_IMAGES)  # or why it is refused
        self._embeddings: LRUCache[bytes, Tensor] = LRUCache(CACHE_BYTES, lambda rows: rows.nbytes)
        self._caches = threading.Lock()
        self._decoding = threading.Lock()  # one picture is decoded at a time, which caps the memory that they take
        self._thread: DaemonExecutor | None = None
        self._job: Future[None] | None = None
        self._is_closed = False

    def check(self, data: str | bytes) -> Image:
        """Raises `ImageError` if the image cannot be read. One that was seen before costs only a hash."""
        key = hashlib.sha256(data.encode(errors="replace") if isinstance(data, str) else data).digest()
        key += type(data).__name__.encode()
        with self._caches:
            found = self._checked.get(key)
        if found is None:
            try:
                found = self._digest_and_layout(file_of(data))
            except ImageError as error:
                found = str(error)
            with self._caches:
                self._checked[key] = found
        if isinstance(found, str):
            raise ImageError(found)
        return Image(*found, data)

    def cached(self, image: Image) -> Tensor | None:
        with self._caches:
            return self._embeddings.get(image.digest)

    @property
    def is_busy(self) -> bool:
        return self._job is not None and not self._job.done()

    def start(self, images: Sequence[Image], into: dict[bytes, Tensor], is_wanted: Callable[[], bool]) -> Future[None]:
        """Puts the images' embeddings `into` a dictionary, by digest, for as long as they are wanted."""

        def encode_all() -> None:
            for image in images:
                if image.digest not in into and is_wanted() and (rows := self._encode(image, is_wanted)) is not None:
                    into[image.digest] = rows

        self._thread = self._thread or DaemonExecutor("images")
        self._job = self._thread.submit(encode_all)
        self._job.add_done_callback(lambda _: self._has_news.set())
        return self._job

    def wait(self, seconds: float) -> None:
        """Returns once the latest job has ended or has work for the engine's thread, or else after `seconds`."""
        self._has_news.wait(seconds)
        self._has_news.clear()

    def close(self) -> None:
        """Waits for the tower's current layer, since Python aborts if it exits under a thread in native code."""
        self._is_closed = True
        self.handover.close()
        if self._thread:
            self._thread.shutdown()
        with self._caches:
            self._embeddings.clear()
            self._prepared.clear()
        vars(self).pop("_modules", None)

    def _digest_and_layout(self, file: bytes) -> tuple[bytes, Layout]:
        layout, inputs = self._prepare(file)
        if self.rules.is_bidirectional and max(layout.runs) > self._max_step_tokens:
            raise ImageError(f"Its {max(layout.runs)} tokens must fit in one step, so raise --max-step-tokens")
        digest = hashlib.sha256(self._settings_digest + file).digest()
        if _bytes_of(inputs) <= _PREPARED_BYTES:
            with self._caches:
                self._prepared[digest] = inputs
        return digest, layout

    def _prepare(self, file: bytes) -> tuple[Layout, Inputs]:
        with self._decoding:
            return self.tower.prepare(self._processor, decode(file))

    def _encode(self, image: Image, is_wanted: Callable[[], bool]) -> Tensor | None:
        """Returns None if the image stopped being wanted while it waited for the GPU."""
        began, tokens = time.perf_counter(), sum(image.layout.runs)
        with self._caches:
            inputs = self._prepared.pop(image.digest, None)
        inputs = inputs or self._prepare(file_of(image.data))[1]
        rows = self._hand_over(inputs, tokens, is_wanted) if self._gpu else self._embed(self._modules, inputs, tokens)
        if rows is None:
            return None
        seconds, place = time.perf_counter() - began, "GPU" if self._gpu else "CPU"
        log.info("Encoded an image of %d tokens in %.2f s, on the %s", tokens, seconds, place)
        if rows.nbytes <= CACHE_BYTES:
            with self._caches:
                self._embeddings[image.digest] = rows
        return rows

    def _hand_over(self, inputs: Inputs, tokens: int, is_wanted: Callable[[], bool]) -> Tensor | None:
        """A tower whose activations exceed FP16's range is loaded again, and runs in BF16 from then on."""
        nbytes = self.tower.gpu_bytes(tokens)
        try:
            return self.handover.run(partial(self._embed, self._modules, inputs, tokens), nbytes, is_wanted)
        except _NotFiniteError:
            if self._dtype is torch.bfloat16:
                raise
        log.warning("The vision tower has overflowed in FP16, so it will run in BF16.")
        self._dtype = torch.bfloat16
        del self._modules
        return self._hand_over(inputs, tokens, is_wanted)

    def _embed(self, modules: nn.ModuleDict, inputs: Inputs, tokens: int) -> Tensor:
        """Returns the embeddings in RAM, wherever the tower runs."""
        tower, gpu = self.tower, self._gpu
        with torch.no_grad():
            rows = (embed_on_gpu(tower, modules, inputs, gpu) if gpu else tower.embed(modules, inputs)).bfloat16()
        if rows.shape != (tokens, tower.source.text_config.hidden_size):
            raise EngineError(_DAMAGED)
        if not rows.isfinite().all():
            raise _NotFiniteError(_DAMAGED)
        return rows.cpu()

    @cached_property
    def _processor(self) -> Any:
        return self.tower.processor()

    @cached_property
    def _settings_digest(self) -> bytes:
        """It is part of each image's digest and not of the model's identity, so that saved text is not affected."""
        files = ModelIdentity({}, self.tower.source.own_files).digested()
        return hashlib.sha256(json.dumps([self._processor.to_json_string(), files]).encode()).digest()

    @cached_property
    def _modules(self) -> nn.ModuleDict:
        modules = load_modules(self.tower, self._dtype, self._gpu)
        if self._gpu:
            stream_weights(modules, self._gpu)
        else:
            for module in modules.modules():
                module.register_forward_pre_hook(self._stop_if_closed)
        return modules

    def _stop_if_closed(self, *_: object) -> None:
        if self._is_closed:
            raise CancelledError


def _bytes_of(inputs: Inputs) -> int:
    return sum(tensor.untyped_storage().nbytes() for tensor in inputs.values())
