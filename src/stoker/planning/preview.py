"""Plans for `stoker plan`, where the model need not be downloaded and the machine need not be this one."""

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
from stoker.planning.dense_gain import dense_format_hint
from stoker.planning.describe import describe
from stoker.planning.plan import Plan
from stoker.planning.ranks import plan_ranks
from stoker.planning.sizes import ModelSizes
from stoker.planning.speed import SpeedEstimate, estimate_decode

_OTHER_MACHINE_THREADS = 8


@dataclass(frozen=True)
class Preview:
    """What `stoker plan` shows. `machine`, `sizes` and `plan` belong to the first rank that does not fit, or rank 0."""

    machine: Machine
    sizes: ModelSizes
    sized_from_config: bool  # rather than from the checkpoint's headers
    plan: Plan
    ranks: Sequence[Plan]
    estimate: SpeedEstimate | None  # None if the model does not fit
    refusal: str | None  # None if the model fits
    remedies: list[str]
    warning: str | None
    hint: str | None  # an option that would make it faster


def preview(name: str, options: Options) -> Preview:
    machines = _machines_asked_about(options)
    from_config = options.random_weights or options.random_format is not None or _has_no_weights(name)
    shards = (Shard(rank, options.tp_size) for rank in range(options.tp_size))
    shares = [describe(name, replace(options, random_weights=from_config), Device("cpu"), shard) for shard in shards]
    sizes = [ModelSizes.of(share.model, share.weights, options.kv_cache_dtype) for share in shares]
    planned = plan_ranks(options, machines, sizes)
    plan, advisor = planned.plans[planned.reported_rank], planned.advisors[planned.reported_rank]
    estimates = (
        estimate_decode(own, rank.machine, rank.sizes, _calibration(options, rank.machine, own, share.weights))
        for own, rank, share in zip(planned.plans, planned.advisors, shares, strict=True)
    )
    return Preview(
        machine=advisor.machine,
        sizes=advisor.sizes,
        sized_from_config=from_config,
        plan=plan,
        ranks=planned.plans,
        estimate=min(estimates, key=lambda estimate: estimate.tok_s) if plan.fits else None,
        refusal=planned.refusal,
        remedies=[] if plan.fits else advisor.remedies(plan),
        warning=loading_warning(name, options, advisor.machine),
        hint=dense_format_hint(advisor.options, advisor.machine, advisor.sizes, plan),
    )


def _machines_asked_about(options: Options) -> list[Machine]:
    """Returns each rank's machine. A given --gpu-memory or --host-memory replaces what is free on this one."""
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
    """Returns the calibration that an earlier run saved, unless the plan is for another GPU."""
    if machine.gpu and options.gpu_memory is not None:
        return None
    layouts = [layer.layout for layer in weights.expert_layers]
    return load(Setup.here(machine.name if machine.gpu else None, plan.backend, plan.cpu_threads, layouts))


def _has_no_weights(name: str) -> bool:
    """Whether the model is only a config. A folder with some of its shards counts as having weights, and is refused."""
    location = Location.find(name)
    if location.is_gguf or location.repo:
        return False
    return location.folder is None or not any(path.exists() for path in location.weight_files())
