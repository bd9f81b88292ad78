"""Compares each kernel variant that a model launches with its reference, unless it has passed on this set-up before.

The model's steps are rehearsed with every op intercepted. When a call would launch a variant that has not passed, that
op's case in `kernels/check/` runs on the spot, with the call's own arguments.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import torch

from stoker.errors import StokerError
from stoker.hardware.device import Device
from stoker.hardware.memory import release_heap
from stoker.kernels.check import record as records
from stoker.kernels.check.cases import CASES
from stoker.kernels.check.compare import Mismatch
from stoker.kernels.check.inputs import Inputs, Op
from stoker.kernels.gpu import launch, tiles
from stoker.kernels.gpu.ahead import last_line
from stoker.kernels.gpu.epilogue import GemmSpec
from stoker.kernels.gpu.launch import Launch
from stoker.kernels.ops import Workspace
from stoker.kernels.tables import Tile

if TYPE_CHECKING:
    from stoker.kernels.gpu import GpuKernels

log = logging.getLogger("stoker")

Product = tuple[GemmSpec, Tile]  # a matmul, and the tile that the defaults or a tuning table give it


def check(kernels: "GpuKernels", device: Device, rehearsal: Callable[[], None], workspace: Workspace) -> None:
    setup, started = records.Setup.here(device), time.perf_counter()
    record = records.load(setup)
    checker, known = _Checker(kernels, device, Inputs(workspace), setup, record), len(record.passed)
    try:
        checker.run(rehearsal)
    finally:
        if checker.has_run_cases:
            records.save(setup, record)
    if checker.has_run_cases:
        device.release_unused()
        release_heap()
        count, seconds = len(record.passed) - known, time.perf_counter() - started
        log.info("%d kernel variants matched their references in %.1f s. Later starts skip them.", count, seconds)
    if record.replaced:

        @cache
        def pick_tile(spec: GemmSpec, tile: Tile) -> Tile:
            return record.replaced.get(_product_key(spec, tile), tile)

        kernels.pick_tile = pick_tile


class _Checker:
    def __init__(
        self, kernels: "GpuKernels", device: Device, inputs: Inputs, setup: records.Setup, record: records.Record
    ) -> None:
        self._kernels, self._device, self._inputs, self._setup, self._record = kernels, device, inputs, setup, record
        self.has_run_cases = False
        self._products: list[Product] = []  # the matmuls of the latest call
        self._variant_key, self._product_key = cache(_variant_key), cache(_product_key)

    def run(self, rehearsal: Callable[[], None]) -> None:
        """A replaced tile also changes earlier calls, so the rehearsal repeats until it replaces no more tiles."""
        with self._intercepting():
            replaced = None
            while replaced != self._record.replaced:
                replaced = dict(self._record.replaced)
                launch.rehearse(rehearsal)

    @contextmanager
    def _intercepting(self) -> Iterator[None]:
        """Swaps the ops of `kernels` for checking ones during the block. All layers and schedules hold that object."""
        originals: list[tuple[object, str, object]] = [(self._kernels, "pick_tile", self._kernels.pick_tile)]
        self._kernels.pick_tile = self._pick_tile
        for name in CASES:
            group, _, attribute = name.rpartition(".")
            owner = getattr(self._kernels, group) if group else self._kernels
            originals.append((owner, attribute, op := getattr(owner, attribute)))
            setattr(owner, attribute, partial(self._on_call, name, op))
        try:
            yield
        finally:
            for owner, attribute, original in originals:
                setattr(owner, attribute, original)

    def _pick_tile(self, spec: GemmSpec, tile: Tile) -> Tile:
        self._products.append((spec, tile))
        return self._record.replaced.get(self._product_key(spec, tile), tile)

    def _on_call(self, name: str, op: Op, *arguments: Any) -> Any:
        results: list[Any] = []
        self._products.clear()
        launches = launch.rehearse(lambda: results.append(op(*arguments)))
        if new := {self._variant_key(variant) for variant in launches} - self._record.passed:
            self.has_run_cases = True
            products, run_case = list(self._products), partial(self._fault_of, name, op, arguments)
            if (fault := run_case()) and not self._replace_tiles(name, products, fault, run_case):
                report = _report(self._setup, name, fault, launches, bool(products))
                self._record.failed |= dict.fromkeys(new, report)
                raise StokerError(
                    f"The GPU kernel for {name} gives wrong results here, so the model's answers would be wrong too. "
                    "Try another driver or version of Triton, or use --device cpu. Please file this report as an issue "
                    f"of Stoker:\n\n{report}"
                )
            for key in new:
                self._record.failed.pop(key, None)
        return results[0]

    def _fault_of(self, name: str, op: Op, arguments: Sequence[Any]) -> str | None:
        """Runs the op's case and returns what went wrong, or None. A pass is recorded for every variant it launched."""
        launched: list[Launch] = []

        def noting_launches(*given: Any) -> Any:
            launched.extend(launch.rehearse(lambda: _poison(op(*given))))
            return op(*given)

        try:
            with launch.launching():
                self._device.synchronize()  # the call may be on another CUDA stream than the last case was
                CASES[name](noting_launches, self._inputs, *arguments)
        except Mismatch as mismatch:
            return str(mismatch)
        except (MemoryError, torch.OutOfMemoryError):  # no fault of the kernel
            raise
        except Exception as error:  # whatever a driver or a compiler raises
            log.debug("The check of %s raised", name, exc_info=True)
            return f"{type(error).__name__}: {last_line(error)}"
        finally:
            self._device.release_matmul_workspace()
        self._record.passed.update(map(self._variant_key, launched))
        return None

    def _replace_tiles(
        self, name: str, products: Sequence[Product], fault: str, run_case: Callable[[], str | None]
    ) -> bool:
        """Tries the fallback tiles in order, and keeps the first that pass.

        Both of an expert's matmuls change together. A fault may be intermittent, so a pass with only one of them
        changed would not prove the other right.
        """
        replaced, keys = self._record.replaced, [self._product_key(*product) for product in products]
        before, all_fallbacks = dict(replaced), []
        for key, (spec, tile) in zip(keys, products, strict=True):
            fallbacks = tiles.fallback_tiles(spec.view, spec.up is not None, tile)
            all_fallbacks.append(fallbacks[fallbacks.index(replaced[key]) + 1 :] if key in replaced else fallbacks)
        for choice in zip(*all_fallbacks, strict=False):
            replaced.update(zip(keys, choice, strict=True))
            if run_case() is None:
                wrong = [before.get(key, tile) for key, (_, tile) in zip(keys, products, strict=True)]
                log.warning(
                    "The GPU kernel for %s is wrong here with %s (%s). It is right with %s, which runs instead.",
                    *(name, " and ".join(map(str, wrong)), fault, " and ".join(map(str, choice))),
                )
                return True
        self._record.replaced = before
        return False


def _poison(result: object) -> None:
    """Fills a rehearsed call's outputs with garbage.

    The real call gets the memory that the rehearsed one frees, and a reference may have left the right answer there.
    """
    for output in result if isinstance(result, tuple) else [result]:
        if isinstance(output, torch.Tensor):
            output.fill_(torch.nan if output.is_floating_point() else -7)


def _product_key(spec: GemmSpec, tile: Tile) -> str:
    return records.digest(repr((spec, tile)))


def _variant_key(variant: Launch) -> str:
    """Identifies a kernel variant. Floats are left out, since no kernel is compiled for their values."""
    arguments = [value for value in variant.arguments if not isinstance(value, float)]
    return records.digest(repr((variant.function.__name__, arguments, variant.options)))


def _report(setup: records.Setup, name: str, fault: str, launches: Sequence[Launch], has_tiles: bool) -> str:
    lines = [f"stoker: {version('stoker')}", *(f"{key}: {value}" for key, value in asdict(setup).items())]
    lines += [f"op: {name}", f"fault: {fault}" + (". No other tile is right either" if has_tiles else "")]
    for variant in launches:
        named = *zip(variant.function.arg_names, variant.arguments, strict=False), *variant.options
        constants = ", ".join(f"{key}={value}" for key, value in named if key.isupper() or key.startswith("num_"))
        lines.append(f"kernel: {variant.function.__name__}({constants})")
    return "\n".join(lines)
