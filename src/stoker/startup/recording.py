"""Sets up what --moe-collect-stats and --moe-record-trace ask for."""

from pathlib import Path

from torch import Tensor

from stoker.experts.stats.recorder import Recorder
from stoker.experts.stats.totals import CacheShape, DecodeTotals
from stoker.experts.stats.worker import StatisticsWorker
from stoker.experts.trace_writer import TraceWriter
from stoker.hardware.device import Device
from stoker.options import Options
from stoker.planning.plan import Plan
from stoker.planning.sizes import ModelSizes
from stoker.planning.speculation import MAX_ROWS


def make_recorder(
    options: Options, plan: Plan, sizes: ModelSizes, device: Device, counters: Tensor | None
) -> Recorder | None:
    totals = writer = None
    if (sizes := sizes.without_mtp()).is_dense:
        return None
    experts = sizes.experts_per_layer * sizes.expert_groups
    if options.moe_collect_stats:
        slots = plan.expert_slots if plan.has_cache or device.is_gpu else sizes.experts
        slots *= sizes.expert_groups
        shape = sizes.layers, experts, sizes.top_k, slots, options.moe_cache_policy
        expert_bytes = sizes.expert_bytes * options.tp_size // (sizes.layers * experts)
        times_waits = plan.has_cache and device.has_clock
        totals = DecodeTotals(CacheShape(*shape, plan.backend == "hybrid", times_waits, expert_bytes))
    if options.moe_record_trace is not None:
        path = Path(options.moe_record_trace).expanduser()
        writer = TraceWriter(path, sizes.layers, sizes.top_k, experts)
    if not (totals or writer):
        return None
    step = sizes.layers, max(plan.max_running_requests, MAX_ROWS), sizes.top_k
    return Recorder(device, step, experts, counters if totals else None, StatisticsWorker(totals, writer))
