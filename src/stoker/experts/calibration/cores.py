"""Chooses whether a processor's efficiency cores run experts, by timing the expert threads with and without them.

Each count of threads leaves an ordinary calibration of the CPU alone. Nothing corrects those, so the choice is stable.
"""

import statistics
from collections.abc import Sequence

from stoker.experts.bank import ExpertBank
from stoker.experts.calibration.costs import Calibration
from stoker.experts.calibration.file import Setup, load, save
from stoker.experts.calibration.rates import LEAST_SAMPLE_BYTES, measure
from stoker.formats import ExpertLayout
from stoker.hardware.device import Device
from stoker.hardware.machine import Machine
from stoker.hardware.memory import host_bytes
from stoker.kernels.cpu import CpuKernels

_SAMPLE_BYTES = 1 << 30
_TYPICAL_EXPERTS = 3  # that the CPU runs for one layer of a token
_LEAST_GAIN = 1.05  # for less, the efficiency cores are left to other programs


def time_both_kinds_of_cores(machine: Machine, layouts: Sequence[ExpertLayout], expert_bytes: int) -> None:
    """Measures and stores whichever of the two calibrations is missing, on a bank of zeros of its own."""
    missing = [setup for setup in _setups(machine, layouts) if not load(setup)]
    nbytes, layout = min(_SAMPLE_BYTES, expert_bytes, machine.host_bytes // 4), statistics.mode(layouts)
    if not missing or nbytes < max(LEAST_SAMPLE_BYTES, layout.record_bytes):
        return
    experts = nbytes // layout.record_bytes
    bank = ExpertBank([layout], experts, host_bytes(experts * layout.record_bytes))
    for setup in missing:
        save(setup, measure(Device("cpu"), CpuKernels(1), bank, None, None, setup.threads))


def faster_threads(machine: Machine, layouts: Sequence[ExpertLayout]) -> int:
    """The count of threads that the stored calibrations favour. Without both, it is that of the performance cores."""
    seconds = [_layer_seconds(found) for setup in _setups(machine, layouts) if (found := load(setup))]
    gains = len(seconds) == 2 and seconds[0] > _LEAST_GAIN * seconds[1]
    return machine.all_core_threads if gains else machine.cpu_threads


def _setups(machine: Machine, layouts: Sequence[ExpertLayout]) -> list[Setup]:
    counts = (machine.cpu_threads, machine.all_core_threads) if machine.all_core_threads > machine.cpu_threads else ()
    return [Setup.here(None, "cpu", threads, layouts) for threads in counts]


def _layer_seconds(calibration: Calibration) -> float:
    return calibration.cpu_start_seconds + _TYPICAL_EXPERTS * calibration.cpu_expert_seconds
