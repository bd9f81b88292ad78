"""The plan for a model that may not be downloaded, on a machine that may not be this one."""

from dataclasses import dataclass, replace
from pathlib import Path

from stoker.checkpoint.locate import Location
from stoker.engine.advice import Advisor, loading_warning
from stoker.engine.describe import describe
from stoker.engine.options import Options
from stoker.engine.plan import Plan, make_plan
from stoker.engine.sizes import ModelSizes
from stoker.engine.speed import Estimate, estimate_decode
from stoker.errors import StokerError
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
    local_name, has_weights = _without_downloading(name)
    from_config = options.random_weights or options.random_format is not None or not has_weights
    described = describe(local_name, replace(options, random_weights=from_config), Device("cpu"))
    sizes = ModelSizes.of(described.model, described.weights)
    plan, advisor = make_plan(options, machine, sizes), Advisor(options, machine, sizes)
    return Preview(
        machine=machine,
        sizes=sizes,
        sized_from_config=from_config,
        plan=plan,
        estimate=estimate_decode(plan, machine, sizes) if plan.fits else None,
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


def _without_downloading(name: str) -> tuple[str, bool]:
    """A path to the model, from which nothing is fetched, and whether the weights are there."""
    if ":" in name and not Path(name.strip()).expanduser().exists():  # repo:QUANT has no config apart from its weights
        raise StokerError(
            f"{name} is not a file here, and a plan downloads no weights. Name the downloaded file, "
            "or the original model's hub id with --random-format."
        )
    location = Location.find(name)
    if location.folder is None:
        return name, location.is_gguf
    location.fetch_small_files()
    present = [path.exists() for path in replace(location, repo=None).weight_files()]
    # Start-up would finish a download, but refuse a folder that lacks a shard.
    return str(location.folder), all(present) if location.repo else any(present)
