"""Plans each tensor-parallel rank. Their caches and tables may differ, but all that a step depends on is equal."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stoker.errors import StokerError
from stoker.hardware.machine import Machine
from stoker.options import Options
from stoker.planning.advice import FitAdvisor
from stoker.planning.plan import Plan
from stoker.planning.planner import make_plan
from stoker.planning.sizes import ModelSizes

_SHARED_LIMITS = "num_tokens", "max_model_len", "max_step_tokens", "max_running_requests"


@dataclass(frozen=True)
class RankPlans:
    plans: Sequence[Plan]
    advisors: Sequence[FitAdvisor]

    @property
    def reported_rank(self) -> int:
        """The rank whose figures the user sees: the first that does not fit, or else 0."""
        return next((rank for rank, plan in enumerate(self.plans) if not plan.fits), 0)

    @property
    def refusal(self) -> str | None:
        rank, count = self.reported_rank, len(self.plans)
        if self.plans[rank].fits:
            return None
        share = f"\nThose figures are for rank {rank}, which has 1/{count} of the host's memory." * (count > 1)
        return self.advisors[rank].refusal(self.plans[rank]) + share

    def fitting(self, rank: int) -> Plan:
        """Returns the rank's plan. Raises if any rank does not fit."""
        if self.refusal:
            raise StokerError(self.refusal)
        return self.plans[rank]


def plan_ranks(options: Options, machines: Sequence[Machine], sizes: Sequence[ModelSizes]) -> RankPlans:
    """Plans each rank alone. Where they differ, all plan again with the smallest values, which enlarges some caches."""
    host_bytes = machines[0].host_bytes + sum(machine.held_bytes for machine in machines[1:])
    distrusted = len(machines) > 1 and any(machine.is_plain for machine in machines)
    machines = [replace(m, host_bytes=host_bytes, distrusted=m.distrusted or distrusted) for m in machines]
    while True:
        plans = [make_plan(options, *rank) for rank in zip(machines, sizes, strict=True)]
        if not all(plan.fits for plan in plans) or len(set(map(_shared_settings, plans))) == 1:
            sizes = [own if plan.has_mtp else own.without_mtp() for own, plan in zip(sizes, plans, strict=True)]
            return RankPlans(plans, [FitAdvisor(options, *rank) for rank in zip(machines, sizes, strict=True)])
        if len({plan.has_mtp for plan in plans}) > 1:
            sizes = [own.without_mtp() for own in sizes]
            continue
        options = _common_options(options, plans)
        sizes = [replace(own, keeps_snapshots=all(plan.spare_rows for plan in plans)) for own in sizes]


def _shared_settings(plan: Plan) -> tuple[object, ...]:
    numbers = (getattr(plan, name) for name in _SHARED_LIMITS)
    return *numbers, plan.backend, plan.ple_backend, plan.spare_rows, plan.kv_host_bytes, plan.has_mtp


def _common_options(options: Options, plans: Sequence[Plan]) -> Options:
    """Returns options that fix each shared setting at a value that every rank can afford."""
    options = replace(options, **{name: min(getattr(plan, name) for plan in plans) for name in _SHARED_LIMITS})
    if len(backends := {plan.backend for plan in plans}) > 1:
        options = replace(options, moe_backend=min(backends - {"resident"}))
    if any(plan.ple_backend == "disk" for plan in plans):
        options = replace(options, ple_backend="disk")
    return replace(options, kv_host_memory=min(plan.kv_host_bytes for plan in plans) * len(plans))
