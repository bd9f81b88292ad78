"""The plan for a model that may not be downloaded, on a machine that may not be this one."""

from dataclasses import dataclass, replace

from stoker.checkpoint.locate import Location
from stoker.checkpoint.weights import Weights
from stoker.engine.advice import Advisor, loading_warning
from stoker.engine.describe import describe
from stoker.engine.options import Options
from stoker.engine.plan import Plan, make_plan
from stoker.engine.sizes import ModelSizes
from stoker.engine.speed import Estimate, estimate_decode
from stoker.experts.calibration import Calibration
from stoker.experts.calibration_file import Setup, load
from stoker.hardware.cores import default_threads
from stoker.hardware.device import Device
from stoker.hardware.machine import UNLIMITED, Gpu, Machine

_OTHER_MACHINE_THREADS = 8


@dataclass(frozen=True)
class Preview:
    machine: Machine
    sizes: ModelSizes
    sized_from_config: bool  # and not from the checkpoint's headers
    plan: Plan
    estimate: Estimate | None  # if it fits
    refusal: str | None  # if it does not
    remedies: list[str]
    warning: str | None


def preview(name: str, options: Options) -> Preview:
    machine = _machine_asked_about(options)
    from_config = options.random_weights or options.random_format is not None or _has_no_weights(name)
    described = describe(name, replace(options, random_weights=from_config), Device("cpu"))
    sizes = ModelSizes.of(described.model, described.weights, options.kv_cache_dtype)
    plan, advisor = make_plan(options, machine, sizes), Advisor(options, machine, sizes)
    calibration = _calibration(options, machine, plan, described.weights)
    return Preview(
        machine=machine,
        sizes=sizes,
        sized_from_config=from_config,
        plan=plan,
        estimate=estimate_decode(plan, machine, sizes, calibration) if plan.fits else None,
        refusal=None if plan.fits else advisor.refusal(plan),
        remedies=[] if plan.fits else advisor.remedies(plan),
        warning=loading_warning(name, options, machine),
    )


def _machine_asked_about(options: Options) -> Machine:
    """Where a budget is given, it alone bounds that memory, and what is free here does not matter."""
    if options.gpu_memory is None or options.device == "cpu":
        machine = Machine.here(Device(options.device))
    else:
        machine = replace(
            Machine.here(Device("cpu")),
            name=f"A GPU of {int(options.gpu_memory) / 2**30:g} GiB",
            gpu=Gpu(int(options.gpu_memory), UNLIMITED, has_graphs=options.device != "xpu"),
            cpu_threads=_OTHER_MACHINE_THREADS if options.host_memory else default_threads(beside_gpu=True),
        )
    return replace(machine, host_bytes=UNLIMITED) if options.host_memory else machine


def _calibration(options: Options, machine: Machine, plan: Plan, weights: Weights) -> Calibration | None:
    """The one that an earlier run has kept, unless the question is about another GPU."""
    if machine.gpu and options.gpu_memory is not None:
        return None
    layouts = [layer.layout for layer in weights.expert_layers]
    return load(Setup.here(machine.name if machine.gpu else None, plan.backend, plan.cpu_threads, layouts))


def _has_no_weights(name: str) -> bool:
    """A folder that has only some of its shards is refused, as at start-up."""
    location = Location.find(name)
    if location.is_gguf or location.repo:
        return False
    return location.folder is None or not any(path.exists() for path in location.weight_files())
