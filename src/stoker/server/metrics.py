"""`/metrics`: serves the request metrics, and the engine's figures, which are read at each scrape."""

from collections.abc import Iterator, Mapping
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily as Histogram
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from stoker.server.served_model import ServedModel

_EXPERT_COUNTERS = {  # by their keys in the routing statistics' totals
    "steps": ("stoker:decode_steps", "Decode steps."),
    "tokens": ("stoker:decode_tokens", "Tokens in decode steps."),
    "active": ("stoker:expert_lookups", "Distinct routed experts, summed over decode steps and layers."),
    "missing": ("stoker:expert_misses", "Routed experts that were not in the cache."),
    "fetched": ("stoker:expert_fetches", "Missing experts that were copied to the cache."),
    "link_bytes": ("stoker:expert_fetched_bytes", "The bytes of the fetched experts."),
    "wait_seconds": ("stoker:expert_wait_seconds", "Time that decode waited for missing experts."),
}
_TIER_METRICS: dict[str, tuple[type[Counter | Gauge], str]] = {  # by their keys in `LLM.status`
    "hit_tokens": (Counter, "Prompt tokens that this tier saved computing."),
    "read_bytes": (Counter, "Bytes loaded from this tier."),
    "written_bytes": (Counter, "Bytes saved to this tier."),
    "used_bytes": (Gauge, "Bytes that this tier holds."),
    "capacity_bytes": (Gauge, "Bytes that this tier may hold."),
}


class EngineCollector(Collector):
    def __init__(self, served: ServedModel) -> None:
        self._served = served
        self._labels = served.metrics.labels

    def collect(self) -> Iterator[Metric]:
        status = self._served.llm.status()
        yield from self._requests(status)
        yield from self._memory(status["memory"])
        yield from self._context(status)
        yield from self._drafts(status["drafts"])
        if routing := self._served.routing():
            yield from self._experts(routing)

    def _requests(self, status: Mapping[str, Any]) -> Iterator[Metric]:
        used = status["kv_tokens_used"] / status["kv_tokens"]
        yield self._sample(Gauge, "vllm:num_requests_running", "Answers in the batch.", status["running"])
        yield self._sample(Gauge, "vllm:num_requests_waiting", "Answers in the queue.", status["waiting"])
        yield self._sample(Gauge, "vllm:kv_cache_usage_perc", "The share of the KV pool in use, from 0 to 1.", used)
        yield self._sample(Counter, "vllm:num_preemptions", "Returns to the queue.", status["preemptions"])
        waits = Histogram("vllm:request_queue_time_seconds", "The wait for a first step.", labels=[*self._labels])
        buckets = [(floatToGoString(bound), count) for bound, count in status["admitted_within"].items()]
        waits.add_metric([*self._labels.values()], buckets, status["queue_seconds"])
        yield waits

    def _memory(self, budgets: Mapping[str, Any]) -> Iterator[Metric]:
        limits = Gauge("stoker:memory_limit_bytes", "What the plan may use.", labels=[*self._labels, "memory"])
        parts = Gauge("stoker:memory_planned_bytes", "The plan's parts.", labels=[*self._labels, "memory", "part"])
        for memory, budget in budgets.items():
            limits.add_metric([*self._labels.values(), memory], budget["limit_bytes"])
            for part, nbytes in budget["parts"].items():
                parts.add_metric([*self._labels.values(), memory, part], nbytes)
        yield from (limits, parts)

    def _context(self, status: Mapping[str, Any]) -> Iterator[Metric]:
        for key, (kind, help_text) in _TIER_METRICS.items():
            family = kind(f"stoker:kv_{key}", help_text, labels=[*self._labels, "tier"])
            for tier, figures in status["kv_tiers"].items():
                if figures.get(key) is not None:
                    family.add_metric([*self._labels.values(), tier], figures[key])
            yield family
        yield self._sample(Counter, "stoker:kv_faults", "Bad entries and failed calls to a store.", status["kv_faults"])
        yield self._sample(Counter, "stoker:kv_saves_skipped", "Saves beyond the cap.", status["kv_saves_skipped"])

    def _drafts(self, drafts: Mapping[str, Any]) -> Iterator[Metric]:
        name, by_depth = "vllm:spec_decode_num", drafts["accepted_by_depth"]
        yield self._sample(Counter, f"{name}_drafts", "Steps in which an answer had drafts.", drafts["steps"])
        yield self._sample(Counter, f"{name}_draft_tokens", "Drafts that were verified.", drafts["drafted_tokens"])
        yield self._sample(Counter, f"{name}_accepted_tokens", "Drafts that were accepted.", sum(by_depth))
        family = Counter(f"{name}_accepted_tokens_per_pos", "The same, by depth.", labels=[*self._labels, "position"])
        for position, count in enumerate(by_depth):
            family.add_metric([*self._labels.values(), str(position)], count)
        yield family

    def _experts(self, routing: Mapping[str, Any]) -> Iterator[Metric]:
        yield self._sample(Gauge, "stoker:expert_slots", "Experts that the cache holds.", routing["slots"])
        for key, (name, help_text) in _EXPERT_COUNTERS.items():
            if (total := routing["totals"][key]) is not None:
                yield self._sample(Counter, name, help_text, total)

    def _sample(self, kind: type[Counter | Gauge], name: str, help_text: str, value: float) -> Metric:
        family = kind(name, help_text, labels=[*self._labels])
        family.add_metric([*self._labels.values()], value)
        return family


def routes(served: ServedModel) -> APIRouter:
    router = APIRouter()
    served.metrics.registry.register(EngineCollector(served))

    @router.get("/metrics")
    def metrics() -> Response:  # not async, so that it runs on a worker thread
        return Response(generate_latest(served.metrics.registry), media_type="text/plain; version=0.0.4")

    return router
