"""Finalises a rank's plan by trying it on the driver. If a self-test or pinning memory fails, all ranks plan again."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.experts.calibration.cores import faster_threads, time_both_kinds_of_cores
from stoker.hardware.device import Device
from stoker.hardware.machine import Machine
from stoker.hardware.memory import partly_pinned_bytes
from stoker.options import Options
from stoker.parallel.rendezvous import RankGroup
from stoker.planning.plan import Plan
from stoker.planning.planner import tries_efficiency_cores
from stoker.planning.ranks import plan_ranks
from stoker.planning.sizes import ModelSizes
from stoker.startup.backends import tested_machine


class FinalPlan(NamedTuple):
    plan: Plan
    machine: Machine
    table_memory: Tensor | None  # pinned memory for the embedding table, if that stays on the host


def finalise_plan(options: Options, weights: Weights, sizes: ModelSizes, group: RankGroup) -> FinalPlan:
    """Returns a plan that every rank can carry out, and pins the memory for the embedding and n-gram tables."""
    device = weights.device
    if sizes.is_dense:  # so the self-test leaves out the mailbox, which nothing would use
        options = replace(options, moe_backend="resident")
    machine = tested_machine(device, options)
    plan = agreed_plan(options, machine, sizes, group)
    # With experts on disk, even `offload` uses the mailbox, so the mailbox has to pass its self-test too.
    if any(group.gather(plan.ram_slots and options.moe_backend == "offload" and not plan.is_plain)):
        machine = tested_machine(device, options, on_disk=True)
        plan = agreed_plan(options, machine, sizes, group)
    if tries_efficiency_cores(options, machine, plan):
        layouts = [layer.layout for layer in weights.expert_layers]
        time_both_kinds_of_cores(machine, layouts, sizes.expert_bytes)
        machine = replace(machine, cpu_threads=faster_threads(machine, layouts))
        plan = agreed_plan(options, machine, sizes, group)
    if plan.ple_backend == "pinned" and not _pin_ngram_tables(weights, plan, options, group):
        options = replace(options, ple_backend="disk")
        plan = agreed_plan(options, machine, sizes, group)
    tables = _pinned(plan.host_table_bytes, device, plan) if plan.host_table_bytes else None
    if any(group.gather(plan.host_table_bytes and tables is None)):
        plan, tables = agreed_plan(options, machine, sizes.with_tables_on_device(), group), None
    return FinalPlan(plan, machine, tables)


def agreed_plan(options: Options, machine: Machine, sizes: ModelSizes, group: RankGroup) -> Plan:
    return plan_ranks(options, group.gather(machine), group.gather(sizes)).fitting(group.shard.rank)


def _pin_ngram_tables(weights: Weights, plan: Plan, options: Options, group: RankGroup) -> bool:
    memory = _pinned(count := weights.large_table_bytes, weights.device, plan)
    if all(group.gather(memory is not None)) and memory is not None:
        weights.allocate_large_tables(memory)
        return True
    if options.ple_backend == "pinned":
        gib = count * group.shard.ranks / 2**30
        raise StokerError(f"The driver could not pin the n-gram table's {gib:.1f} GiB. Use --ple-backend disk.")
    return False


def _pinned(count: int, device: Device, plan: Plan) -> Tensor | None:
    """Returns `count` bytes of pinned memory, or None if the driver cannot pin them and what the plan pins later."""
    memory, pinned = partly_pinned_bytes(count, device, [count], plan.spare_pinned_bytes)
    return memory if pinned else None
