"""Checks and encodes images, each of them once however many turns repeat it. The tower runs on the CPU."""

import hashlib
import json
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor, nn

from stoker.checkpoint.identity import ModelIdentity
from stoker.errors import EngineError, ImageError
from stoker.hardware.machine import free_host_bytes
from stoker.hardware.threads import DaemonExecutor
from stoker.vision.pixels import decode, file_of
from stoker.vision.tower import Layout, Tower

log = logging.getLogger("stoker")

CACHE_BYTES = 512 * 2**20  # of embeddings: sixty 1080p screenshots for Qwen3.6
_WORKING_BYTES = 2**30  # for the activations of the largest image
_CHECKED_IMAGES = 4096


@dataclass(frozen=True)
class Image:
    """An image that is known to decode."""

    digest: bytes  # of its file, and of all else that decides its embeddings
    layout: Layout
    data: str | bytes = field(repr=False)


class ImageEncoder:
    """Any thread may call `check`. Only the engine's thread calls the rest, and it never waits for the tower."""

    def __init__(self, tower: Tower, max_step_tokens: int) -> None:
        self.tower, self.rules = tower, tower.rules
        self._max_step_tokens = max_step_tokens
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
                if image.digest not in into and is_wanted():
                    into[image.digest] = self._encode(image)

        self._thread = self._thread or DaemonExecutor("images")
        self._job = self._thread.submit(encode_all)
        return self._job

    def close(self) -> None:
        """Waits for the tower's current layer, since Python aborts if it exits under a thread in native code."""
        self._is_closed = True
        if self._thread:
            self._thread.shutdown()
        self._embeddings.clear()
        vars(self).pop("_modules", None)

    def _digest_and_layout(self, file: bytes) -> tuple[bytes, Layout]:
        layout = self.tower.layout(self._inputs(file))
        if self.rules.is_bidirectional and max(layout.runs) > self._max_step_tokens:
            raise ImageError(f"Its {max(layout.runs)} tokens must fit in one step, so raise --max-step-tokens")
        return hashlib.sha256(self._settings_digest + file).digest(), layout

    def _inputs(self, file: bytes) -> Any:
        with self._decoding:
            return self._processor([decode(file)], return_tensors="pt")

    def _encode(self, image: Image) -> Tensor:
        modules, began = self._modules, time.perf_counter()
        with torch.no_grad():
            rows = self.tower.embed(modules, self._inputs(file_of(image.data))).bfloat16()
        expected = sum(image.layout.runs), self.tower.source.text_config.hidden_size
        if rows.shape != expected or not rows.isfinite().all():
            raise EngineError("The vision tower is damaged, or belongs to another model.")
        log.info("Encoded an image of %d tokens in %.1f s, on the CPU", len(rows), time.perf_counter() - began)
        if rows.nbytes <= CACHE_BYTES:
            with self._caches:
                self._embeddings[image.digest] = rows
        return rows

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
        """Loads the tower in float32, since most CPUs are slow at BF16."""
        with torch.device("meta"):
            modules = self.tower.modules().eval()
        shapes = {name: tensor.shape for name, tensor in modules.state_dict().items()}
        weight_bytes = 4 * sum(shape.numel() for shape in shapes.values())
        needed, free = weight_bytes + min(weight_bytes, _WORKING_BYTES), free_host_bytes()
        if needed > free:
            raise EngineError(
                f"The vision tower needs {needed / 2**30:.1f} GiB of RAM, and {free / 2**30:.1f} GiB is free. "
                "Close other programs, lower --kv-host-memory, or start with --no-vision."
            )
        modules.load_state_dict({name: self.tower.source.read(name, *shapes[name]) for name in shapes}, assign=True)
        for name, module in list(modules.named_modules()):
            if hasattr(module, "inv_freq"):  # RoPE's frequencies are computed, and not stored
                modules.set_submodule(name, type(module)(module.config))
            module.register_forward_pre_hook(self._stop_if_closed)
        return modules

    def _stop_if_closed(self, *_: object) -> None:
        if self._is_closed:
            raise CancelledError
