"""Works out what `--dense-format q8_0` would buy, for `stoker plan` and the start-up log."""

from dataclasses import replace

from stoker.hardware.machine import Machine
from stoker.options import Options
from stoker.planning.budget import gib
from stoker.planning.plan import Plan
from stoker.planning.planner import make_plan
from stoker.planning.sizes import ModelSizes
from stoker.planning.speed import estimate_decode

_WORTH_SAYING = 0.1  # the least gain in decode speed


def dense_format_hint(options: Options, machine: Machine, sizes: ModelSizes, plan: Plan) -> str | None:
    """Returns a sentence about the option if it would speed up decode by enough. Both speeds use assumed bandwidths."""
    if not (sizes.q8_0_saves_bytes and plan.fits):
        return None
    smaller = sizes.with_q8_0_dense()
    other = make_plan(replace(options, dense_format="q8_0"), machine, smaller)
    if not other.fits:
        return None
    gain = estimate_decode(other, machine, smaller).tok_s / estimate_decode(plan, machine, sizes).tok_s - 1
    if gain < _WORTH_SAYING:
        return None
    has_more_slots = plan.has_cache and other.expert_slots > plan.expert_slots
    slots = f", raise the expert slots from {plan.expert_slots} to {other.expert_slots}," * has_more_slots
    return (
        f"--dense-format q8_0 would free {gib(sizes.q8_0_saves_bytes)}{slots} and decode about {gain:.0%} faster, "
        "by an estimate. It rounds dense weights to 8 bits."
    )
