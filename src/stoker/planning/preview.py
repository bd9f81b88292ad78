"""The plan for a model that may not be downloaded, on a machine that may not be this one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stoker.checkpoint.locate import Location
from stoker.checkpoint.shard import Shard
from stoker.checkpoint.weights import Weights
from stoker.experts.calibration.costs import Calibration
from stoker.experts.calibration.file import Setup, load
from stoker.hardware.cores import default_threads
from stoker.hardware.device import Device
from stoker.hardware.machine import UNLIMITED, Gpu, Machine
from stoker.options import Options
from stoker.planning.advice import loading_warning
from stoker.planning.describe import describe
from stoker.planning.plan import Plan
from stoker.planning.ranks import plan_ranks
from stoker.planning.sizes import ModelSizes
from stoker.planning.speed import Estimate, estimate_decode

_OTHER_MACHINE_THREADS = 8


@dataclass(frozen=True)
class Preview:
    machine: Machine
    sizes: ModelSizes
    sized_from_config: bool  # and not from the checkpoint's headers
    plan: Plan  # this, the machine and the sizes are of rank 0, or of the first that does not fit
    ranks: Sequence[Plan]
    estimate: Estimate | None  # if it fits
    refusal: str | None  # if it does not
    remedies: list[str]
    warning: str | None


def preview(name: str, options: Options) -> Preview:
    machines = _machines_asked_about(options)
    from_config = options.random_weights or options.random_format is not None or _has_no_weights(name)
    shards = (Shard(rank, options.tp_size) for rank in range(options.tp_size))
    shares = [describe(name, replace(options, random_weights=from_config), Device("cpu"), shard) for shard in shards]
    planned = plan_ranks(options, machines, [ModelSizes.of(x.model, x.weights, options.kv_cache_dtype) for x in shares])
    plan, advisor = planned.plans[planned.tightest], planned.advisors[planned.tightest]
    estimates = (
        estimate_decode(own, each.machine, each.sizes, _calibration(options, each.machine, own, share.weights))
        for own, each, share in zip(planned.plans, planned.advisors, shares, strict=True)
    )
    return Preview(
        machine=advisor.machine,
        sizes=advisor.sizes,
        sized_from_config=from_config,
        plan=plan,
        ranks=planned.plans,
        estimate=min(estimates, key=lambda each: each.tok_s) if plan.fits else None,
        refusal=planned.refusal,
        remedies=[] if plan.fits else advisor.remedies(plan),
        warning=loading_warning(name, options, advisor.machine),
    )


def _machines_asked_about(options: Options) -> list[Machine]:
    """For each rank. Where a budget is given, it alone bounds that memory, and what is free here does not matter."""
    ranks = options.tp_size
    if options.gpu_memory is None or options.device == "cpu":
        first = Device(options.device)
        machines = [Machine.here(first.of_rank(rank, first.card), ranks) for rank in range(ranks)]
        first.make_current()
    else:
        other = replace(
            Machine.here(Device("cpu")),
            name=f"A GPU of {int(options.gpu_memory) / 2**30:g} GiB",
            gpu=Gpu(int(options.gpu_memory), UNLIMITED, has_graphs=options.device != "xpu"),
            cpu_threads=_OTHER_MACHINE_THREADS
            if options.host_memory
            else default_threads(beside_gpu=True, ranks=ranks),
        )
        machines = [other] * ranks
    # The other ranks' processes do not exist yet, so they hold nothing.
    return [replace(x, host_bytes=UNLIMITED if options.host_memory else x.host_bytes, held_bytes=0) for x in machines]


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
