"""A plan for each rank. They differ in their caches and tables, and agree on all that a step depends on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stoker.errors import StokerError
from stoker.hardware.machine import Machine
from stoker.options import Options
from stoker.planning.advice import Advisor
from stoker.planning.plan import Plan
from stoker.planning.planner import make_plan
from stoker.planning.sizes import ModelSizes

_LEAST_OF = "num_tokens", "max_model_len", "max_step_tokens", "max_running_requests"


@dataclass(frozen=True)
class Plans:
    plans: Sequence[Plan]
    advisors: Sequence[Advisor]

    @property
    def tightest(self) -> int:
        """The first rank that does not fit, or else 0."""
        return next((rank for rank, plan in enumerate(self.plans) if not plan.fits), 0)

    @property
    def refusal(self) -> str | None:
        rank, count = self.tightest, len(self.plans)
        if self.plans[rank].fits:
            return None
        share = f"\nThose figures are for rank {rank}, which has 1/{count} of the host's memory." * (count > 1)
        return self.advisors[rank].refusal(self.plans[rank]) + share

    def fitting(self, rank: int) -> Plan:
        if self.refusal:
            raise StokerError(self.refusal)
        return self.plans[rank]


def plan_ranks(options: Options, machines: Sequence[Machine], sizes: Sequence[ModelSizes]) -> Plans:
    """Each rank plans for itself. Where they differ, all take the least, and give what that frees to their caches."""
    host_bytes = machines[0].host_bytes + sum(machine.held_bytes for machine in machines[1:])
    distrusted = len(machines) > 1 and any(machine.is_plain for machine in machines)
    machines = [replace(each, host_bytes=host_bytes, distrusted=each.distrusted or distrusted) for each in machines]
    while True:
        plans = [make_plan(options, *each) for each in zip(machines, sizes, strict=True)]
        if not all(plan.fits for plan in plans) or len(set(map(_shared_settings, plans))) == 1:
            return Plans(plans, [Advisor(options, *each) for each in zip(machines, sizes, strict=True)])
        options = _least(options, plans)
        sizes = [replace(each, keeps_snapshots=all(plan.spare_rows for plan in plans)) for each in sizes]


def _shared_settings(plan: Plan) -> tuple[object, ...]:
    numbers = (getattr(plan, name) for name in _LEAST_OF)
    return *numbers, plan.backend, plan.ple_backend, plan.spare_rows, plan.kv_host_bytes


def _least(options: Options, plans: Sequence[Plan]) -> Options:
    options = replace(options, **{name: min(getattr(plan, name) for plan in plans) for name in _LEAST_OF})
    if len(backends := {plan.backend for plan in plans}) > 1:
        options = replace(options, moe_backend=min(backends - {"resident"}))
    if any(plan.ple_backend == "disk" for plan in plans):
        options = replace(options, ple_backend="disk")
    return replace(options, kv_host_memory=min(plan.kv_host_bytes for plan in plans) * len(plans))
