"""Plans for `stoker plan`, where the model need not be downloaded and the machine need not be this one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stoker.checkpoint.locate import Location
from stoker.checkpoint.shard import Shard
from stoker.checkpoint.weights import Weights
from stoker.experts.calibration.cores import faster_threads
from stoker.experts.calibration.file import Setup, load
from stoker.formats import ExpertLayout
from stoker.hardware.device import Device
from stoker.hardware.machine import Machine
from stoker.hardware.specifications import Specification
from stoker.options import Options
from stoker.planning.advice import ignored_flags_warning, loading_warning
from stoker.planning.asked_machine import asked_machines, is_other_gpu
from stoker.planning.dense_gain import dense_format_hint
from stoker.planning.describe import describe
from stoker.planning.machine_flags import MachineFlags
from stoker.planning.plan import Plan
from stoker.planning.planner import tries_efficiency_cores
from stoker.planning.ranks import plan_ranks
from stoker.planning.sizes import ModelSizes
from stoker.planning.speed import SpeedEstimate, estimate_decode, estimate_first_token, estimate_mtp_gain

AGENT_PROMPT_TOKENS = 13_000  # about the length of a coding agent's first prompt
_THIS_MACHINE = MachineFlags()


@dataclass(frozen=True)
class Speed:
    """The estimates for one request that runs alone."""

    short: SpeedEstimate  # of decode with a short context
    full_context_tok_s: float
    prompt_tokens: int
    first_token_s: float
    mtp_gain: float | None  # the factor by which drafts would speed up `short` on code


@dataclass(frozen=True)
class Preview:
    """What `stoker plan` shows. `machine`, `sizes` and `plan` belong to the first rank that does not fit, or rank 0."""

    machine: Machine
    sizes: ModelSizes
    sized_from_config: bool  # rather than from the checkpoint's headers
    plan: Plan
    ranks: Sequence[Plan]
    speed: Speed | None  # of the slowest rank; None if the model does not fit
    refusal: str | None  # None if the model fits
    remedies: list[str]
    warnings: list[str]
    hint: str | None  # an option that would make it faster
    leaves_mtp_out: bool  # the model has an MTP head, which this plan does not load


def preview(name: str, options: Options, flags: MachineFlags = _THIS_MACHINE) -> Preview:
    machines = asked_machines(options, flags)
    from_config = options.random_weights or options.random_format is not None or _has_no_weights(name)
    shards = (Shard(rank, options.tp_size) for rank in range(options.tp_size))
    shares = [describe(name, replace(options, random_weights=from_config), Device("cpu"), shard) for shard in shards]
    sizes = [share.sizes(options) for share in shares]
    planned = plan_ranks(options, machines, sizes)
    if tries_efficiency_cores(options, machines[0], planned.plans[0]):
        threads = faster_threads(machines[0], _layouts(shares[0].weights))
        planned = plan_ranks(options, [replace(machines[0], cpu_threads=threads)], sizes)
    plan, advisor = planned.plans[planned.reported_rank], planned.advisors[planned.reported_rank]
    is_this_machine = not is_other_gpu(options, flags) and flags.specification == Specification()
    speeds = (
        _speed(own, rank.machine, rank.sizes, share.weights, is_this_machine)
        for own, rank, share in zip(planned.plans, planned.advisors, shares, strict=True)
    )
    warnings = loading_warning(name, options, advisor.machine), ignored_flags_warning(options, sizes[0])
    return Preview(
        machine=advisor.machine,
        sizes=advisor.sizes,
        sized_from_config=from_config,
        plan=plan,
        ranks=planned.plans,
        speed=min(speeds, key=lambda speed: speed.short.tok_s) if plan.fits else None,
        refusal=planned.refusal,
        remedies=[] if plan.fits else advisor.remedies(plan),
        warnings=list(filter(None, warnings)),
        hint=dense_format_hint(advisor.options, advisor.machine, advisor.sizes, plan),
        leaves_mtp_out=sizes[0].mtp is not None and not plan.has_mtp,
    )


def _speed(plan: Plan, machine: Machine, sizes: ModelSizes, weights: Weights, is_this_machine: bool) -> Speed:
    """Uses the calibration that an earlier run saved, unless the plan is for other hardware or a dense model."""
    gpu, calibration = machine.name if machine.gpu else None, None
    if is_this_machine and not plan.is_dense:
        calibration = load(Setup.here(gpu, plan.backend, plan.cpu_threads, _layouts(weights)))
    prompt_tokens = min(AGENT_PROMPT_TOKENS, plan.max_model_len)
    return Speed(
        short=estimate_decode(plan, machine, sizes, calibration),
        full_context_tok_s=estimate_decode(plan, machine, sizes, calibration, plan.max_model_len).tok_s,
        prompt_tokens=prompt_tokens,
        first_token_s=estimate_first_token(plan, machine, sizes, prompt_tokens, calibration),
        mtp_gain=estimate_mtp_gain(plan, machine, sizes, calibration),
    )


def _layouts(weights: Weights) -> list[ExpertLayout]:
    return [layer.layout for layer in weights.without_mtp.expert_layers]


def _has_no_weights(name: str) -> bool:
    """Whether the model is only a config. A folder with some of its shards counts as having weights, and is refused."""
    location = Location.find(name)
    if location.is_gguf or location.repo:
        return False
    return location.folder is None or not any(path.exists() for path in location.weight_files())
