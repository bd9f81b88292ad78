"""Launches kernels, or rehearses them: a rehearsal lists the launches without running them, so they can be compiled."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from stoker.hardware.cores import default_threads
from stoker.hardware.device import Device

_MAX_THREADS = 8  # part of a compilation holds the GIL, so more would only slow the loading down

_instead_of_launching: ContextVar[Callable[..., None] | None] = ContextVar("instead_of_launching", default=None)
_building_launcher = threading.Lock()
_functions: list[Any] = []


class Kernel:
    """Decorates a Triton function that the host launches."""

    def __init__(self, function: Any) -> None:
        self._function = function
        _functions.append(function)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        if submit := _instead_of_launching.get():
            return partial(submit, self._function, **self._fixed_options)
        return partial(self._function.run, grid=grid, warmup=False, **self._fixed_options)

    @cached_property
    def _fixed_options(self) -> dict[str, bool]:
        return {}


def in_torch(work: Callable[[], object]) -> None:
    """Runs `work`, except in a rehearsal, where kernels' outputs are garbage that torch might use as indices."""
    if not _instead_of_launching.get():
        work()


def settle_cache_keys() -> None:
    """Hashes all kernels in a fixed order, because in Triton 3.6 a kernel's cache key depends on that order."""
    for function in _functions:
        hash(function)


@dataclass(frozen=True)
class _Pointer:
    """Stands in for a tensor, with only what Triton's compiler asks of one. It holds no memory."""

    dtype: torch.dtype
    misalignment: int
    is_large: bool  # for AMD's 32-bit offsets

    def data_ptr(self) -> int:
        return self.misalignment

    def ptr_range(self) -> int:
        return self.is_large << 31


def _stand_in(argument: object, parameter: Any) -> object:
    if isinstance(argument, Tensor):
        return _Pointer(argument.dtype, argument.data_ptr() % 16, argument.untyped_storage().nbytes() >= 1 << 31)
    return 0 if parameter.do_not_specialize else argument


@dataclass(frozen=True)
class Launch:
    """One variant of a kernel: the function, and the arguments and options that it is compiled for."""

    function: Any
    arguments: tuple[object, ...]
    options: tuple[tuple[str, object], ...]

    def compile(self) -> Any:
        return self.function.run(*self.arguments, grid=None, warmup=True, **dict(self.options))


def rehearse(rehearsal: Callable[[], None]) -> list[Launch]:
    """Calls `rehearsal` with no kernel running, and lists the distinct launches that it asks for."""
    launches: dict[Launch, None] = {}

    def note(function: Any, *arguments: object, **options: object) -> None:
        launches[Launch(function, tuple(map(_stand_in, arguments, function.params)), tuple(options.items()))] = None

    token = _instead_of_launching.set(note)
    try:
        rehearsal()
    finally:
        _instead_of_launching.reset(token)
    return list(launches)


@contextmanager
def launching() -> Iterator[None]:
    """Makes kernels really run during the block, even inside a rehearsal."""
    token = _instead_of_launching.set(None)
    try:
        yield
    finally:
        _instead_of_launching.reset(token)


@contextmanager
def compiling(device: Device, rehearsal: Callable[[], None]) -> Iterator[None]:
    """Compiles the kernels that `rehearsal` asks for on background threads, while the block runs."""
    threads = min(default_threads(beside_gpu=False), _MAX_THREADS)
    pool = ThreadPoolExecutor(threads, "stoker-compile", device.make_current)
    try:
        futures = {variant: pool.submit(_load_if_it_compiles, variant) for variant in rehearse(rehearsal)}
        yield
        wait(futures.values())
        for variant, future in futures.items():
            # Before Python 3.11.8, `ast.parse` can fail if another thread parses meanwhile (CPython's gh-106905).
            # Triton may report that as any other error, so each kernel that did not compile is compiled again alone.
            # A real error recurs here.
            if not future.result():
                _load(variant.compile())
    finally:
        pool.shutdown(cancel_futures=True)


def _load_if_it_compiles(variant: Launch) -> bool:
    """An error from loading is raised, and must not be retried: Triton reports only once that a kernel does not fit."""
    try:
        compiled = variant.compile()
    except Exception:
        return False
    _load(compiled)
    return True


def _load(compiled: Any) -> object:
    """Loads a compiled kernel onto the GPU, which Triton does when it is first asked for the kernel's launcher."""
    with _building_launcher:  # Triton 3.6 imports all launchers under one name, so two threads could swap theirs
        return compiled.run
